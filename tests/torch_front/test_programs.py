"""Seeded random programs, each played on a class of torch.optim and on its namesake.

After every step the two hold the same weights and state, unless symopt refused the step and changed
nothing. `--effort` plays more programs.
"""

import copy
import io
import pickle
import random
import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import symopt as so
import symopt.torch
from tests.closeness import assert_same_change

CLASSES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}),
    ("Adam", {"lr": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.1}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.3}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Adadelta", {}),
    ("Adamax", {"lr": 0.1}),
    ("NAdam", {"lr": 0.1}),
    ("RAdam", {"lr": 0.1, "betas": (0.9, 0.9)}),
    ("Rprop", {}),
    ("ASGD", {"t0": 2}),
]
GROUP_VALUES = {
    "lr": [0.03, 0, -0.02, 1, True, np.float32(0.05), torch.tensor(0.0625)],
    "weight_decay": [0, 0.1, False, np.float64(0.2), -0.1],
    "momentum": [0, 0.5, np.float64(0.3)],
    "betas": [(0.5, 0.6), [0.0, 0.8], (np.float64(0.7), 0.9)],
    "eps": [1e-3, np.float64(1e-2)],
    "maximize": [True, None, 0, 1, np.bool_(True)],
    "nesterov": [True, None],
    "foreach": [None, False],
    "initial_accumulator_value": [5.0],
}
FOREIGN_KEYS = {"seed": -1, "rounding": True, "state_dtype": None, "cautious": True, "lr_mult": 9}


def misaligned(tensor):
    if not tensor.numel():
        return tensor.clone()
    raw = bytearray(tensor.nbytes + 4)
    return torch.frombuffer(raw, dtype=tensor.dtype, offset=4).view(tensor.shape).copy_(tensor)


LAYOUTS = [
    torch.clone,
    torch.clone,
    misaligned,
    lambda t: t.t().contiguous().t(),
    lambda t: torch.stack([t, t], -1)[..., 0],
    lambda t: torch.stack([t, t])[1],
]


