"""The graph: a description of variables and their updates, with no device and no buffers."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from symopt.errors import GraphError, StructureError, near_matches
from symopt.graph.coding import NARROW, encode
from symopt.graph.layout import reshape
from symopt.graph.lengths import BATCH, is_batched
from symopt.graph.limits import MOST_TENSORS
from symopt.graph.node import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    Assignment,
    DType,
    Node,
    Operand,
    Shape,
    Tensor,
    Tier,
    all_of,
    as_node,
    broadcasts_to,
    cast,
    derive,
    intern,
    is_flag,
    joint_conditions,
    row_shape,
    unwrap,
)
from symopt.graph.ranks import Spread
from symopt.graph.settings import Assumption, Cell, Setting
from symopt.graph.storage import Storage
from symopt.graph.tensor import (
    Array,
    ShapeLike,
    Snapshots,
    checked_dtype,
    checked_shape,
    weight_of,
)

Per = Literal["element", "row", "tensor", "step"]
Kind = Literal["signed", "square", "exact"]

_DEFAULT_STORAGE = Storage()


class Owner(Protocol):
    """An optimizer or transform, as the owner of state."""

    @property
    def stage(self) -> str: ...


class Graph:
    """Variables, inputs and the expressions that update them. Mistakes raise as they are made."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}
        self.variables: dict[str, Node] = {}
        self.inputs: dict[str, Node] = {}
        self.labels: dict[Node, str] = {}
        self.exposures: dict[str, dict[Node | None, Node]] = {}
        self.assumptions: dict[Hashable, Assumption] = {}
        # Run before compiling, for what can be judged only on the finished graph.
        self.checks: dict[Hashable, Callable[[], None]] = {}
        self.optimizers: dict[Any, None] = {}  # those that have built updates here
        self.scope: Any = None  # that of the optimizer which is building updates at present
        self.spreads: dict[Node, Spread] = {}
        self._snapshots = Snapshots()
        self._stages: dict[tuple[str, str], Owner] = {}
        self._uncounted: dict[Node, dict[Node, Node]] = {}
        self._storage: dict[Node, Storage] = {}  # by weight
        self._companion_updates: dict[Node, Node] = {}  # by the update of their weight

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
        listed = intern(
            self, "indexed_rows", (), tensor, row_shape(shape), BOOL, Tier.DATA, FLOAT32
        )
        return self._input(tensor, shape, listed)

    def state(
        self,
        owner: Owner,
        weight: Node,
        slot: str,
        *,
        per: Per = "element",
        kind: Kind = "signed",
        initial: float = 0.0,
    ) -> Node:
        """The variable `weight/stage/slot`, made on first use.

        `per="step"` is one float64 that follows hyperparameters and counts, kept on the host.
        `kind` says how the state may be narrowed: a running mean is "signed", one of squares or
        magnitudes "square", and what must keep every bit (a sum, an average) "exact".
        """
        weight = self._target(weight)
        rows = row_shape(weight.shape)
        shapes = {"element": weight.shape, "row": rows, "tensor": (), "step": ()}
        if per not in shapes or kind not in ("signed", "square", "exact"):
            raise GraphError(
                f"State {slot!r} of {weight!r} has per={per!r}, kind={kind!r}; per is one of "
                f"{', '.join(shapes)}, and kind one of signed, square, exact."
            )
        name = self._state_name(owner, weight.name, slot)
        if name in self.variables:
            return self.variables[name]
        storage = (
            FLOAT64 if per == "step" else self._storage_of(weight).for_state(weight, per, kind)
        )
        tensor = Tensor(name, slot, storage, initial, None, weight, kind)
        return self._variable(tensor, shapes[per], on_host=per == "step")

    def counter(self, owner: Owner, weight: Node | None, slot: str) -> Node:
        """An integer that starts at 0: for one weight, or with `None` for the owner as a whole."""
        weight = None if weight is None else self._target(weight)
        name = self._state_name(owner, "" if weight is None else weight.name, slot)
        if name in self.variables:
            return self.variables[name]
        return self._variable(Tensor(name, slot, INT64, owner=weight), ())

    def count(self, owner: Owner, weight: Node) -> Node:
        """The number of this update of `weight`: 1 on the first step. It advances by itself."""
        taken = self.counter(owner, weight, "step")
        count = self.label(taken + 1, "step")
        self._uncounted.setdefault(self._target(weight), {})[taken] = count
        return count

    def update(
        self,
        variable: Node,
        value: Operand,
        state: Mapping[Node, Operand] | None = None,
        *,
        where: Node | None = None,
    ) -> Node:
        """The new value of `variable`, carrying the updates of `state` with it.

        `where` is a flag, or a mask with one boolean for each row. To update a variable twice in
        one step, pass the node that the first update returned as `variable`.
        """
        weight = self._target(variable)
        values = {variable: value, **self._uncounted.get(weight, {}), **(state or {})}
        nodes = {target: as_node(new, self) for target, new in values.items()}
        if where is not None:
            nodes[variable] = self.when(nodes[variable], where, like=weight)
        conditions = joint_conditions(nodes.values())
        if len(nodes) == 1 and nodes[variable] is variable:
            return self._assign(variable, variable, conditions)
        companion = self._companion(weight)
        if companion is not None:
            remainder = self._storage_of(weight).remainder(weight, cast(nodes[variable], FLOAT32))
            nodes[self._companion_updates.get(unwrap(variable), companion)] = remainder
        nodes = self._with_noise(weight, nodes, advance=unwrap(variable).op != "assign")
        assignments = {
            target: self._assign(target, new, conditions) for target, new in nodes.items()
        }
        first, *others = assignments.values()
        if companion is not None:
            self._companion_updates[first] = next(
                a for a in others if a.assignment.variable is companion
            )
        self._uncounted.pop(weight, None)
        return self.carry(first, others)

    def store_as(self, weight: Node, storage: Storage) -> Node:
        """Choose how `weight` and its state are kept. Rules should read what this returns."""
        variable = self._target(weight)
        self._storage[variable] = storage
        companion = self._companion(variable)
        if companion is None or weight is not variable:
            return weight
        return storage.refined(variable, companion)

    def distribute(self, tensors: Iterable[Node], spread: Spread) -> None:
        """Say how a weight and its gradient lie across processes, before any rule sees them."""
        self.spreads.update({as_node(tensor, self): spread for tensor in tensors})

    def when(self, value: Node, condition: Node, like: Node | None = None) -> Node:
        """`value`, on which updates act only where `condition`, a flag or a row mask, holds."""
        like = value if like is None else like
        condition = as_node(condition, self)
        rows = row_shape(like.shape)
        if condition.shape == like.shape[:1]:
            condition = reshape(condition, rows)
        if condition.dtype != BOOL or condition.shape not in ((), rows, like.shape):
            raise GraphError(
                f"The condition on {like!r} must be a boolean flag, or one boolean for each row "
                f"or element, but is {condition!r}."
            )
        conditions = tuple(dict.fromkeys((*joint_conditions([value, condition]), condition)))
        return derive("when", (value, condition), conditions=conditions)

    def carry(self, value: Node, updates: Iterable[Node]) -> Node:
        """`value`; whatever uses it also runs `updates`."""
        carried = tuple(as_node(update, self) for update in updates)
        return derive("carry", (value, *carried)) if carried else value

    def hyper(self, setting: Setting, position: int | None = None) -> Node:
        """The scalar in `setting`, or at `position` in it, as it is at each step."""
        return intern(self, "hyper", (), Cell(setting, position), (), FLOAT64)

    def assume(self, setting: Setting, view: Callable[[Any], object]) -> None:
        """Record that the graph was built on `view(setting.value)`."""
        if (setting, view) not in self.assumptions:
            self.assumptions[setting, view] = Assumption(setting, view, setting.value)
            setting.views[view] = None

    def check_assumptions(self) -> None:
        for assumption in self.assumptions.values():
            if not assumption.holds():
                setting = assumption.setting
                raise StructureError(
                    f"{setting.name} was {assumption.built_with!r} when this graph was built and "
                    f"is now {setting.value!r}, which needs other kernels. Set it back, or build "
                    "a new graph; so.bind does that by itself."
                )

    def label(self, node: Node, label: str) -> Node:
        """Give `node` a name in kernels and equations."""
        self.labels.setdefault(node, label)
        return node

    def expose(self, name: str, node: Node, weight: Node | None = None) -> Node:
        """Offer `node` to `exposed`. It costs nothing unless it is made an output."""
        self.exposures.setdefault(name, {})[None if weight is None else self._target(weight)] = node
        return self.label(node, name)

    def exposed(self, name: str, weight: Node | None = None) -> Node:
        """A value that a rule offers, such as "grad_norm", to pass to `compile` as an output."""
        if name not in self.exposures:
            raise GraphError(f"No rule exposes {name!r}. {near_matches(name, self.exposures)}")
        offered = self.exposures[name]
        key = None if weight is None else self._target(weight)
        if key not in offered:
            scope = "the whole step" if None in offered else "some weights"
            asked = "the whole step" if weight is None else repr(weight)
            raise GraphError(f"{name!r} is exposed for {scope}, but not for {asked}.")
        return offered[key]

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
        if tensor.snapshot is not None:
            self._snapshots.read_into(tensor.snapshot, array)
        elif tensor.fill:
            array[...] = encode(variable, np.broadcast_to(np.float64(tensor.fill), variable.shape))

    def _storage_of(self, variable: Node) -> Storage:
        return self._storage.get(weight_of(variable), _DEFAULT_STORAGE)

    def _companion(self, weight: Node) -> Node | None:
        wanted = self._storage[weight].companion(weight) if weight in self._storage else None
        if wanted is None:
            return None
        name = self._state_name(Storage, weight.name, wanted[0])
        if name in self.variables:
            return self.variables[name]
        return self._variable(Tensor(name, *wanted, owner=weight), weight.shape)

    def _with_noise(
        self, weight: Node, values: dict[Node, Node], advance: bool
    ) -> dict[Node, Node]:
        """Keys the values that round stochastically on a count of the updates of `weight`."""
        storage = self._storage_of(weight)
        noisy = [target for target in values if storage.is_stochastic(self._target(target))]
        if not noisy:
            return values
        draws = self.counter(Storage, weight, "draws")
        key = (self.label(storage.salt(weight), "salt"), draws)
        keyed = {target: derive("keyed", (cast(values[target], FLOAT32), *key)) for target in noisy}
        return values | keyed | ({draws: draws + 1} if advance else {})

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

    def _state_name(self, owner: Owner, weight_name: str, slot: str) -> str:
        stage, number = owner.stage, 1
        while self._stages.setdefault((weight_name, stage), owner) is not owner:
            number += 1
            stage = f"{owner.stage}_{number}"
        name = f"{weight_name}/{stage}/{slot}" if weight_name else f"{stage}/{slot}"
        known = self.variables.get(name)
        if name in self.inputs or (known is not None and known.tensor.role != slot):
            raise GraphError(f"The name {name!r} is needed for optimizer state; rename the tensor.")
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

    def _assign(self, previous: Node, value: Node, conditions: tuple[Node, ...]) -> Node:
        variable = self._target(previous)
        if unwrap(previous).op == "refined":
            previous = variable
        if not broadcasts_to(value.shape, variable.shape):
            raise GraphError(f"Cannot update {variable!r} with a value of shape {value.shape}.")
        if variable.dtype.kind != "f" and value.dtype != variable.dtype:
            raise GraphError(f"Cannot update {variable!r} with a value of dtype {value.dtype}.")
        conditions = tuple(c for c in conditions if broadcasts_to(c.shape, variable.shape))
        args = (all_of(self, conditions), cast(value, variable.dtype), previous)
        tier = max(arg.tier for arg in args)
        # The new value exists whichever gradients were given, but a skipped step skips its users.
        flags = tuple(filter(is_flag, conditions))
        shape, dtype, precision = variable.shape, variable.dtype, variable.precision
        attr = Assignment(variable, conditions)
        return intern(self, "assign", args, attr, shape, dtype, tier, precision, flags)
