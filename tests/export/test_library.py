"""The C library, called as a C program would, against `execute` and the evaluator."""

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import symopt as so
from symopt.graph.elementwise import elementwise
from symopt.graph.operations import OPERATIONS
from symopt.graph.settings import Setting
from tests.closeness import assert_same_change
from tests.codegen.examples import EXAMPLES, optimized
from tests.export.native import Feed, Native, Refusal

# More tensors than a kernel takes buffers, on both sides of the size that travels with the tables.
SHAPES = [(2100 + k,) for k in range(30)] + [(3,), (0, 2), ()]


def recipe():
    adam = so.AdamW(0.01)
    adam.configure("variable_1", lr_mult=0.5, weight_decay=so.CosineDecay(0.3, 5))
    opt = so.chain(so.SkipNonFinite(), so.ClipByGlobalNorm(1.0), adam)
    graph, updates, _ = optimized(opt, SHAPES)
    return opt, (graph, updates, [graph.exposed("grad_norm"), updates[2]])


def gradients(seed):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(shape, np.float32)) for shape in SHAPES]


@pytest.fixture(scope="module")
def folder(built):
    return built(so.lower(*recipe()[1]))


@pytest.fixture
def native(folder, queue):
    return Native(folder, queue)


def assert_same_variables(native, runtime):
    for name in native.variables:
        np.testing.assert_array_equal(native.read(name), runtime.read(name), name, strict=True)


def test_steps_give_the_bits_of_execute_wherever_the_tensors_lie(native, queue):
    opt, (graph, updates, outputs) = recipe()
    step = so.Runtime(graph, queue, target="cpu").compile(updates, outputs)
    mine = cl.array.to_device(queue, np.append(np.float32(7), native.read("variable_3")))
    native.call("attach", "variable_3", mine.base_data.int_ptr, 4)
    feeds = list(map(gradients, range(6)))
    feeds[2][0][5] = np.inf
    feeds[3][2] = feeds[3][30] = None
    for number, values in enumerate(feeds):
        if number == 4:
            opt.set(lr=0.5, betas=(0.9, 0.5), max_norm=3.0)
            for name, value in {"lr": 0.5, "AdamW.betas[1]": 0.5, "max_norm": 3.0}.items():
                native.call("set", name, value)
        movable = [number % 2 and value is not None and value.size for value in values]
        placed = zip(values, movable, strict=True)
        native.step([cl.array.to_device(queue, value) if move else value for value, move in placed])
        for position, expected in enumerate(step.run(values)):
            if expected is None:
                with pytest.raises(Refusal, match=r"no value: .*'input_2', which was skipped"):
                    native.output(position)
            else:
                np.testing.assert_array_equal(native.output(position), expected)
        assert_same_variables(native, step.runtime)
    assert native.read("variable_0/adamw/step") == 5
    np.testing.assert_array_equal(mine.get(), np.append(7, step.runtime.read("variable_3")))


def test_state_that_was_read_resumes_in_a_new_step(native, folder, queue):
    native.step(gradients(0))
    resumed = Native(folder, queue, initial=None)
    with pytest.raises(Refusal, match=r"no value: 'variable_0' has no value.*initial\.bin"):
        resumed.step(gradients(1))
    for name in native.variables:
        resumed.write(name, native.read(name))
    for each in (native, resumed):
        each.step(gradients(1))
    assert resumed.state() == native.state()


def test_a_refused_step_changes_nothing(native, folder, queue):
    good = gradients(0)
    weight = cl.array.to_device(queue, native.read("variable_0"))
    native.call("attach", "variable_0", weight.base_data.int_ptr, 0)
    foreign = cl.array.to_device(cl.CommandQueue(cl.Context([queue.device])), good[0])
    roomy = cl.array.zeros(queue, 3000, np.float32)
    from_buffer, size = native.library.symopt_from_buffer, good[0].nbytes
    part = weight.base_data.get_sub_region(1024, 1024)
    before = native.state()
    for position, value, message in [
        (29, good[29][1:], "'input_29' needs 8516 bytes, but was given 8512"),
        (29, Feed(), "'input_29' was not fed"),
        (30, so.SparseRows(np.arange(3), good[30]), "'input_30' is dense"),
        (0, weight, "'input_0' shares memory with 'variable_0', which the step writes"),
        (30, from_buffer(part.int_ptr, 0, 12), "'input_30' shares memory with 'variable_0'"),
        (0, foreign, "another context"),
        (0, from_buffer(None, 0, size), "is no buffer"),
        (0, from_buffer(roomy.base_data.int_ptr, 2, size), "no multiple"),
        (0, from_buffer(roomy.base_data.int_ptr, 3604, size), "its buffer has 12000"),
    ]:
        with pytest.raises(Refusal, match=message):
            native.step([*good[:position], value, *good[position + 1 :]])
    with pytest.raises(Refusal, match="has 33 inputs, but was given 32"):
        native.step(good[1:])
    assert native.state() == before
    untroubled = Native(folder, queue)
    for each in (native, untroubled):
        each.step(good)
    assert native.state() == untroubled.state()


