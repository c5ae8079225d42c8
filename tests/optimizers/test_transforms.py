"""Regularizers, constraints, loss scaling and their order in a chain."""

import numpy as np
import pytest
import sympy

import symopt as so
from tests.optimizers.driver import Trainer, assert_near

W, G = np.array([2.0, -1, 0]), np.array([3.0, -4, 0])
w, c = sympy.symbols("w c", real=True)


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        ([so.L2(0.5)], [4, -4.5, 0]),
        ([so.L1(0.5)], [3.5, -4.5, 0]),
        ([so.Penalty(c * w**4, 0.5, hyper={c: 0.5})], [11, -5, 0]),
        ([so.ClipByValue(3.5)], [3, -3.5, 0]),
        ([so.ClipByValue(2, low=1)], [2, 1, 1]),
        ([so.ClipByNorm(1, eps=0)], [0.6, -0.8, 0]),
        ([so.ClipByNorm(6)], G),
        ([so.ClipByGlobalNorm(np.inf)], G),
        ([so.Unscale(4)], [0.75, -1, 0]),
        ([so.ClipByValue(1), so.L2(1)], [3, -2, 0]),
        ([so.L2(1), so.ClipByValue(1)], [1, -1, 0]),
    ],
)
def test_the_gradient_that_reaches_the_rule(transforms, expected):
    trainer = Trainer(so.chain(*transforms, so.SGD(1)), {"w": W})
    trainer.step(w=G)
    assert_near(W - trainer["w"], expected)


def test_clipping_then_adamw_then_ema_is_that_of_torch(backend):
    import torch

    rng = np.random.default_rng(0)
    weights = {"a": rng.standard_normal((5, 7)), "b": rng.standard_normal(33)}
    options = {"lr": 0.1, "betas": (0.7, 0.8), "eps": 0.1, "weight_decay": 0.2}
    optimizer = so.chain(so.ClipByGlobalNorm(4), so.AdamW(**options), so.EMA(0.6))
    trainer = Trainer(optimizer, weights, backend, outputs=["grad_norm"])
    model = torch.nn.ParameterDict({name: torch.tensor(w) for name, w in weights.items()})
    adamw, swa = torch.optim.AdamW(model.parameters(), **options), torch.optim.swa_utils
    average = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.6))
    for scale in (1, 0.1, 3, 0.2, 1):
        grads = {name: scale * rng.standard_normal(w.shape) for name, w in weights.items()}
        [norm] = trainer.step(**grads)
        for name, grad in grads.items():
            model[name].grad = torch.tensor(grad)
        assert_near(norm, torch.nn.utils.clip_grad_norm_(model.parameters(), 4).item())
        adamw.step()
        average.update_parameters(model)
    for name in weights:
        assert_near(trainer[name], model[name].detach())
        assert_near(trainer[f"{name}/ema/average"], average.module[name].detach())


def test_the_joint_norm_spans_groups_and_dtypes_and_leaves_out_what_is_missing():
    optimizer = so.chain(so.ClipByGlobalNorm(1), so.SGD(1))
    optimizer.configure("b", weight_decay=0.5)
    weights = {"a": np.zeros(1, np.float32), "b": [0], "c": [0]}
    trainer = Trainer(optimizer, weights, outputs=["grad_norm"])
    assert trainer.step(a=np.float32([3]), b=[4]) == [5]
    assert_near([trainer[name] for name in "abc"], [[-0.6], [-0.8], [0]], 1e-6)


def test_each_tensor_has_its_own_norm():
    outputs = ["grad_norm of a", "grad_norm of b"]
    optimizer = so.chain(so.ClipByNorm(1, eps=0), so.SGD(1))
    trainer = Trainer(optimizer, {"a": [0, 0], "b": [0, 0]}, outputs=outputs)
    assert trainer.step(a=[3, 4], b=[0, 0]) == [5, 0]
    assert_near([trainer["a"], trainer["b"]], [[-0.6, -0.8], [0, 0]])


def test_an_overflow_skips_the_whole_step_and_is_reported(backend):
    # NAdam keeps a product on the host, which must wait for the device's verdict.
    optimizer = so.chain(so.Unscale(8), so.SkipNonFinite(), so.NAdam(0.1), so.ModelAverage(1, 1, 2))
    trainer = Trainer(optimizer, {"a": [1], "b": [1]}, backend, outputs=["skipped"])
    plain = Trainer(so.NAdam(0.1), {"a": [1]})
    for bad in (np.inf, np.nan, -np.inf):
        before = trainer.snapshot()
        assert trainer.step(a=[8], b=[bad]) == [True]
        assert trainer.snapshot() == before
        assert trainer.step(a=[8], b=[1]) == [False]
        plain.step(a=[1])
    assert_near(trainer["a"], plain["a"])


def test_a_large_finite_gradient_is_not_skipped():
    grad = np.full(4, 3e38, np.float32)
    optimizer = so.chain(so.SkipNonFinite(), so.SGD(0))
    assert Trainer(optimizer, {"w": grad}, outputs=["skipped"]).step(w=grad) == [False]


def test_a_joint_stage_cannot_be_built_in_parts():
    graph, optimizer = so.Graph(), so.chain(so.ClipByGlobalNorm(1), so.SGD())
    optimizer.make(graph.zeros(2), graph.input(2), graph)
    with pytest.raises(so.GraphError, match="one make_multiple"):
        optimizer.make(graph.zeros(2), graph.input(2), graph)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([so.L2(1)], "exactly one"),
        ([so.SGD(), so.Adam()], "exactly one"),
        ([so.SGD(), so.L2(1)], "before the optimizer"),
        ([so.EMA(), so.SGD()], "after the optimizer"),
        ([so.L2(1)] * 2 + [so.SGD()], "twice"),
        ([so.SGD], "was given"),
    ],
)
def test_a_wrong_chain_is_refused(stages, message):
    with pytest.raises(so.SettingError, match=message):
        so.chain(*stages)


def test_a_chain_forwards_attributes_and_flattens():
    clip, adam = so.ClipByNorm(1), so.Adam()
    optimizer = so.chain(so.L1(1), so.L2(1), so.chain(clip, adam))
    optimizer.eps, optimizer.max_norm = 0.5, 3
    assert (adam.eps, clip.eps, clip.max_norm, len(optimizer.stages)) == (0.5, 1e-6, 3, 4)
    with pytest.raises(so.SettingError, match="L1 and L2 each have"):
        optimizer.coefficient = 2


def test_a_transform_of_the_user():
    class Centralize(so.Transform):
        def transform(self, weight, grad, graph):
            return grad - so.row_mean(grad)

    trainer = Trainer(so.chain(Centralize(), so.SGD(1)), {"w": [[0, 0], [0, 0]]})
    trainer.step(w=[[1, 3], [5, 5]])
    assert_near(trainer["w"], [[1, -1], [0, 0]])
