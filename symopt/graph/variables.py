"""The variables and inputs of a graph: their names, shapes and first values."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from symopt.errors import GraphError, near_matches
from symopt.graph.coding import NARROW, encode
from symopt.graph.lengths import BATCH, is_batched
from symopt.graph.limits import MOST_TENSORS
from symopt.graph.node import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    Node,
    NodeTable,
    Shape,
    Tensor,
    Tier,
    as_node,
    intern,
    row_shape,
    unwrap,
)
from symopt.graph.operators import Functions
from symopt.graph.tensor import (
    Array,
    ShapeLike,
    Snapshots,
    checked_dtype,
    checked_shape,
)


class Variables(NodeTable):
    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self.variables: dict[str, Node] = {}
        self.inputs: dict[str, Node] = {}
        self._snapshots = Snapshots()

    def variable(self, initial: ArrayLike, name: str | None = None) -> Node:
        """A persistent tensor that starts as a copy of `initial`."""
        name = self._new_name(name, "variable")
        array = np.asarray(initial)
        dtype = checked_dtype(name, array.dtype, not array.shape)
        snapshot = self._snapshots.add(array.astype(dtype, copy=False))
        return self._variable(Tensor(name, "weight", dtype, snapshot=snapshot), array.shape)

    def zeros(
        self, shape: int | Iterable[int], dtype: DTypeLike = "float32", name: str | None = None
    ) -> Node:
        """A variable that starts at zero, for weights that are written or attached later."""
        name = self._new_name(name, "variable")
        shape = checked_shape(name, shape)
        return self._variable(Tensor(name, "weight", checked_dtype(name, dtype, not shape)), shape)

    def input(
        self, shape: ShapeLike, dtype: DTypeLike = "float32", name: str | None = None
    ) -> Node:
        """A tensor given anew at each step. Feeding `None` skips the updates that need it.

        A length of None is the batch size, which each step takes from the arrays it is fed.
        An integer input holds indices or labels.
        """
        name = self._new_name(name, "input")
        shape = checked_shape(name, shape, batched=True)
        if is_batched(*shape) and BATCH not in shape:
            raise GraphError(f"No length of {name!r}, {shape}, tells the batch size: use None.")
        storage = checked_dtype(name, dtype, bool(shape))
        role = {BOOL: "mask", INT64: "indices"}.get(storage, "grad")
        return self._input(Tensor(name, role, storage), shape)

    def sparse_input(
        self,
        shape: int | Iterable[int],
        dtype: DTypeLike = "float32",
        name: str | None = None,
        *,
        duplicates: Literal["sum", "sequential"] = "sum",
        unlisted: Literal["skip", "zero"] = "skip",
    ) -> Node:
        """The gradient of a table of this `shape`, fed as `SparseRows`.

        A repeated row is summed first, or with "sequential" updated once for each occurrence.
        Rows that are not listed keep their values, or with "zero" step on a zero gradient.
        """
        name = self._new_name(name, "input")
        shape = checked_shape(name, shape)
        storage = checked_dtype(name, dtype, False)
        if not shape or storage == BOOL:
            raise GraphError(f"The sparse input {name!r} needs floats and at least one axis.")
        mode = (str(duplicates).lower(), str(unlisted).lower())
        if mode not in (("sum", "skip"), ("sum", "zero"), ("sequential", "skip")):
            raise GraphError(
                f"{name!r} has duplicates={duplicates!r}, unlisted={unlisted!r}. duplicates is "
                "'sum' or 'sequential'; unlisted is 'skip', or with 'sum' also 'zero'."
            )
        tensor = Tensor(name, "grad", storage, duplicates=mode[0])
        if mode[1] == "zero":
            return self._input(tensor, shape)
        rows = intern(self, "indexed_rows", (), tensor, row_shape(shape), BOOL, Tier.DATA, FLOAT32)
        return self._input(tensor, shape, rows)

    def outer_input(
        self, shape: Iterable[int], dtype: DTypeLike = "float32", name: str | None = None
    ) -> Node:
        """The gradient of a matrix of this `shape`, fed as `Outer` with any number of tokens."""
        name = self._new_name(name, "input")
        shape, storage = checked_shape(name, shape), checked_dtype(name, dtype, False)
        if len(shape) != 2 or storage == BOOL:
            raise GraphError(f"The outer input {name!r} needs floats and two axes, not {shape}.")
        return self._input(Tensor(name, "grad", storage, is_outer=True), shape)

    def lookup(self, variable: Node | str) -> Node:
        """The variable with this name, or the one that this node is or updates."""
        if not isinstance(variable, str):
            return self._target(variable)
        if variable not in self.variables:
            hint = near_matches(variable, self.variables)
            raise GraphError(f"The graph has no variable {variable!r}. {hint}")
        return self.variables[variable]

    def write_initial(self, variable: Node, array: Array) -> None:
        """Put the initial value into `array`, which is contiguous and already zero."""
        tensor = variable.tensor
        if tensor.snapshot is None:
            if tensor.fill:
                filled = np.broadcast_to(np.float64(tensor.fill), variable.shape)
                array[...] = encode(variable, filled)
        elif tensor.owner is None or tensor.storage == variable.dtype:
            self._snapshots.read_into(tensor.snapshot, array)
        else:  # narrow state, which was given in full
            values = np.empty(variable.shape, variable.dtype)
            self._snapshots.read_into(tensor.snapshot, values)
            array[...] = encode(variable, values)

    def _new_name(self, name: str | None, prefix: str) -> str:
        if name is None:
            number = len(self.variables if prefix == "variable" else self.inputs)
            while (name := f"{prefix}_{number}") in self.variables or name in self.inputs:
                number += 1
        if not isinstance(name, str) or not name:
            raise GraphError(f"A name is a string that is not empty, not {name!r}.")
        if name in self.variables or name in self.inputs:
            raise GraphError(f"The graph already has a tensor named {name!r}.")
        return name

    def _leaf(
        self, op: str, tensor: Tensor, shape: Shape, tier: Tier, conditions: tuple[Node, ...] = ()
    ) -> Node:
        if len(self.variables) + len(self.inputs) >= MOST_TENSORS:
            raise GraphError(
                f"No room for {tensor.name!r}: a graph holds {MOST_TENSORS:,} tensors."
            )
        dtype: DType = FLOAT32 if tensor.storage in NARROW else tensor.storage
        precision = FLOAT64 if dtype == FLOAT64 or tier is Tier.HOST else FLOAT32
        return intern(self, op, (), tensor, shape, dtype, tier, precision, conditions)

    def _input(self, tensor: Tensor, shape: Shape, *masks: Node) -> Node:
        present = intern(self, "present", (), tensor, (), BOOL)
        self.inputs[tensor.name] = self._leaf("input", tensor, shape, Tier.DATA, (present, *masks))
        return self.inputs[tensor.name]

    def _variable(self, tensor: Tensor, shape: Shape, on_host: bool = False) -> Node:
        tier = Tier.HOST if on_host or tensor.storage == INT64 else Tier.DATA
        self.variables[tensor.name] = self._leaf("variable", tensor, shape, tier)
        return self.variables[tensor.name]

    def _target(self, node: object) -> Node:
        if isinstance(node, Node) and node.op == "variable" and node.graph is self:
            return node
        if not isinstance(node, Node):
            raise GraphError(f"Expected a variable of the graph, got {type(node).__name__}.")
        target = unwrap(as_node(node, self))
        if target.op == "assign":
            target = target.assignment.variable
        elif target.op == "refined":
            target = target.args[1]
        if target.op != "variable":
            raise GraphError(f"{node!r} is not a variable: make one with graph.variable.")
        return target
