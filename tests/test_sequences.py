"""Seeded sequences of calls on `so.bind`, over random rules, shapes, dtypes and layouts.

The reference keeps only an optimizer and a dict of arrays, and evaluates a new graph at each step.
`--effort` runs more sequences.
"""

import copy
import random

import numpy as np
import pytest

import symopt as so
from symopt.graph.storage import ROUNDINGS, STATE_DTYPES
from tests.optimizers.table import TABLE
from tests.random_graphs import SHAPES
from tests.reference import ExpectedStep, random_feeds, results_of, state_of
from tests.runtime.test_feeds import misaligned

LAYOUTS = [
    np.array,
    np.array,
    lambda array: np.array(array, order="F"),
    lambda array: np.stack([array, array], -1)[..., 0],
    lambda array: np.flip(np.flip(array).copy()) if array.shape else array.copy(),
    lambda array: misaligned(array, array.itemsize),
]
BEFORE = [so.ClipByGlobalNorm, so.ClipByNorm, so.ClipByValue, so.L2]
CHANGES = {
    "lr": [0.03, 0.1, so.StepDecay(0.1, 2, 0.5)],
    "weight_decay": [0.0, 0.1],
    "momentum": [0.0, 0.5],
    "amsgrad": [False, True],
    "betas": [(0.6, 0.9)],
}


class Sequence:
    def __init__(self, seed, folder, backend):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.path, self.backend = folder / f"{seed}.safetensors", backend
        self.rule, choice = self.random.choice(list(TABLE)), self.random.choice
        self.dtypes = choice([["float32"], ["float32", "float64"], ["bfloat16", "float16"]])
        self.options = {"rounding": choice(ROUNDINGS), "seed": 1}
        if "float64" not in self.dtypes:
            self.options["state_dtype"] = choice(STATE_DTYPES)
        self.before, self.averaged = choice([None, None, *BEFORE]), self.random.random() < 0.2
        plain = TABLE[self.rule].elementwise and not (self.before or self.averaged)
        self.modes = choice([{}, {}, {"unlisted": "zero"}, *[{"duplicates": "sequential"}] * plain])
        self.params, self.sparse, self.saved = {}, set(), None
        self.log = [self.rule, self.options, self.modes]
        self.optimizer, self.values = self._optimizer(), {}  # the reference
        for _ in range(self.random.randint(1, 3)):
            self._add_weight()
        self.stepper = so.bind(self._optimizer(), self.params, **self.modes, **backend)

    def run(self, calls):
        actions = [self.step] * 6 + [self.change, self.add_group, self.freeze, self.save, self.load]
        for action in [self.step, *self.random.choices(actions, k=calls), self.step]:
            self.log.append(action.__name__)
            action()

    def step(self):
        graph = so.Graph()
        weights = [graph.zeros(a.shape, a.dtype, name) for name, a in self.params.items()]
        grads = [
            graph.sparse_input(array.shape, array.dtype, **self.modes)
            if name in self.sparse
            else graph.input(array.shape, array.dtype)
            for name, array in self.params.items()
        ]
        reference = so.Runtime(graph, "numpy")
        evaluated = reference.compile(self.optimizer.make_multiple(weights, grads, graph))
        for name in graph.variables.keys() & self.values.keys():
            reference.write(name, self.values[name])
        feeds = random_feeds(graph, self.rng)
        # A table's first gradient is given, since that is how `bind` learns that it is sparse.
        known = [g for w, g in zip(weights, grads, strict=True) if f"{w.name}/seen" in self.values]
        feeds |= {grad: None for grad in known if self.random.random() < 0.15}
        expected = ExpectedStep(evaluated, feeds)
        self.stepper.step(dict(zip(self.params, map(self._laid_out, feeds.values()), strict=True)))

        in_order = all(array.flags.c_contiguous for array in self.params.values())
        expected.assert_matches(results_of(self.stepper, graph), same_noise=in_order)
        self.values |= {name: self.stepper.read(name) for name in graph.variables}
        for name, array in self.params.items():
            assert array.tobytes() == self.values[name].tobytes(), name
            self.values[f"{name}/seen"] = True

    def change(self):
        name = self.random.choice([name for name in CHANGES if hasattr(self.optimizer, name)])
        value = self.random.choice(CHANGES[name])
        self.log.append((name, value))
        try:
            setattr(self.optimizer, name, value)
        except so.SettingError:
            with pytest.raises(so.SettingError):
                setattr(self.stepper.optimizer, name, value)
        else:
            setattr(self.stepper.optimizer, name, value)

    def add_group(self):
        name = self._add_weight()
        for optimizer in (self.optimizer, self.stepper.optimizer):
            optimizer.configure(name, lr=0.05)

    def freeze(self):
        name, frozen = self.random.choice(list(self.params)), self.random.random() < 0.6
        for optimizer in (self.optimizer, self.stepper.optimizer):
            optimizer.configure(name, frozen=frozen)

    def save(self):
        self.stepper.save(self.path)
        exact = state_of(self.stepper.runtime)
        self.saved = copy.deepcopy((self.optimizer, self.values, list(self.params), exact))

    def load(self):
        if self.saved is None:
            return self.save()
        self.optimizer, self.values, names, exact = copy.deepcopy(self.saved)
        regrouped = len(self.optimizer.groups) != len(self.stepper.optimizer.groups)
        if regrouped or self.random.random() < 0.5:
            self.params = {name: self._laid_out(np.zeros_like(self.params[name])) for name in names}
            self.stepper = so.bind(self._optimizer(), self.params, **self.modes, **self.backend)
        self.stepper.load(self.path)
        assert state_of(self.stepper.runtime) == exact

    def _optimizer(self):
        before = [self.before(0.5)] if self.before else []
        stages = [*before, TABLE[self.rule].make(**self.options), *[so.EMA(0.7)] * self.averaged]
        return so.chain(*stages) if len(stages) > 1 else stages[0]

    def _add_weight(self):
        name, shape = f"w{len(self.log)}.{len(self.params)}", self.random.choice(SHAPES)
        value = np.asarray(self.rng.standard_normal(shape)).astype(self.random.choice(self.dtypes))
        self.params[name], self.values[name] = self._laid_out(value), value
        if shape and self.random.random() < 0.3:
            self.sparse.add(name)
        self.log.append((name, shape, value.dtype, self.params[name].strides, name in self.sparse))
        return name

    def _laid_out(self, value):
        if isinstance(value, so.SparseRows):
            return so.SparseRows(self._laid_out(value.indices), self._laid_out(value.values))
        return None if value is None else self.random.choice(LAYOUTS)(value)


def test_random_sequences_match_the_evaluator(backend, effort, tmp_path):
    count = (40 if backend["device"] == "numpy" else 2) * effort
    for seed in range(count):
        sequence = Sequence(seed + 10**6 * ("target" in backend), tmp_path, backend)
        try:
            sequence.run(calls=12)
        except Exception as error:
            error.add_note(f"Sequence {seed}: {sequence.log}")
            raise
