"""What a graph keeps for the stages of an optimizer: state, counts, and their storage."""

import math
from collections.abc import Iterable
from typing import Any, Literal, Protocol, get_args

import numpy as np
from numpy.typing import ArrayLike

from symopt.errors import GraphError
from symopt.graph.functions import not_equal, where
from symopt.graph.node import (
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    Node,
    Shape,
    Tensor,
    as_node,
    broadcasts_to,
    cast,
    derive,
    row_shape,
)
from symopt.graph.operators import Functions
from symopt.graph.ranks import shard_of
from symopt.graph.storage import Storage
from symopt.graph.tensor import checked_shape, weight_of
from symopt.graph.variables import Variables

Per = Literal["element", "row", "tensor", "step"]
Kind = Literal["signed", "square", "exact"]

_PERS, _KINDS = get_args(Per), get_args(Kind)
_DEFAULT_STORAGE = Storage()
IDENTITY = "identity"


class Owner(Protocol):
    """An optimizer or transform, as the owner of state."""

    @property
    def stage(self) -> str: ...


# Updates that happen without a rule's asking: by weight and variable, the owner and the new value.
_Implied = dict[Node | None, dict[Node, tuple[Owner, Node]]]


class States(Variables):
    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self.step_inputs: dict[Node, bool] = {}  # what rules take beside gradients: is it optional?
        self._stages: dict[tuple[str, str], Owner] = {}
        self._storage: dict[Node, Storage] = {}  # by weight
        self._counts: _Implied = {}
        self._first_values: _Implied = {}
        self._declared: dict[Node, tuple[Per | Shape, Kind]] = {}
        self._identities: dict[tuple[Shape, DType], int] = {}
        self._started: dict[Node, Node] = {}  # state that starts from a node, as rules read it

    def state(
        self,
        owner: Owner,
        weight: Node | None,
        slot: str,
        *,
        per: Per | None = None,
        shape: Iterable[int] | None = None,
        like: Node | None = None,
        kind: Kind | None = None,
        initial: Node | ArrayLike | None = None,
    ) -> Node:
        """The variable `weight/stage/slot`, made on first use: per element, signed and zero.

        With None for `weight` it is `stage/slot`, a scalar that all of the owner's weights share.
        `per="step"` is one float64 that depends on hyperparameters and counts, kept on the host.
        In place of `per`, `shape` gives any shape, and `like` that of a node, with its precision
        and its sharding. Such state is never narrowed.
        `kind` says how the state may be narrowed: a running mean is "signed", one of squares or
        magnitudes "square", and what must keep every bit (a sum, an average) "exact".
        `initial` is a number, an array, "identity" for an identity matrix, or a node whose value
        at an element's first step is taken.
        """
        weight = None if weight is None else self._target(weight)
        name = self._state_name(owner, "" if weight is None else weight.name, slot)
        if per not in (None, *_PERS) or kind not in (None, *_KINDS):
            raise GraphError(
                f"The state {name!r} has per={per!r}, kind={kind!r}; per is one of "
                f"{', '.join(_PERS)}, and kind one of {', '.join(_KINDS)}."
            )
        if sum(given is not None for given in (per, shape, like)) > 1:
            raise GraphError(f"The state {name!r} takes only one of `per`, `shape` and `like`.")
        if weight is None and per in ("element", "row"):
            raise GraphError(f"The state {name!r} has no weight, so it cannot be per {per}.")
        shape = shape if like is None else as_node(like, self).shape
        extent = per if shape is None else checked_shape(name, shape)
        variable = self.variables.get(name)
        if variable is None:
            if extent is None:
                extent = "tensor" if weight is None else "element"
            variable = self._new_state(name, weight, slot, extent, like, kind or "signed", initial)
        else:
            self._require_same(variable, extent, kind, initial)
        if isinstance(initial, Node):
            first = cast(as_node(initial, self), variable.dtype)
            _require_fit(name, first.shape, variable.shape)
            # Unset state is NaN, since a sparse row's first step need not be the tensor's.
            value = where(not_equal(variable, variable), first, variable)
            self._started[variable] = derive("refined", (value, variable))
        if variable not in self._started:
            return variable
        self._first_values.setdefault(weight, {})[variable] = (owner, self._started[variable])
        return self._started[variable]

    def step_input(
        self,
        weight: Node | None,
        name: str,
        *,
        shape: Iterable[int] | None = None,
        optional: bool = False,
    ) -> Node:
        """The input `weight/name`, in the weight's shape, or with None the scalar input `name`.

        A step may go without an `optional` one, and then skips the updates computed from it.
        """
        weight = None if weight is None else self._target(weight)
        full_name = name if weight is None else f"{weight.name}/{name}"
        default = () if weight is None else weight.shape
        wanted = default if shape is None else checked_shape(full_name, shape)
        node = self.inputs.get(full_name)
        if node not in self.step_inputs:
            dtype = _precision([weight] if weight is not None else self._storage)
            tensor = Tensor(self._new_name(full_name, "input"), name, dtype, owner=weight)
            node = self._input(tensor, wanted)
            self.step_inputs[node] = optional
        assert node is not None
        if (node.shape, self.step_inputs[node]) != (wanted, optional):
            raise GraphError(f"The input {node!r} exists with another shape or `optional`.")
        return node

    def counter(self, owner: Owner, weight: Node | None, slot: str) -> Node:
        """An integer that starts at 0: for one weight, or with `None` for the owner as a whole."""
        weight = None if weight is None else self._target(weight)
        name = self._state_name(owner, "" if weight is None else weight.name, slot)
        if name not in self.variables:
            return self._variable(Tensor(name, slot, INT64, owner=weight), ())
        if self.variables[name].dtype != INT64:
            raise GraphError(f"The name {name!r} is needed for a count; rename the state.")
        return self.variables[name]

    def count(self, owner: Owner, weight: Node | None) -> Node:
        """The number of this step of `weight`, or of the owner: 1 at first. It advances itself."""
        taken = self.counter(owner, weight, "step" if weight is not None else "steps")
        count = self.label(taken + 1, "step")
        self._counts.setdefault(taken.tensor.owner, {})[taken] = (owner, count)
        return count

    def store_as(self, weight: Node, storage: Storage) -> Node:
        """Choose how `weight` and its state are kept. Rules should read what this returns."""
        variable = self._target(weight)
        self._storage[variable] = storage
        companion = self._companion(variable)
        if companion is None or weight is not variable:
            return weight
        return storage.refined(variable, companion)

    def _new_state(
        self,
        name: str,
        weight: Node | None,
        role: str,
        extent: Per | Shape,
        like: Node | None,
        kind: Kind,
        initial: Any,
    ) -> Node:
        shape = extent if isinstance(extent, tuple) else ()
        if weight is not None and extent in ("element", "row"):
            shape = weight.shape if extent == "element" else row_shape(weight.shape)
        models = [like] if like is not None else [weight] if weight is not None else self._storage
        precision = FLOAT64 if extent == "step" else _precision(models)
        fill, snapshot, kept = 0.0, None, kind
        if isinstance(initial, Node):
            fill, kept = math.nan, "exact"  # 8 bits cannot hold NaN
        elif isinstance(initial, str) and initial.lower() == IDENTITY:
            snapshot = self._identity(name, shape, precision)
        elif initial is not None:
            array = np.asarray(initial)
            if not np.can_cast(array.dtype, FLOAT64, "same_kind"):
                raise GraphError(
                    f"The first value of {name!r} must be a real number, an array of them, a "
                    f"node or {IDENTITY!r}, but is {initial!r:.80}."
                )
            if extent == "row" and array.shape == shape[:1]:
                array = array.reshape(shape)
            _require_fit(name, array.shape, shape)
            if array.size == 1:
                fill = float(array.item())
            else:
                snapshot = self._snapshots.add(np.broadcast_to(array.astype(precision), shape))
        storage = precision
        if weight is not None and isinstance(extent, str) and extent != "step":
            storage = self._storage_of(weight).for_state(weight, extent, kept)
        tensor = Tensor(name, role, storage, fill, snapshot, weight, kept)
        variable = self._variable(tensor, shape, on_host=extent == "step")
        self._declared[variable] = (extent, kind)
        if weight is not None and isinstance(extent, tuple) and shard_of(weight) is not None:
            self.spreads[variable] = None if like is None else shard_of(like)
        return variable

    def _identity(self, name: str, shape: Shape, dtype: DType) -> int:
        """The snapshot of an identity matrix, or a stack of them. Equal ones are stored once."""
        if len(shape) < 2:
            raise GraphError(f"{name!r} has shape {shape}, so it cannot be an identity matrix.")
        if (shape, dtype) not in self._identities:
            matrix = np.eye(shape[-2], shape[-1], dtype=dtype)
            self._identities[shape, dtype] = self._snapshots.add(np.broadcast_to(matrix, shape))
        return self._identities[shape, dtype]

    def _require_same(
        self, variable: Node, extent: Per | Shape | None, kind: Kind | None, initial: Any
    ) -> None:
        """Asking for state again may leave out how it is kept, but may not contradict that."""
        tensor, (known, known_kind) = variable.tensor, self._declared.get(variable, ("", ""))
        if initial is None or isinstance(initial, Node):
            same_start = initial is None or variable in self._started
        elif isinstance(initial, str):
            same_start = tensor.snapshot in self._identities.values()
        elif tensor.snapshot is None:
            same_start = np.allclose(initial, tensor.fill, 0, 0, equal_nan=True)
        else:
            same_start = np.size(initial) > 1
        if extent not in (None, known) or kind not in (None, known_kind) or not same_start:
            raise GraphError(
                f"The state {variable!r} already exists with another `per`, `kind` or `initial`, "
                "or another shape. Give the new state a name of its own."
            )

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


def _precision(tensors: Iterable[Node]) -> DType:
    return FLOAT64 if any(tensor.precision == FLOAT64 for tensor in tensors) else FLOAT32


def _require_fit(name: str, given: Shape, shape: Shape) -> None:
    if not broadcasts_to(given, shape):
        raise GraphError(f"The first value of {name!r} has shape {given}, but it needs {shape}.")