def test_names_sizes_and_ranges_are_checked(native):
    room = np.zeros(4, np.float32).ctypes.data
    scheduled = "weight_decay of the group of 'variable_1'"
    for arguments, message in [
        (("set", "lr", -1.0), r"AdamW.lr must be in \[0, inf\), but is -1"),
        (("set", "lr", float("nan")), "AdamW.lr must be in"),
        (("set", "betas[0]", 1.0), r"must be in \[0, 1\)"),
        (("set", "eps", 1.0), "may be 'ClipByGlobalNorm.eps' or 'AdamW.eps'|may be 'AdamW.eps' or"),
        (("set", "rate", 1.0), "bad name: .*'rate'"),
        (("set", scheduled, 0.1), "follows a schedule"),
        (("read", "w", room, 4), "bad name: .*'w'"),
        (("read", "variable_30", room, 16), "has 12 bytes, but was given 16"),
        (("write", "variable_30", None, 12), "has 12 bytes, but was given 0"),
        (("read_floats", "adamw/global_step", room, 1), "does not fit floats"),
        (("attach", "adamw/global_step", None, 0), "kept on the host"),
        (("read_output", 0, room, 4), "No step has computed"),
        (("read_output", 2, room, 4), "has 2 outputs"),
        (("set_batch_size", 3), "No length of this step follows"),
    ]:
        with pytest.raises(Refusal, match=message):
            native.call(*arguments)
    assert (native.get("lr"), native.get("lr_mult of the group of 'variable_1'")) == (0.01, 0.5)


def test_a_value_that_needs_other_kernels_is_refused(built, queue):
    for momentum, new, message in [(0.0, 0.9, "is 0.0 in these kernels"), (0.9, 0.0, "other ker")]:
        program = so.lower(*optimized(so.SGD(0.1, momentum=momentum), [(3,)]))
        native = Native(built(program), queue)
        native.call("set", "momentum", momentum)
        with pytest.raises(Refusal, match=message):
            native.call("set", "momentum", new)


@pytest.mark.parametrize("target", ["cpu", "host"])
def test_subnormals_are_flushed_only_while_eps_hides_them(built, queue, target):
    graph, opt = so.Graph(), so.Adam(0.01)
    update = opt.make(graph.zeros(20, name="w"), graph.input(20), graph)
    folder = built(so.lower(graph, [update], target=target))
    for eps in (1e-8, 0.0):
        native = Native(folder, 1 if target == "host" else queue)
        native.call("set", "eps", eps)
        for _ in range(10):
            native.step([np.full(20, 1e-18, np.float32)])
        assert native.read("w/adam/exp_avg_sq").any() == (eps == 0)
    np.testing.assert_allclose(native.read("w"), -0.1, rtol=1e-4)


def test_a_schedule_that_leaves_its_range_stops_the_step(built, queue):
    opt = so.SGD(so.PolynomialDecay(1.0, 2, final=-1.0))
    native = Native(built(so.lower(*optimized(opt, [(3,)])), check_steps=2), queue)
    for _ in range(2):
        native.step([np.ones(3, np.float32)])
    before = native.state()
    with pytest.raises(Refusal, match=r"The scheduled SGD.lr must be in \[0, inf\), but is -1"):
        native.step([np.ones(3, np.float32)])
    assert native.state() == before


def test_creation_refuses_a_wrong_file_or_queue(built, folder, queue):
    other = built(so.lower(*optimized(so.SGD(), [(3,)])))
    (other / "short.bin").write_bytes((other / "initial.bin").read_bytes()[:-1])
    for initial, message in [
        ("missing.bin", "system: Cannot open .*missing.bin"),
        (folder / "initial.bin", "not the initial.bin of this export"),
        ("short.bin", "ends within 'variable_0'"),
    ]:
        with pytest.raises(Refusal, match=message):
            Native(other, queue, initial)
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    with pytest.raises(Refusal, match="in-order queue"):
        Native(other, cl.CommandQueue(queue.context, properties=unordered))


def test_sparse_rows_of_any_number_are_sorted_as_in_python(built, queue):
    """One, two and three passes of the sort, with an accumulator that does not start at zero."""
    shapes = [(3, 2), (5000, 2), (2**22 + 5, 1)]
    graph, opt = so.Graph(), so.Adagrad(0.1, initial_accumulator_value=0.5)
    weights, grads = list(map(graph.zeros, shapes)), list(map(graph.sparse_input, shapes))
    step = so.Runtime(graph, queue, target="cpu").compile(opt.make_multiple(weights, grads, graph))
    native, rng = Native(built(step.program, check_steps=0), queue), np.random.default_rng(0)

    def rows(count, shape):
        indices = rng.choice(np.append(rng.integers(0, shape[0], 999), shape[0] - 1), count)
        return so.SparseRows(indices, rng.standard_normal((count, shape[1]), np.float32))

    for count in (1, 0, 20_000, 16):
        values = [rows(count, shape) for shape in shapes]
        values[0] = None if count == 16 else values[0]
        native.step(values)
        step.run(values)
    for index in (-1, 5000):
        values[1].indices[7] = index
        with pytest.raises(Refusal, match=f"Index {index} at position 7 of 'input_1' is outside"):
            native.step(values)
    assert_same_variables(native, step.runtime)


