"""Each class against its namesake in torch.optim."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import symopt as so
import symopt.torch
from symopt.torch.tensors import real
from tests.closeness import assert_same_change
from tests.steps import count_builds

OPTIONS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.2},
    "Adam": {"lr": 0.1, "amsgrad": True},
    "AdamW": {"lr": 0.1},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.3},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adadelta": {},
    "Adamax": {},
    "NAdam": {},
    "RAdam": {"lr": 0.1, "betas": (0.9, 0.9)},
    "Rprop": {},
    "ASGD": {"t0": 2},
}
every_class = pytest.mark.parametrize("name", OPTIONS)


def close(actual, expected, before=0):
    """Weights by how far they have moved from `before`, and state by its size."""
    trees = (actual, expected, before)
    assert_same_change(*tree_map_only(torch.Tensor, real, trees), steps=10, tolerance=1e-5)


def parameters():
    torch.manual_seed(0)
    channels_last = torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)
    tensors = torch.randn(5, 7).t(), torch.randn(0), torch.randn(3, 2, dtype=torch.cfloat)
    return [nn.Parameter(t) for t in (*tensors, torch.randn(20)[::2], channels_last)]


def make(module, name, params, **options):
    second = {"params": params[3:], "lr": 0.02}
    if name != "Rprop":
        second["weight_decay"] = 0.1
    return getattr(module, name)([{"params": params[:3]}, second], **OPTIONS[name], **options)


def train(optimizer, steps):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        torch.manual_seed(step)
        for number, param in enumerate(params):
            grad = torch.randn(param.shape, dtype=param.dtype)
            grad = grad if step % 3 == 2 else torch.empty_like(param).copy_(grad)
            param.grad = None if number == step else grad
        optimizer.step()
    return params


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@every_class
def test_weights_and_state_match(name):
    ours, theirs = (make(module, name, parameters()) for module in (symopt.torch, torch.optim))
    close(train(ours, range(10)), train(theirs, range(10)), parameters())
    close(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert isinstance(ours, type(theirs))


@every_class
def test_state_dicts_go_both_ways_in_mid_training(name):
    params, saved = parameters(), None
    for turn, module in enumerate((torch.optim, symopt.torch, torch.optim)):
        options = {"device": "numpy"} if module is symopt.torch else {}
        optimizer = make(module, name, params, maximize=True, **options)
        if saved:
            optimizer.load_state_dict(state_dict=saved)
        train(optimizer, range(3 * turn, 3 * turn + 3))
        saved = through_a_file(optimizer.state_dict())
    close(
        params, train(make(torch.optim, name, parameters(), maximize=True), range(9)), parameters()
    )


@every_class
def test_copies_and_loads_continue_bit_for_bit_on_their_own(name):
    optimizer = make(symopt.torch, name, parameters())
    loaded = make(symopt.torch, name, copy.deepcopy(train(optimizer, range(2))))
    loaded.load_state_dict(optimizer.state_dict())
    others = [loaded, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    expected = train(optimizer, range(2, 5))
    for other in others:
        torch.testing.assert_close(train(other, range(2, 5)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*OPTIONS, "SparseAdam"])
def test_signatures_and_argument_errors_are_torchs(name):
    ours, theirs = getattr(symopt.torch, name), getattr(torch.optim, name)
    expected = list(inspect.signature(theirs).parameters.values())
    assert list(inspect.signature(ours).parameters.values())[: len(expected)] == expected
    for params, options in (([], {}), ([torch.ones(1)], {"lr": -1}), ([torch.ones(1)], {"x": 1})):
        with pytest.raises((TypeError, ValueError)) as wanted:
            theirs(params, **options)
        with pytest.raises(wanted.type) as raised:
            ours(params, **options)
        assert str(raised.value) == str(wanted.value)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ([torch.ones(1)], {"differentiable": True}, "cannot honour differentiable=True"),
        ([{"params": torch.ones(1), "differentiable": True}], {}, "honour differentiable=True"),
        ([torch.ones(1)], {"state_dtype": "4bit"}, "state_dtype must be"),
        ([torch.ones(1)], {"lr": so.CosineDecay(0.1, 10)}, "Use a torch scheduler"),
    ],
)
def test_what_cannot_be_honoured_is_refused(params, options, message):
    with pytest.raises(so.SymoptError, match=message):
        symopt.torch.AdamW(params, **options)


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_torchs_fast_steps_take_our_state(options):
    params, expected = ([nn.Parameter(torch.ones(3))] for _ in range(2))
    ours, theirs = symopt.torch.AdamW(params, **options), torch.optim.AdamW(params, **options)
    train(ours, [1, 2])
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    close(train(theirs, [3]), train(torch.optim.AdamW(expected), [1, 2, 3]), 1)


def test_tensor_rates_and_groups_that_change():
    def run(module):
        params, rate = parameters(), torch.tensor(0.1)
        optimizer = module.SGD([{"params": params[:2], "lr_mult": 9}, {"params": []}], rate)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0)
        for step, momentum in enumerate((0, 0.5, 0.5, 0, 0.5, 0.9, 0.9, 0.9)):
            optimizer.param_groups[0]["momentum"] = momentum
            if step == 2:
                optimizer.add_param_group({"params": params[2], "momentum": 0.3, "nesterov": True})
            if step == 6:
                optimizer.param_groups[1]["params"].append(
                    optimizer.param_groups[0]["params"].pop(0)
                )
            train(optimizer, [step + 5])
            plateau.step(1.0)
        return params

    close(run(symopt.torch), run(torch.optim), parameters())


def test_groups_that_part_ways_build_no_kernel():
    def run(module):
        optimizer = module.AdamW([{"params": torch.ones(4)} for _ in range(3)], 0.1)
        train(optimizer, [4])
        builds = count_builds()
        for step, group in enumerate(optimizer.param_groups):
            group.update(lr=0.2 + step, betas=[0.5, 0.6])
            train(optimizer, [step])
            group["betas"][0] = 0.7
            params = train(optimizer, [5])
        assert count_builds() == builds
        return params

    close(run(symopt.torch), run(torch.optim), 1)


def test_closures_and_hooks():
    class Subclass(symopt.torch.SGD):
        def step(self, closure=None):
            return super().step(closure)

    for cls in (symopt.torch.SGD, Subclass):
        w, calls = nn.Parameter(torch.ones(1)), []
        optimizer = cls([w], 0.25)
        for hook in ("step_pre", "step_post", "state_dict_post", "load_state_dict_post"):
            register = getattr(optimizer, f"register_{hook}_hook")
            register(lambda *_, hook=hook, calls=calls: calls.append(hook))

        def closure(w=w):
            (loss := (w * w).sum()).backward()
            return loss

        with torch.no_grad():
            assert optimizer.step(closure) == 1
        optimizer.load_state_dict(optimizer.state_dict())
        assert (w, calls) == (
            0.5,
            ["step_pre", "step_post", "state_dict_post", "load_state_dict_post"],
        )


def test_a_state_dict_that_does_not_fit_changes_nothing():
    optimizer = make(symopt.torch, "AdamW", parameters())
    train(optimizer, [7])
    before = copy.deepcopy(optimizer.state_dict())
    misshapen, uncounted = copy.deepcopy(before), copy.deepcopy(before)
    misshapen["state"][4]["exp_avg"], uncounted["state"][0]["step"] = (
        torch.ones(3),
        torch.tensor(-1),
    )
    cases = {"parameter '4' does not fit": misshapen, "must be a count": uncounted}
    for name, message in (("Adamax", "another kind"), ("SGD", "another rule's")):
        train(other := make(torch.optim, name, parameters()), [7])
        cases[message] = other.state_dict()
    for message, state_dict in cases.items():
        state_dict["param_groups"][0]["lr"] = 5.0
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state_dict)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    close(
        train(optimizer, [8]), train(make(torch.optim, "AdamW", parameters()), [7, 8]), parameters()
    )


def embeddings():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Embedding(9, 3, sparse=True), nn.EmbeddingBag(9, 3, sparse=True)])


def train_embeddings(tables, optimizer, steps):
    for step in steps:
        indices = torch.randint(9, (2, 4), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        sum((table(indices) - 2).square().sum() / 16 for table in tables).backward()
        optimizer.step()
    return list(tables.parameters())


@pytest.mark.parametrize(
    ("name", "options"),
    [("SparseAdam", {}), ("Adagrad", {}), ("SGD", {}), ("SGD", {"momentum": 0.9})],
)
def test_sparse_gradients_match_torch_and_state_goes_both_ways(name, options):
    tables, reference, saved = embeddings(), embeddings(), None
    for turn, module in enumerate((symopt.torch, torch.optim, symopt.torch)):
        optimizer = getattr(module, name)(tables.parameters(), 0.1, **options)
        if saved:
            optimizer.load_state_dict(saved)
        train_embeddings(tables, optimizer, range(2 * turn, 2 * turn + 2))
        saved = through_a_file(optimizer.state_dict())
    theirs = getattr(torch.optim, name)(reference.parameters(), 0.1, **options)
    close(
        list(tables.parameters()),
        train_embeddings(reference, theirs, range(6)),
        list(embeddings().parameters()),
    )


@every_class
def test_every_rule_steps_the_listed_rows_as_torch_would_a_dense_tensor_of_them(name):
    table = embeddings()[0]
    expected, rows = table.weight.detach().clone(), nn.Parameter(table.weight[[1, 4]].detach())
    ours = getattr(symopt.torch, name)(table.parameters(), device="numpy")
    theirs = getattr(torch.optim, name)([rows])
    for _ in range(3):
        table.weight.grad = rows.grad = None
        (table(torch.tensor([4, 1, 4])).square().sum() + rows[[1, 0, 1]].square().sum()).backward()
        ours.step()
        theirs.step()
    expected[[1, 4]] = rows
    close(table.weight, expected, embeddings()[0].weight)


def test_sparse_adam_takes_single_elements_and_refuses_dense_gradients():
    ours, theirs = (m.SparseAdam([torch.ones(3, 2)], 0.1) for m in (symopt.torch, torch.optim))
    for optimizer in (theirs, ours):
        (w,) = optimizer.param_groups[0]["params"]
        for grad in (torch.eye(3, 2), 1 - torch.eye(3, 2)):
            w.grad = grad.to_sparse()
            optimizer.step()
    close(w, theirs.param_groups[0]["params"][0], 1)
    w.grad = torch.ones(3, 2)
    with pytest.raises(RuntimeError, match="does not support dense gradients"):
        ours.step()


@pytest.mark.parametrize(
    ("state_dtype", "dtype"), [("8bit", torch.uint8), ("bfloat16", torch.bfloat16)]
)
def test_torchs_state_is_narrowed_on_loading_and_then_resumes_exactly(state_dtype, dtype):
    torch.manual_seed(0)
    w = nn.Parameter(torch.randn(64, 64))
    theirs, ours = torch.optim.AdamW([w]), symopt.torch.AdamW([w], state_dtype=state_dtype)
    train(theirs, [1, 2])
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[w]["exp_avg"].dtype == dtype

    twin = nn.Parameter(w.detach().clone())
    resumed, widened = symopt.torch.AdamW([twin]), symopt.torch.AdamW([w])
    saved = through_a_file(ours.state_dict())
    resumed.load_state_dict(saved)
    saved["param_groups"][0]["state_dtype"] = "float32"
    widened.load_state_dict(saved)
    for key in ("exp_avg", "exp_avg_sq"):
        wanted = theirs.state[w][key]
        assert (widened.state[w][key] - wanted).norm() < 0.04 * wanted.norm()
    assert torch.equal(*train(ours, [3, 4]), *train(resumed, [3, 4]))
    ours.param_groups[0]["state_dtype"] = "float32"
    theirs.load_state_dict(ours.state_dict())
    assert theirs.state[w]["exp_avg"].shape == w.shape
    if state_dtype == "8bit":
        saved["state"][0]["exp_avg/coding"] = 991
        with pytest.raises(so.InputError, match="coding '8bit/99/signed'"):
            resumed.load_state_dict(saved)


def test_adagrad_starts_from_the_exact_value_for_a_narrow_parameter():
    w = torch.ones(2, dtype=torch.bfloat16)
    optimizer = symopt.torch.Adagrad([w], initial_accumulator_value=0.1, device="numpy")
    w.grad = torch.zeros_like(w)
    optimizer.step()
    assert torch.equal(optimizer.state[w]["sum"], torch.full((2,), 0.1))


@pytest.mark.parametrize("shape", [(5000,), (300, 32)])
def test_a_narrow_sparse_table_resumes_exactly(shape):
    torch.manual_seed(0)
    w, values = torch.zeros(shape, dtype=torch.bfloat16), torch.randn(3, *shape[1:]).bfloat16()
    w.grad = torch.sparse_coo_tensor([[1, 2, 1]], values, shape, check_invariants=True)
    optimizer = symopt.torch.SparseAdam([w], 0.1, state_dtype="8bit", device="numpy")
    optimizer.step()
    resumed = symopt.torch.SparseAdam([twin := w.clone()], device="numpy")
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    twin.grad = w.grad
    optimizer.step()
    resumed.step()
    assert torch.equal(twin, w)
    assert torch.equal(resumed.state[twin]["exp_avg"], optimizer.state[w]["exp_avg"])


def test_lazy_parameters_are_stepped_from_their_first_gradient():
    def run(module):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.LazyLinear(2), nn.LazyLinear(2)])
        optimizer = module.AdamW(layers.parameters(), 0.1)
        for used in (0, 1, 1, 2, 2):
            optimizer.zero_grad()
            for layer in layers[:used]:
                layer(torch.ones(3)).square().sum().backward()
            optimizer.step()
        return {"weights": list(layers.parameters()), "state": optimizer.state_dict()["state"]}

    close(run(symopt.torch), run(torch.optim))
