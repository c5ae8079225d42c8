"""A matrix product: the statements that leave one tile of it in `tile`.

The tile is the rows [begin, end) and the columns from `left`. The usual loops over rows then read
it, so whatever elementwise work follows the product is done while the tile is at hand.
"""

from string import Template

from symopt.codegen.expressions import Expressions
from symopt.codegen.kernel import Kernel
from symopt.codegen.passes.body import Product
from symopt.codegen.prelude import C_TYPES, vector_type
from symopt.graph.node import FLOAT32

_GPU_DEPTH = 16

# Each sum runs through the depth in order, so its bits do not depend on the register block.
_CPU = """\
$V tile[$ROWS][$VECTORS];
const long depth = $DEPTH;
for (long first = 0; begin < end && left < width && (first == 0 || first < depth); first += 128) {
#pragma OPENCL FP_CONTRACT ON
  const int steps = MIN(depth - first, 128);
  $V panel[128][$VECTORS];
$PACK
  /* As many sums as the processor has registers for. */
#ifdef __AVX512F__
  enum { DOWN = $WIDE_DOWN, ALONG = $WIDE_ALONG };
#else
  enum { DOWN = $DOWN, ALONG = 1 };
#endif
  for (long top = begin; top < end; top += DOWN)
    for (int part = 0; part < $VECTORS; part += ALONG) {
      $V sum[DOWN][ALONG];
      UNROLL for (int r = 0; r < DOWN; ++r) UNROLL for (int v = 0; v < ALONG; ++v) sum[r][v] = 0;
      for (int step = 0; step < steps; ++step)
        UNROLL for (int r = 0; r < DOWN; ++r) {
          const long m = MIN(top + r, end - 1), d = first + step;
          const $T a = $LEFT;
          UNROLL for (int v = 0; v < ALONG; ++v) sum[r][v] += a * panel[step][part + v];
        }
      UNROLL for (int r = 0; r < DOWN; ++r)
        UNROLL for (int v = 0; v < ALONG; ++v) {
          $V *total = &tile[top - begin + r][part + v];
          *total = first ? *total + sum[r][v] : sum[r][v];
        }
    }
}"""

_PACK_ROWS = """\
  for (int step = 0; step < steps; ++step)
    UNROLL for (int v = 0; v < $VECTORS; ++v) {
      const long d = first + step, j = left + 16 * v;
      const int n = j + 16 <= width ? WHOLE : width - j;
      panel[step][v] = $RIGHT_VECTOR;
    }"""

_PACK_COLUMNS = """\
  for (int column = 0; column < 16 * $VECTORS; ++column)
    for (int step = 0; step < steps; ++step) {
      const long d = first + step, j = MIN(left + column, width - 1);
      (($T *)panel[step])[column] = $RIGHT;
    }"""

# Both factors pass through local memory, read so that neighbours read neighbouring elements.
_GPU = """\
$V tile[$SUMS];
UNROLL for (int r = 0; r < $SUMS; ++r) tile[r] = 0;
const long depth = begin < end ? $DEPTH : 0;
__local $T *lefts = (__local $T *)shared, *rights = lefts + $STEPS * ($ROWS + 1);
for (long first = 0; first < depth; first += $STEPS) {
#pragma OPENCL FP_CONTRACT ON
  for (int item = get_local_id(0); item < $STEPS * $ROWS; item += GROUP_SIZE) {
    const int $LEFT_ORDER;
    const long d = first + step, m = begin + place;
    lefts[step * ($ROWS + 1) + place] = d < depth && m < end ? $LEFT : 0;
  }
  for (int item = get_local_id(0); item < $STEPS * 64; item += GROUP_SIZE) {
    const int $RIGHT_ORDER;
    const long d = first + step, j = left + place;
    rights[step * 64 + place] = d < depth && j < width ? $RIGHT : 0;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int step = 0; step < $STEPS; ++step) {
    __local const $T *b = rights + step * 64 + member * $LANES;
    __local const $T *a = lefts + step * ($ROWS + 1) + get_local_id(0) / (64 / $LANES);
    UNROLL for (int r = 0; r < $SUMS; ++r) tile[r] += a[r * ($ROWS / $SUMS)] * ($V)($SPREAD);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}"""


def shared_words(kernel: Kernel) -> int:
    """The local memory of a GPU kernel, in 8-byte words."""
    product, target = kernel.body.product, kernel.target
    if product is None:
        return target.group_size
    staged = _GPU_DEPTH * (target.tile_rows + 1 + kernel.tile_columns) * product.dtype.itemsize
    return max(target.group_size, -(-staged // 8))


def tile_lines(c: Expressions) -> list[str]:
    kernel, instruction = c.kernel, c.kernel.body.product
    assert instruction is not None
    product: Product = instruction.attr
    names, operands = kernel.operand_names, kernel.body.operands
    left, right = "1", product.right
    if product.left is not None:
        index = "d * tensor->size + m" if product.left_transposed else "m * depth + d"
        left = c.element(operands[product.left].storage, names[product.left], index)
    index = "j * depth + d" if product.right_transposed else "d * width + j"
    guards = " && ".join(c[arg] for arg in instruction.args)
    scalar, rows = C_TYPES[instruction.dtype], kernel.target.tile_rows
    values: dict[str, object] = {
        "T": scalar,
        "V": vector_type(scalar, c.lanes),
        "ROWS": rows,
        "DEPTH": f"({guards} ? tensor->depth : 0)" if guards else "tensor->depth",
        "LEFT": left,
        "RIGHT": c.element(operands[right].storage, names[right], index),
    }
    if kernel.target.kind == "gpu":
        values |= {
            "STEPS": _GPU_DEPTH,
            "LANES": c.lanes,
            "SUMS": 16 // c.lanes,
            "SPREAD": ", ".join(f"b[{lane}]" for lane in range(c.lanes)),
            "LEFT_ORDER": _order(not product.left_transposed, rows),
            "RIGHT_ORDER": _order(product.right_transposed, 64),
        }
        return Template(_GPU).substitute(values).splitlines()
    along = product.vectors if instruction.dtype == FLOAT32 else 1
    values |= {
        "VECTORS": product.vectors,
        "DOWN": 1 if product.left is None else 4,
        "WIDE_DOWN": 1 if product.left is None else min(16 // along, 8),
        "WIDE_ALONG": along,
    }
    pack = _PACK_COLUMNS
    if not product.right_transposed:
        pack = _PACK_ROWS
        values["RIGHT_VECTOR"] = c.vector(operands[right].storage, f"{names[right]} + {index}")
    values["PACK"] = Template(pack).substitute(values)
    return Template(_CPU).substitute(values).splitlines()


def _order(along_depth: bool, places: int) -> str:
    if along_depth:
        return f"step = item % {_GPU_DEPTH}, place = item / {_GPU_DEPTH}"
    return f"step = item / {places}, place = item % {places}"