def test_host_arrays_that_a_device_cannot_read_in_place_are_copied(built, queue):
    """The GPU schedule needs 16-byte alignment, so this takes the path of a discrete device."""
    graph, updates, _ = optimized(so.SGD(1.0), [(9, 40)], sparse={})
    native = Native(built(so.lower(graph, updates, target="gpu")), queue)
    expected = native.read("variable_0")
    for count in (100, 900, 60):
        memory = np.ones(40 * count + 4, np.float32)
        values = memory[1 if memory.ctypes.data % 16 == 0 else 0 :][: 40 * count]
        native.step([so.SparseRows(np.full(count, count % 9), values)])
        expected[count % 9] -= count
        np.testing.assert_array_equal(native.read("variable_0"), expected)


def test_a_training_step_follows_the_batch_size_and_checks_labels(built, queue):
    graph, updates, outputs = EXAMPLES["trained"]()
    step = so.Runtime(graph, queue, target="cpu").compile(updates, outputs)
    native, rng = Native(built(step.program), queue), np.random.default_rng(0)
    for batch in (3, 700, 1):
        values = [rng.integers(0, 9, (batch, 2)), rng.integers(0, 5, batch)]
        with pytest.raises(Refusal, match="after symopt_set_batch_size"):
            native.step(values)
        native.step(values, batch)
        for position, expected in enumerate(step.run(values)):
            np.testing.assert_array_equal(native.output(position), expected)
    with pytest.raises(Refusal, match="Index 5 at position 0 of 'input_1' is outside the 5 cl"):
        native.step([values[0], np.array([5])])
    np.testing.assert_array_equal(native.output(position), expected)
    with pytest.raises(Refusal, match="must come from the host"):
        native.step([values[0], cl.array.to_device(queue, values[1])])
    with pytest.raises(Refusal, match="batch size is at most"):
        native.step(values, 2**62)
    assert_same_variables(native, step.runtime)


def test_every_narrow_code_is_decoded_as_in_python(built, queue):
    graph, opt = so.Graph(), so.Adam(state_dtype="8bit")
    halves = [graph.zeros(2**16, dtype, dtype) for dtype in ("float16", "bfloat16")]
    weight = graph.zeros((111, 37), name="w")
    opt.make(weight, weight, graph)
    filled = graph.state(opt, weight, "filled", initial=3)
    outputs = [each + 0 for each in graph.variables.values()]
    runtime = so.Runtime(graph, "numpy")
    native = Native(built(so.lower(graph, [], outputs), check_steps=0), queue)
    assert filled.tensor.storage == np.uint8
    np.testing.assert_array_equal(native.read("w/adam/filled"), 3)
    rng = np.random.default_rng(0)
    for name in ("float16", "bfloat16", "w/adam/exp_avg", "w/adam/exp_avg_sq"):
        node = graph.lookup(name)
        stored = np.arange(2**16, dtype=np.uint16).view(node.tensor.storage)
        if node not in halves:
            stored = rng.integers(0, 256, native.variables[name]["bytes"], np.uint8)
        native.write(name, stored)
        runtime.store.write(node, stored)
        decoded = np.empty(node.shape, np.float32)
        native.call("read_floats", name, decoded.ctypes.data, decoded.size)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(decoded, runtime.read(node).astype(np.float32), name)


def test_every_operation_means_in_c_what_it_does_in_the_evaluator(built, queue):
    graph, settings = so.Graph(), [Setting("a", 0.0), Setting("b", 0.0)]
    a, b = map(graph.hyper, settings)
    count = graph.variable(7, "count")
    outputs = [so.maximum(count, count) * 3 - 1, count / 2, count % -4, so.where(a < b, count, 2)]
    for op, operation in OPERATIONS.items():
        arity = 1 + ("{1}" in operation.c)
        operands = {"logic": (a < b, b < 1), "select": (a < b, a, b)}.get(operation.kind, (a, b))
        outputs.append(elementwise(op, *(operands if op == "where" else operands[:arity])))
    native = Native(built(so.lower(graph, [], outputs)), queue)
    evaluator = so.Runtime(graph, "numpy").compile([], outputs)
    for values in [(0.3, 1.7), (-2.5, 0.75), (2.5, -2.0), (0.0, 0.0), (1e308, -1e308), (3.0, 3.0)]:
        for setting, value in zip(settings, values, strict=True):
            setting.assign(value)
            native.call("set", setting.name, value)
        native.step([])
        for position, expected in enumerate(evaluator.execute()):
            actual, what = native.output(position), f"{outputs[position].op}{values}"
            assert actual.dtype == expected.dtype, what
            assert_same_change(actual, expected, what=what)
