"""Values at and past the ends of the range, in kernels, and state that coding 1 stored."""

import ml_dtypes
import numpy as np
import pytest
import torch

import symopt as so
import symopt.torch
from tests.front_ends import Bind, Execute, Torch


@pytest.mark.parametrize("front", [Execute, Bind, Torch])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_one_bad_gradient_leaves_its_neighbours_in_8_bit_state_alone(front, bad):
    weight = np.zeros(8192, np.float32)
    run = front(so.Adam(0.1, state_dtype="8bit"), [weight])
    for step in range(5):
        grad = np.ones_like(weight)
        grad[3] = bad if step == 1 else 1
        run.step([grad])
    assert np.isnan(weight[3])
    np.testing.assert_allclose(np.delete(weight, 3), -0.5, 0.1)


def test_a_square_that_overflows_in_8_bit_state_stops_its_element_as_in_float32(schedule):
    weight = np.zeros(8192, np.float32)
    stepper = so.bind(so.Adam(0.1, state_dtype="8bit"), [weight], **schedule)
    for size in (1e30, 1, 1):
        stepper.step([np.where(np.arange(8192) == 3, size, 1).astype(np.float32)])
    assert weight[3] == 0
    assert stepper.read("0/adam/exp_avg_sq")[3] == np.inf


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_stochastic_rounding_keeps_the_largest_weight_finite(schedule, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    weight = np.full(999, largest, dtype)
    so.bind(so.SGD(1.0), [weight], **schedule).step([np.full(999, -largest / 5000, np.float32)])
    assert (weight == largest).all()


def test_an_angle_is_right_at_any_scale(schedule):
    y, x = np.float32([[3e38, -3e38, 1, 3e38, 1e-30], [3e38, 1e38, 3e38, -1, 2e-30]])
    graph = so.Graph()
    angle = so.arctan2(graph.variable(y), graph.variable(x))
    (found,) = so.Runtime(graph, **schedule).compile([], [angle]).execute()
    np.testing.assert_allclose(found, np.arctan2(y.astype(float), x), 1e-6, 1e-37)


def value_in_coding_1(code, scale, kind):
    """Steps below a power of two: 8 or 16 to a binade for five binades, and then 4."""
    steps, fine = (127 - code % 128, 8) if kind == "signed" else (255 - code, 16)
    binades = steps / fine if steps <= 5 * fine else 5 + (steps - 5 * fine) / 4
    whole, part = divmod(scale - 127 - binades, 1)
    size = 2.0**whole * (1 + part)
    return size if kind == "square" else size * (code % 128 > 0) * (-1 if code > 127 else 1)


def test_a_state_dict_in_coding_1_keeps_its_values():
    param = torch.zeros(4096, requires_grad=True)
    codes, scales = 1 + np.arange(4096) % 255, 100 + np.arange(256) % 40
    stored = torch.tensor([*codes, *scales], dtype=torch.uint8)
    kinds = {"exp_avg": "signed", "exp_avg_sq": "square"}
    entry = {"step": torch.tensor(3.0)} | dict.fromkeys(kinds, stored)
    entry |= {f"{key}/coding": f"8bit/1/{kind}" for key, kind in kinds.items()}
    optimizer = symopt.torch.Adam([param], state_dtype="8bit")
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: entry}})
    assert optimizer.state_dict()["state"][0]["exp_avg_sq"].dtype == torch.uint8
    optimizer.param_groups[0]["state_dtype"] = "float32"
    for key, kind in kinds.items():
        expected = [
            value_in_coding_1(c, s, kind) for c, s in zip(codes, scales.repeat(16), strict=True)
        ]
        assert optimizer.state_dict()["state"][0][key].tolist() == expected