class Program:
    """Both players draw the same numbers, so each action does the same to both."""

    def __init__(self, module, seed, **options):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        name, values = self.random.choice(CLASSES)
        self.make = lambda groups: getattr(module, name)(groups, **values, **options)
        self.optimizer = self.make([self.new_parameter() for _ in range(3)])
        self.saved, self.aside, self.held, self.shares_state = None, None, [], False

    @property
    def params(self):
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def values(self, shape, dtype=torch.float64):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64).to(dtype)

    def new_parameter(self):
        return nn.Parameter(self.values(self.random.choice([(3, 3), (3, 3), (4, 2), (5,), (1,)])))

    def any_param(self):
        return self.random.choice(self.params)

    def any_state(self):
        """An entry and the key of one of its tensors."""
        entry = self.optimizer.state.get(self.any_param(), {})
        keys = sorted(entry.keys() - {"mu", "eta", "mu_product"})
        return (entry, self.random.choice(keys)) if keys else ({"none": torch.ones(1)}, "none")

    def give_gradients(self):
        plain = self.random.random() < 0.7  # so that some steps in a row take the fast path
        for param in self.params:
            is_usable = (
                param.requires_grad and param.untyped_storage().nbytes() and not param.is_meta
            )
            param.grad = None
            if is_usable and (plain or self.random.random() < 0.7):
                grad = self.values(param.shape, param.dtype)
                param.grad = grad if plain else self.random.choice([*LAYOUTS, negated_view])(grad)

    def move_parameter(self):
        param = self.any_param()
        if param.untyped_storage().nbytes():
            param.data = self.random.choice(LAYOUTS)(param.data)

    def transpose_parameter(self):
        if (param := self.any_param()).shape == (3, 3):
            param.data = param.data.t()

    def slide_parameter(self):
        """To another place in the same storage."""
        if (param := self.any_param()).untyped_storage().nbytes():
            param.data = param.data.as_strided(param.shape, param.stride(), 0)

    def share_parameter(self):
        if (param := self.any_param()).untyped_storage().nbytes():
            param.share_memory_()

    def swap_parameter(self):
        param = self.any_param()
        param.grad = None
        torch.utils.swap_tensors(param, nn.Parameter(self.values(param.shape, param.dtype)))

    def tie_parameters(self):
        a, b = self.any_param(), self.any_param()
        if a.shape == b.shape:
            a.data = b.data

    def freeze(self):
        param = self.any_param()
        param.requires_grad_(not param.requires_grad)

    def empty_parameter(self):
        """As DeepSpeed does with one that it has moved elsewhere."""
        param = self.any_param()
        param.grad, param.data = None, param.data.new_empty(0)

    def free_parameter(self):
        param = self.any_param()
        param.grad, param.data = None, param.data.new_zeros(param.shape)
        param.untyped_storage().resize_(0)

    def refill_parameter(self):
        for param in self.params:
            if param.numel() and not param.untyped_storage().nbytes():
                param.untyped_storage().resize_(param.nbytes)
                param.data.copy_(self.values(param.shape))

    def grow(self):
        """As Gaussian splatting adds points: a new parameter, or new data in the old one."""
        params = self.random.choice(self.optimizer.param_groups)["params"]
        if params and params[0].untyped_storage().nbytes():
            entry = self.optimizer.state.pop(params[0], {})
            grown = torch.cat([params[0].data, params[0].data[:1]])
            params[0].grad = None
            if self.random.random() < 0.5:
                params[0] = nn.Parameter(grown)
            else:
                params[0].data = grown
            entry = {k: torch.cat([v, v[:1]]) if v.ndim else v for k, v in entry.items()}
            self.optimizer.state[params[0]] = entry

    def edit_state(self):
        entry, key = self.any_state()
        if key == "step":
            entry[key].add_(2)
        elif key != "grad_avg" and key != "square_avg":  # whose difference must stay positive
            self.random.choice([entry[key], entry[key][:1]]).mul_(0.5)

    def transpose_state(self):
        entry, key = self.any_state()
        if entry[key].shape == (3, 3) and key not in ("grad_avg", "square_avg"):
            entry[key].t_()

    def replace_state(self):
        entry, key = self.any_state()
        new = self.random.choice(LAYOUTS)(entry[key])
        if self.random.random() < 0.5:
            entry[key] = new
        else:
            entry[key].data = new

    def hold_state(self):
        entry, key = self.any_state()
        self.held.append(entry[key].share_memory_() if self.random.random() < 0.5 else entry[key])

    def add_to_state(self):
        if entry := self.optimizer.state.get(param := self.any_param()):
            entry["old_p"] = self.values(param.shape)

    def put_state_aside(self):
        if self.aside is None:
            self.aside = (param := self.any_param()), self.optimizer.state.pop(param, {})
        else:
            (param, entry), self.aside = self.aside, None
            if any(param is each for each in self.params):
                self.optimizer.state[param] = entry

    def exchange_state(self):
        a, b, state = self.any_param(), self.any_param(), self.optimizer.state
        if a.shape == b.shape:
            state[a], state[b] = state[b], state[a]

    def share_state(self):
        a, b, state = self.any_param(), self.any_param(), self.optimizer.state
        if a.shape == b.shape and state.get(b) and self.random.random() < 0.3:
            state[a], self.shares_state = state[b], True

    def clear_state(self):
        self.random.choice(
            [
                self.optimizer.state.clear,
                self.optimizer.state[self.any_param()].clear,
                lambda: setattr(self.optimizer, "state", defaultdict(dict)),
            ]
        )()

    def edit_group(self):
        group = self.random.choice(self.optimizer.param_groups)
        key = self.random.choice([key for key in GROUP_VALUES if key in group])
        group[key] = copy.copy(self.random.choice(GROUP_VALUES[key]))

    def add_foreign_key(self):
        key = self.random.choice(list(FOREIGN_KEYS))
        self.optimizer.defaults[key] = self.optimizer.param_groups[0][key] = FOREIGN_KEYS[key]

    def add_group(self):
        self.optimizer.add_param_group({"params": [self.new_parameter()], "lr": 0.05})

    def move_between_groups(self):
        source, target = (self.random.choice(self.optimizer.param_groups) for _ in range(2))
        if source["params"]:
            target["params"].append(source["params"].pop(0))

    def remove_parameter(self):
        params = self.random.choice(self.optimizer.param_groups)["params"]
        if len(params) > 1:
            self.optimizer.state.pop(params.pop(0), None)

    def save(self):
        torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        self.saved = file.getvalue()

    def load(self):
        """Into this optimizer or a new one. What others held is let go, as it is in torch."""
        if self.saved is not None:
            saved = torch.load(io.BytesIO(self.saved), weights_only=False)
            if self.random.random() < 0.5 and self.params[0].untyped_storage().nbytes():
                groups = [{"params": group["params"]} for group in self.optimizer.param_groups]
                self.optimizer = self.make(groups)
            self.optimizer.load_state_dict(saved)

    def copy(self):
        if all(param.untyped_storage().nbytes() for param in self.params):
            clone = self.random.choice([copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
            self.optimizer = clone(self.optimizer)

    def hand_state_to_another(self):
        """As a Hogwild worker would: a second optimizer takes a step on the same state."""
        other = self.make([{"params": list(g["params"])} for g in self.optimizer.param_groups])
        other.state = self.optimizer.state
        self.give_gradients()
        other.step()

    def contents(self):
        found = {f"held {k}": tensor for k, tensor in enumerate(self.held)}
        for number, param in enumerate(self.params):
            if param.untyped_storage().nbytes():
                found[f"{number}"] = param
            found |= {f"{number}/{k}": v for k, v in self.optimizer.state.get(param, {}).items()}
        return {name: tensor.detach().double().clone() for name, tensor in found.items()}


def negated_view(tensor):
    return (tensor * -1j).conj().imag


_HELPERS = {"values", "new_parameter", "any_param", "any_state", "give_gradients", "contents"}
ACTIONS = [n for n, f in vars(Program).items() if callable(f) and n[0] != "_" and n not in _HELPERS]


def changes(program, before):
    """How far each weight has moved, and the state as it is."""
    return {k: v - before[k] if k.isdigit() else v for k, v in program.contents().items()}


def play(seed, log, **options):
    """Returns the number of steps that were compared."""
    ours, theirs = Program(symopt.torch, seed, **options), Program(torch.optim, seed)
    log.append(type(ours.optimizer).__name__)
    chance, steps = random.Random(seed), 0
    for _ in range(30):
        action = "step" if chance.random() < 0.5 else chance.choice(ACTIONS)
        log.append(action)
        if action == "step":
            ours.give_gradients()
            theirs.give_gradients()
        before, their_before = ours.contents(), theirs.contents()
        try:
            getattr(theirs.optimizer if action == "step" else theirs, action)()
        except (RuntimeError, KeyError, ValueError):  # the program is wrong
            return steps
        try:
            getattr(ours.optimizer if action == "step" else ours, action)()
        except so.SymoptError as error:
            is_misfit = action == "load" and "does not fit" in str(error)
            assert is_misfit or (ours.shares_state and "clone" in str(error))
            if action == "step":
                torch.testing.assert_close(ours.contents(), before, rtol=0, atol=0, equal_nan=True)
            return steps
        if action == "step":
            # torch computes with float32 in places: in a tensor's rate, and in NAdam and ASGD.
            actual, expected = changes(ours, before), changes(theirs, their_before)
            assert_same_change(actual, expected, tolerance=1e-5)
            steps += 1
    return steps


@pytest.mark.parametrize(("options", "count"), [({"device": "numpy"}, 70), ({}, 6)])
def test_random_programs_give_torchs_result(options, count, effort):
    steps = 0
    for seed in range(100, 100 + count * effort):
        log = []
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*It is ignored, as it is by torch")
                steps += play(seed + 10**6 * (not options), log, **options)
        except Exception as error:
            error.add_note(f"Program {seed}: {log}")
            raise
    assert steps > 8 * count * effort
