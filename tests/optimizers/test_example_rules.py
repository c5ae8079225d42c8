"""The rules in examples/rules, each against a reference that shares no code with it."""

import copy
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import pytorch_optimizer
import torch

import symopt as so
import symopt.torch
from symopt.cli import main
from tests.closeness import assert_same_change

FOLDER = Path(__file__).parents[2] / "examples" / "rules"
AdamMini, Sophia, GaLore, SAM, Lookahead, GradientNoise, Accumulate = (
    runpy.run_path(str(FOLDER / f"{file}.py"))[name]
    for file, name in {
        "adam_mini": "AdamMini",
        "sophia": "Sophia",
        "galore": "GaLore",
        "sam": "SAM",
        "lookahead": "Lookahead",
        "gradient_noise": "GradientNoise",
        "accumulate": "Accumulate",
    }.items()
)
RANDOM = np.random.default_rng(0)
START, *STEPS = ([RANDOM.normal(size=shape) for shape in [(6, 4), (4, 7), (5,)]] for _ in range(9))


def tensors(arrays=START):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def give(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.tensor(grad)


def stepped(make, tmp_path, inputs=lambda number: None):
    """The weights after all steps, with a new stepper from a checkpoint halfway."""
    weights = copy.deepcopy(START)
    stepper = so.bind(make(), weights)
    for number, grads in enumerate(STEPS):
        if number == 4:
            stepper.save(tmp_path / "saved")
            stepper = so.bind(make(), weights)
            stepper.load(tmp_path / "saved")
        stepper.step(grads, inputs=inputs(number))
    return weights


def assert_same(actual, expected):
    assert_same_change(actual, expected, START, steps=len(STEPS), tolerance=1e-9)


def test_adam_mini_by_head(tmp_path):
    def make():
        optimizer = AdamMini(0.1, weight_decay=0.1)
        optimizer.configure(0, blocks=2)
        return optimizer

    expected = copy.deepcopy(START)
    for k, rows in enumerate([3, 1, 5]):
        for first in range(0, len(START[k]), rows):
            w, m, v = expected[k][first : first + rows], 0, 0
            for t, grads in enumerate(STEPS, 1):
                g = grads[k][first : first + rows]
                m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * np.mean(g**2)
                w *= 1 - 0.1 * 0.1
                w -= 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    assert_same(stepped(make, tmp_path), expected)


def hessians(number):
    return None if number % 3 else [3000 * g**2 for g in STEPS[-1 - number]]


def sophia_reference():
    expected = copy.deepcopy(START)
    for k, w in enumerate(expected):
        m = h = 0
        for number, grads in enumerate(STEPS):
            m = 0.965 * m + 0.035 * grads[k]
            h = 0.99 * h + 0.01 * hessians(number)[k] if hessians(number) else h
            w *= 1 - 0.2 * 0.1
            w -= 0.2 * np.sign(m) * np.minimum(abs(m) / (0.05 * h), 1)
    return expected


def test_sophia_through_bind(tmp_path):
    weights = stepped(lambda: Sophia(0.2), tmp_path, lambda number: {"hessian": hessians(number)})
    assert_same(weights, sophia_reference())


def test_sophia_through_torch():
    params = tensors()
    params[0].data = params[0].data.t().contiguous().t()
    optimizer = symopt.torch.Optimizer(params, Sophia(0.2))
    for number, grads in enumerate(STEPS):
        give(params, grads)
        if hessians(number):
            optimizer.step(
                inputs={"hessian": dict(zip(params, tensors(hessians(number)), strict=True))}
            )
        else:
            optimizer.step()
    assert_same(params, sophia_reference())


def test_galore(tmp_path):
    def make():
        optimizer = so.SGD(0.0)
        optimizer.configure([0, 1], optimizer=GaLore(0.1, rank=2, period=3))
        return optimizer

    expected = copy.deepcopy(START)
    for k, (w, turn) in enumerate([(expected[0].T, np.transpose), (expected[1], np.asarray)]):
        m, v, basis = 0, 0, np.zeros((4, 2))
        for t, grads in enumerate(STEPS, 1):
            g = turn(grads[k])
            if t % 3 == 1:
                left = np.linalg.svd(g)[0][:, :2]
                basis = left * np.where(np.diag(left.T @ basis) < 0, -1, 1)
            m, v = 0.9 * m + 0.1 * basis.T @ g, 0.999 * v + 0.001 * (basis.T @ g) ** 2
            w -= 0.025 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * basis @ (m / (np.sqrt(v) + 1e-6))
    assert_same(stepped(make, tmp_path), expected)


def test_sam():
    def slope(params):
        return [np.sin(3 * p.detach().numpy()) for p in params]

    ours, theirs = tensors(), tensors()
    optimizer = symopt.torch.Optimizer(ours, SAM(so.AdamW(0.1), rho=0.5))
    reference = torch.optim.AdamW(theirs, 0.1)
    for _ in range(4):
        grads = slope(theirs)
        scale = 0.5 / np.sqrt(sum((g**2).sum() for g in grads))
        worst = [p + torch.tensor(scale * g) for p, g in zip(theirs, grads, strict=True)]
        give(ours, slope(ours))
        optimizer.step()
        assert_same(ours, worst)
        give(ours, slope(ours))
        optimizer.step()
        give(theirs, slope(worst))
        reference.step()
        assert_same(ours, theirs)
    assert optimizer.state[ours[0]]["step"] == 4


def test_lookahead_against_pytorch_optimizer(tmp_path):
    def make():
        optimizer = Lookahead(so.AdamW(1.0), k=3, pull=0.4)
        optimizer.configure(2, weight_decay=0.5)
        optimizer.lr = 0.1
        return so.create(json.loads(json.dumps(optimizer.config())))

    params = tensors()
    inner = torch.optim.AdamW(
        [{"params": params[:2]}, {"params": params[2], "weight_decay": 0.5}], 0.1
    )
    reference = pytorch_optimizer.Lookahead(inner, k=3, alpha=0.4)
    for grads in STEPS:
        give(params, grads)
        reference.step()
    assert_same(stepped(make, tmp_path), params)


def test_lookahead_takes_over_from_torchs_optimizer_and_wraps_a_joint_rule():
    params, expected = tensors(), tensors()
    optimizer, reference = torch.optim.Adam(params, 0.1), torch.optim.Adam(expected, 0.1)
    for number, grads in enumerate(STEPS):
        if number == 4:
            saved = optimizer.state_dict()
            optimizer = symopt.torch.Optimizer(params, Lookahead(so.Adam(), k=100), device="numpy")
            optimizer.load_state_dict(saved)
        give(params, grads)
        give(expected, grads)
        optimizer.step()
        reference.step()
    assert_same(params, expected)
    assert "d_hat" in str(Lookahead(so.Prodigy()).equations())


def test_gradient_noise_has_its_variance_and_resumes(tmp_path):
    def make(seed=1):
        return so.chain(GradientNoise(4.0, 1.0), so.SGD(1.0, seed=seed))

    weight, zero = np.zeros(40_000), [np.zeros(40_000)]
    stepper, draws = so.bind(make(), [weight]), []
    for t in (1, 2, 3):
        stepper.save(tmp_path / "saved")
        weight[:] = 0
        stepper.step(zero)
        draws.append(weight / (4 / t) ** 0.5)
    np.testing.assert_allclose(np.cov(draws), np.eye(3), atol=0.03)
    assert np.mean(np.abs(draws) < 1) == pytest.approx(0.6827, abs=0.01)
    again = np.zeros(40_000)
    resumed = so.bind(make(), [again])
    resumed.load(tmp_path / "saved")
    again[:] = 0
    resumed.step(zero)
    assert (again == weight).all()


def test_accumulation_is_one_step_on_the_mean(tmp_path):
    def make():
        return so.chain(Accumulate(3), so.ClipByGlobalNorm(1.0), so.Adam(so.StepDecay(0.1, 1, 0.5)))

    params = tensors()
    reference = torch.optim.Adam(params)
    for number in range(2):
        give(params, [np.mean(each, 0) for each in zip(*STEPS[3 * number :][:3], strict=True)])
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        reference.param_groups[0]["lr"] = 0.1 * 0.5**number
        reference.step()
    assert_same(stepped(make, tmp_path), params)


class Polyak(so.Optimizer):
    lr = so.Hyper(1.0)

    def make(self, weight, grad, graph):
        rate = graph.step_input(None, "loss") / so.sum(grad * grad)
        return graph.update(weight, weight - rate * grad * graph.step_input(weight, "scale"))


def test_inputs_through_execute_and_what_is_refused():
    graph = so.Graph()
    update = Polyak().make(graph.zeros(2, name="w"), graph.input(2, name="g"), graph)
    runtime = so.Runtime(graph, "numpy")
    runtime.compile(update).execute({"g": [1.0, 1.0], "loss": 4.0, "w/scale": [1.0, 3.0]})
    assert runtime.read("w").tolist() == [-2, -6]

    weight, param = np.zeros(2, "f4"), torch.zeros(2, requires_grad=True)
    stepper, optimizer = so.bind(Polyak(), [weight]), symopt.torch.Optimizer([param], Polyak())
    param.grad = torch.ones(2)
    for step, array in [
        (lambda **inputs: stepper.step([np.ones(2, "f4")], inputs=inputs), np.array),
        (lambda **inputs: optimizer.step(inputs=inputs), torch.tensor),
    ]:
        scale = [array([1.0, 3.0])]
        for inputs, message in [
            ({"scale": scale}, "needs 'loss'"),
            ({"loss": 1.0}, "needs 'scale' for '0'"),
            ({"los": 1.0}, "No rule takes the input 'los'.*loss"),
            ({"loss": 1.0, "scale": [array([1.0])]}, "0/scale.*shape"),
        ]:
            with pytest.raises(so.InputError, match=message):
                step(**inputs)
        step(loss=4.0, scale=scale)
        step(loss=array(2.0), scale=scale)
    assert weight.tolist() == param.tolist() == [-3, -9]


def test_the_command_line_takes_a_subclass(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(FOLDER)
    assert main(["explain", "sophia:Sophia", "gamma=0.1"]) == 0
    assert "gamma*" in capsys.readouterr().out
    assert main(["explain", "lookahead.py:Lookahead(Lion(), k=3)", "lr=0.1"]) == 0
    assert "pull*" in capsys.readouterr().out
    shapes = ["--shape", "h.weight=8x8", "--shape", "h.bias=8"]
    group = ["--group", "*.weight", "optimizer=AdamMini", "blocks=2", "--import", "adam_mini"]
    assert main(["export", "sophia.py:Sophia", *shapes, *group, "-o", str(tmp_path)]) == 0
    manifest = "".join(path.read_text() for path in tmp_path.glob("*.json"))
    assert "h.weight/adammini/block_exp_avg_sq" in manifest and "h.bias/hessian" in manifest
    for spec, message in [
        ("absent:A", "Cannot import"),
        ("sophia:Sofia", "Sophia"),
        ("os:getcwd", "not an"),
    ]:
        assert main(["explain", spec]) == 2
        assert message in capsys.readouterr().err
