"""What `execute`, `write` and `attach` accept, and that a refusal changes nothing."""

import numpy as np
import pytest

import symopt as so
from tests.reference import state_of
from tests.steps import adam_step, ones, sgd_step

VALUES = np.arange(60, dtype=np.float32).reshape(3, 20)


def misaligned(array, offset):
    raw = np.zeros(array.nbytes + 128, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    view = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def every_second(array):
    return np.repeat(array, 2, axis=1)[:, ::2]


LAYOUTS = {
    "transposed": np.asfortranarray,
    "every second": every_second,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "4-byte aligned": lambda array: misaligned(array, 4),
    "1-byte aligned": lambda array: misaligned(array, 1),
}
FEEDS = LAYOUTS | {
    "big-endian": lambda array: array.astype(">f4"),
    "read-only": lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
    "list": np.ndarray.tolist,
    "subclass": lambda array: array.view(np.recarray),
}


@pytest.mark.parametrize("form", FEEDS)
def test_a_gradient_in_any_form_gives_the_same_step(backend, form):
    step, grad = sgd_step([VALUES.shape], **backend), FEEDS[form](VALUES.copy())
    step.execute({"g0": grad})
    np.testing.assert_array_equal(step.runtime.read("w0"), -VALUES)
    np.testing.assert_array_equal(grad, VALUES)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_attached_array_in_any_layout_is_updated_and_followed(backend, layout):
    step, weight = sgd_step([VALUES.shape], **backend), LAYOUTS[layout](VALUES.copy())
    step.runtime.attach("w0", weight)
    step.execute(ones(step))
    weight *= 2
    step.execute(ones(step))
    np.testing.assert_array_equal(weight, 2 * VALUES - 3)
    np.testing.assert_array_equal(step.runtime.read("w0"), weight)


def test_a_gradient_changed_in_place_is_read_again(backend):
    step = sgd_step(**backend)
    feeds = ones(step)
    for _ in range(3):
        step.execute(feeds)
        next(iter(feeds.values()))[...] *= 2
    assert (step.runtime.read("w0") == -7).all()


def test_read_and_write_copy(backend):
    runtime, value = sgd_step(**backend).runtime, np.ones(3, np.float32)
    runtime.write("w0", value)
    value[...] = runtime.read("w0")[...] = 5
    assert (runtime.read("w0") == 1).all()


GOOD = np.ones(3, np.float32)
BAD_FEEDS = [
    ({"g1": np.ones(4, np.float32)}, r"'g1' needs shape \(3,\), but was given \(4,\)"),
    ({"g1": np.ones((3, 1), np.float32)}, r"'g1' needs shape \(3,\)"),
    ({"g1": 1.0}, r"'g1' needs shape \(3,\)"),
    ({"g1": np.ones(3)}, "'g1' needs dtype float32, but was given float64"),
    ({"g1": np.ones(3, np.int32)}, "'g1' needs dtype float32, but was given int32"),
    ({"g1": [1j, 0, 0]}, "'g1' needs dtype float32, but was given complex"),
    ({"g1": "one"}, "'g1' needs dtype float32"),
    ({"g1": [1, [2, 3]]}, "'g1'.* was given a list"),
    ({"g1": np.ma.array(GOOD)}, "'g1'.* masked array"),
    ({"g1": so.SparseRows([0], [1.0])}, "'g1'.* is a dense input"),
    ({}, "'g1'.* was not fed"),
    ({"g1": GOOD, "G1": GOOD}, "'G1' is not an input.*Did you mean 'g1'"),
    ({so.Graph().input(3, name="g1"): GOOD}, "'g1'.* is not an input of this graph"),
]


@pytest.mark.parametrize(("feeds", "message"), BAD_FEEDS)
def test_a_bad_feed_changes_nothing_now_or_later(backend, feeds, message):
    step, twin = (adam_step([3, 3], **backend) for _ in range(2))
    good = ones(step)
    step.execute(good)
    before = state_of(step.runtime)
    with pytest.raises(so.InputError, match=message):
        step.execute({"g0": GOOD * 9} | feeds)
    assert state_of(step.runtime) == before
    step.execute(good)
    for _ in range(2):
        twin.execute(ones(twin))
    assert state_of(step.runtime) == state_of(twin.runtime)


def test_written_memory_may_overlap_nothing(backend):
    step, flat = sgd_step([3, 3], **backend), np.zeros(9, np.float32)
    step.runtime.attach("w0", flat[:3])
    step.runtime.attach("w1", flat[2:5])
    with pytest.raises(so.InputError, match=r"'w.'.* shares memory with 'w.'"):
        step.execute(ones(step))
    step.runtime.attach("w1", flat[3:6])
    for grad in (flat[5:8], flat[4::2]):
        with pytest.raises(so.InputError, match=r"'g0'.* shares memory with 'w1'"):
            step.execute({"g0": grad, "g1": GOOD})
    assert not flat.any()
    flat[6:] = 1
    step.execute({"g0": flat[6:], "g1": flat[6:]})
    assert flat.tolist() == [-1] * 6 + [1] * 3


def test_a_read_only_weight_is_refused(backend):
    step = sgd_step(**backend)
    step.runtime.attach("w0", np.frombuffer(bytes(12), np.float32))
    with pytest.raises(so.InputError, match=r"'w0'.* is read-only"):
        step.execute(ones(step))


@pytest.fixture
def to_device():
    def copy(queue, array):
        import pyopencl.array

        return pyopencl.array.to_device(queue, array)

    return copy


def test_pyopencl_feeds(opencl, to_device):
    step = sgd_step([VALUES.shape] * 4, **opencl)
    queue = step.runtime.queue
    import pyopencl as cl

    other_context = cl.Context([queue.device])
    offset = to_device(queue, np.append(np.float32(9), VALUES))[1:].reshape(VALUES.shape)
    grads = [
        offset,
        to_device(queue, np.asfortranarray(VALUES)),
        to_device(cl.CommandQueue(queue.context), VALUES),
        to_device(cl.CommandQueue(other_context), VALUES),
    ]
    feeds = dict(zip(step.step.inputs, grads, strict=True))
    step.execute(feeds)
    for grad in grads:
        grad.set(2 * grad.get())
    step.execute(feeds)
    for k, grad in enumerate(grads):
        np.testing.assert_array_equal(step.runtime.read(f"w{k}"), -3 * VALUES, f"w{k}")
        np.testing.assert_array_equal(grad.get(), 2 * VALUES)


def test_more_device_arrays_than_a_kernel_has_arguments(opencl, to_device):
    step = sgd_step([5] * 150, **opencl)
    queue = step.runtime.queue
    weights, grads = (
        [to_device(queue, np.full(5, k * factor, np.float32)) for k in range(150)]
        for factor in (10, 1)
    )
    for k, weight in enumerate(weights):
        step.runtime.attach(f"w{k}", weight)
    step.run(grads)
    step.run([None, *grads[-2::-1]])
    assert [w.get()[4] for w in weights] == [0] + [9 * k - (149 - k) for k in range(1, 150)]


def test_pyopencl_arrays_that_overlap_or_have_gaps_are_refused(opencl, to_device):
    step = sgd_step(**opencl)
    flat = to_device(step.runtime.queue, np.ones(12, np.float32))
    step.runtime.attach("w0", flat[:3])
    for grad, message in [(flat[2:5], "shares memory with 'w0'"), (flat[6::2], "with gaps")]:
        with pytest.raises(so.InputError, match=message):
            step.execute({"g0": grad})
    step.execute({"g0": flat[3:6]})
    assert flat.get().tolist() == [0] * 3 + [1] * 9


def test_addresses_may_stand_for_arrays_on_any_device(backend):
    step, weight = sgd_step([3, 3, 3], **backend), np.zeros(3, np.float32)
    step.runtime.attach("w0", weight)
    step.run_at([GOOD.ctypes.data, 0, 0], {2: [2, 2, 2]})
    step.run_at(np.array([0, GOOD.ctypes.data, GOOD.ctypes.data]).tobytes(), {})
    with pytest.raises(so.InputError, match=r"'g1'.* shares memory with 'w0'"):
        step.run_at([0, weight.ctypes.data, 0], {})
    assert [step.runtime.read(f"w{k}")[2] for k in range(3)] == [-1, -1, -3]
