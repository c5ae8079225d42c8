"""Costs against counts worked out by hand."""

import pytest

import symopt as so
from symopt.codegen.cost import Cost

N = 1000


def lowered(opt, shape=(N,), dtype="float32", sparse=False, target="cpu"):
    graph = so.Graph()
    grad = (graph.sparse_input if sparse else graph.input)(shape, dtype, "g")
    return so.lower(graph, [opt.make(graph.zeros(shape, dtype), grad, graph)], target=target)


class PlainAdagrad(so.Optimizer):
    """Seven flops: g*g, +, sqrt, +, lr*g, / and -."""

    def make(self, weight, grad, graph):
        s = graph.state(self, weight, "sum")
        new_s = s + grad * grad
        new_weight = weight - self.hyper(weight, graph).lr * grad / (so.sqrt(new_s) + 1e-8)
        return graph.update(weight, new_weight, {s: new_s})


class PlainRowWise(so.Optimizer):
    """Four flops for each element (g*g, its sum, rate*g, -) and three for each row."""

    def make(self, weight, grad, graph):
        s = graph.state(self, weight, "sum", per="row")
        new_s = s + so.row_sum(grad * grad)
        rate = self.hyper(weight, graph).lr / so.sqrt(new_s)
        return graph.update(weight, weight - rate * grad, {s: new_s})


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("float64", 8)])
def test_dense_adagrad_writes_every_moment_and_reads_the_rate_for_no_element(target, dtype, size):
    """Caffe2 counts 4N + 4 bytes written, and the learning rate N times among those read."""
    global_step = 8
    expected = Cost(7 * N, 3 * size * N, 2 * size * N, 1, size * N + global_step, 0)
    assert lowered(PlainAdagrad(0.1), dtype=dtype, target=target).cost == expected


def test_an_output_is_written_but_not_read():
    graph = so.Graph()
    update = PlainAdagrad(0.1).make(graph.zeros(N), graph.input(N), graph)
    cost = so.lower(graph, [update], [update]).cost
    assert (cost.bytes_read, cost.bytes_written, cost.scratch_bytes) == (12 * N, 12 * N, 4 * N)


def test_adamw_is_fourteen_flops_and_twenty_eight_bytes():
    """Three for the mean, four for the squares, three for the root, four for the weight."""
    assert lowered(so.AdamW()).cost == Cost(14 * N, 16 * N, 12 * N, 1, 8 * N + 16, 0)


def test_a_global_norm_reads_the_gradients_once_more():
    size, chunks = 40_000, 3
    program = lowered(so.chain(so.ClipByGlobalNorm(1.0), so.SGD(0.1)), (size,))
    norm, combine, update = program.kernel_costs().values()
    # There are two sums: of the squares, and of scaled squares that cannot overflow.
    assert (norm.flops, norm.bytes_read, norm.bytes_written) == (5 * size, 4 * size, 8 * chunks)
    assert (combine.flops, combine.bytes_read, combine.bytes_written) == (2 * chunks, 8 * chunks, 8)
    assert (update.bytes_read, update.bytes_written) == (8 * size + 8, 4 * size)
    assert program.cost.launches == 3
    assert program.cost.bytes_moved == sum(each.bytes_moved for each in (norm, combine, update))
    assert program.cost.scratch_bytes == 3 * 16 + 4  # two sums and their totals, each aligned


@pytest.mark.parametrize(("rows", "listed"), [(0, 0), (7, 7), ({"g": 7}, 7), (None, 50), (99, 50)])
def test_sparse_costs_follow_the_rows_and_count_their_indices(rows, listed):
    elements, keys = 16 * listed, 8 * listed
    cost = lowered(PlainAdagrad(0.1), (50, 16), sparse=True).cost_for(rows)
    assert cost == Cost(7 * elements, 12 * elements + keys, 8 * elements, 1, 4 * 800 + 8, 0)
    cost = lowered(PlainRowWise(0.1), (50, 16), sparse=True).cost_for(rows)
    read, written = 8 * elements + 4 * listed + keys, 4 * elements + 4 * listed
    assert cost == Cost(4 * elements + 3 * listed, read, written, 1, 4 * 50 + 8, 0)


def test_weight_decay_and_the_row_counter_are_counted():
    """Caffe2 leaves both out."""
    plain, counted = (
        lowered(so.RowWiseAdagrad(counter_halflife=halflife), (50, 16), sparse=True).cost_for(10)
        for halflife in (None, 100.0)
    )
    assert plain.flops == 10 * (16 * (2 + 2 + 2) + 5)  # decay, mean square, update; 5 for the rate
    counter_and_two_digits_of_its_step = 3 * 4 * 10
    assert counted.bytes_read - plain.bytes_read == counter_and_two_digits_of_its_step
    assert counted.bytes_written - plain.bytes_written == counter_and_two_digits_of_its_step


def test_an_average_visits_every_row_of_a_sparse_table():
    cost = lowered(so.chain(so.SGD(0.1), so.EMA()), (50, 16), sparse=True).cost_for(2)
    assert cost.bytes_read == 2 * 4 * 800 + 2 * (4 * 16 + 8)


@pytest.mark.parametrize(
    ("shape", "scales"), [((4100,), 257), ((128, 64), 128 * 4), ((111, 37), 111 * 3)]
)
def test_eight_bit_state_has_a_scale_for_each_block_of_a_row(shape, scales):
    program = lowered(PlainAdagrad(0.1, state_dtype="8bit"), shape)
    size, counts = program.step.inputs[0].size, 16
    state = size + scales
    assert program.cost == Cost(7 * size, 8 * size + state, 4 * size + state, 1, state + counts, 0)


def test_narrow_sparse_rows_move_their_own_scales_only():
    program = lowered(PlainAdagrad(0.1, state_dtype="8bit"), (111, 37), "bfloat16", sparse=True)
    cost, row_state = program.cost_for(5), 37 + 3
    assert cost.bytes_read == 5 * (2 * 2 * 37 + row_state + 8)
    assert cost.bytes_written == 5 * (2 * 37 + row_state)


def test_products_and_lookups_follow_the_batch():
    graph, batch = so.Graph(), 11
    x, ids = graph.input((None, 30)), graph.input((None,), "int64")
    layer = so.lower(graph, [], [x @ graph.zeros((30, 20)) + graph.zeros(20)]).cost_for(batch=batch)
    read, result = 4 * (batch * 30 + 30 * 20 + 20), 4 * batch * 20
    assert layer == Cost(batch * 20 * (2 * 30 + 1), read, result, 1, 0, result)
    rows = so.lower(graph, [], [graph.zeros((500, 20))[ids]]).cost_for(batch=batch)
    assert rows == Cost(0, result + 8 * batch, result, 1, 0, result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((-1,), "rows must be"), (({"h": 1},), "No input named 'h'"), ((1, 0.5), "batch size")],
)
def test_bad_counts_are_refused(arguments, message):
    with pytest.raises(so.InputError, match=message):
        lowered(so.SGD(), sparse=True).cost_for(*arguments)
