import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symopt as so
from tests.closeness import assert_same_change


def in_threads(work, workers):
    with ThreadPoolExecutor(len(workers)) as pool:
        return [pool.submit(work, worker) for worker in workers]


def gradients(worker, step):
    rng = np.random.default_rng([worker, step])
    dense, values = rng.standard_normal(40, np.float32), rng.standard_normal((3, 2), np.float32)
    rows = so.SparseRows(rng.integers(0, 6, 3), values)
    return {"w": dense, "table": rows, "some": dense[:2] if worker == step else None}


def start():
    shapes = {"w": 40, "table": (6, 2), "some": 2}
    return {name: np.ones(shape, np.float32) for name, shape in shapes.items()}


def test_workers_get_the_step_on_their_mean_in_any_order_of_arrival(backend):
    expected = {name: w.astype(np.float64) for name, w in start().items()}
    for step in range(4):
        for grads in (gradients(worker, step) for worker in range(3)):
            expected["w"] -= 0.5 * grads["w"] / 3
            expected["some"] -= 0 if grads["some"] is None else 0.5 * grads["some"] / 3
            np.subtract.at(
                expected["table"], grads["table"].indices, 0.5 * grads["table"].values / 3
            )

    results = []
    for delays in ((0, 1, 2), (2, 1, 0)):
        reducer = so.LocalAllReduce(so.SGD(0.5), start(), 3, **backend)

        def work(worker, reducer=reducer, delays=delays):
            own = start()
            for step in range(4):
                time.sleep(0.003 * delays[worker])
                reducer.step(worker, gradients(worker, step), own)
            return own

        results += [future.result() for future in in_threads(work, range(3))]
        assert reducer.stepper.read("sgd/global_step") == 4
    for name, wanted in expected.items():
        assert_same_change(results[0][name], wanted, start()[name], steps=4)
        assert all(np.array_equal(result[name], results[0][name]) for result in results)


def test_the_mean_is_taken_within_the_updates_pass():
    w = np.zeros(100, np.float32)
    stepper = so.bind(so.SGD(1.0), [w])
    stepper.step_on_mean([[np.full(100, value, np.float32)] for value in (2**24, 1, 1, -(2**24))])
    assert not w.any()  # added in any other order, the ones would count
    assert (stepper.program.cost.launches, stepper.program.cost.bytes_written) == (1, w.nbytes)
    stepper.step([np.ones(100, np.float32)])
    assert (w == -1).all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("absent", "worker 2 did not arrive"),
        ("raises", "worker 2 failed with ZeroDivisionError"),
        ("gradient", "gradient of w from worker 2' needs shape"),
        ("copy", "missing in the copy of worker 2"),
        ("number", "numbered 0 to 2"),
    ],
)
def test_a_failure_reaches_every_worker_and_takes_no_step(fault, message):
    params = start()
    timeout = 0.1 if fault == "absent" else 60
    reducer = so.LocalAllReduce(so.SGD(0.5), params, 3, timeout=timeout, device="numpy")

    def work(worker, fault=fault):
        grads, fault = gradients(worker, 0), fault if worker == 2 else None
        with reducer.worker(worker):
            if fault == "raises":
                raise ZeroDivisionError
            if fault == "gradient":
                grads["w"] = grads["w"][1:]
            if fault != "absent":
                reducer.step(worker + (fault == "number"), grads, {} if fault == "copy" else None)

    for future in in_threads(work, range(3))[:2]:
        with pytest.raises(so.SymoptError, match=message):
            future.result()
    np.testing.assert_equal(params, start())
    with pytest.raises(so.WorkerError, match=message):
        reducer.step(2, {})

    reducer.reset()
    reducer.timeout = 60
    assert [f.result() for f in in_threads(lambda k: work(k, None), range(3))] == [None] * 3
    assert_array_equal(reducer.stepper.read("sgd/global_step"), 1)
