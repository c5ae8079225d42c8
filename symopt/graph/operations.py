"""The one table of elementwise operations, and the reductions built on it."""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np


class Operation(NamedTuple):
    # "real" computes in floating point; "number" keeps integer scalars whole.
    kind: Literal["real", "number", "test", "logic", "select"]
    numpy: Callable[..., Any]
    # OpenCL C, valid for scalars and vectors alike. `{sqrt}` names a helper of the operand type.
    c: str
    # Python's own operator, where it means the same and is faster on scalars than the ufunc.
    python: Callable[..., Any] | None = None


def _select(condition: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def _function(name: str, numpy: Callable[..., Any]) -> Operation:
    return Operation("real", numpy, f"{{{name}}}({{0}})")


# OpenCL's fmax, fmin and sign hide NaN, so those three are spelled out.
OPERATIONS: dict[str, Operation] = {
    "add": Operation("number", np.add, "{0} + {1}", operator.add),
    "sub": Operation("number", np.subtract, "{0} - {1}", operator.sub),
    "mul": Operation("number", np.multiply, "{0} * {1}", operator.mul),
    "div": Operation("real", np.true_divide, "{0} / {1}", operator.truediv),
    "neg": Operation("number", np.negative, "-({0})", operator.neg),
    "pow": Operation("real", np.power, "{pow}({0}, {1})", operator.pow),
    "mod": Operation("real", np.mod, "{mod}({0}, {1})"),
    "atan2": Operation("real", np.arctan2, "{atan2}({0}, {1})"),
    "maximum": Operation("number", np.maximum, "(({0} > {1}) | ({0} != {0})) ? {0} : {1}"),
    "minimum": Operation("number", np.minimum, "(({0} < {1}) | ({0} != {0})) ? {0} : {1}"),
    "sign": Operation("real", np.sign, "{0} > 0 ? ({type})1 : {0} < 0 ? ({type})-1 : {0} - {0}"),
    "abs": _function("fabs", np.abs),
    "sqrt": _function("sqrt", np.sqrt),
    "exp": _function("exp", np.exp),
    "expm1": _function("expm1", np.expm1),
    "log": _function("log", np.log),
    "log1p": _function("log1p", np.log1p),
    "tanh": _function("tanh", np.tanh),
    "sin": _function("sin", np.sin),
    "cos": _function("cos", np.cos),
    "atan": _function("atan", np.arctan),
    "floor": _function("floor", np.floor),
    "ceil": _function("ceil", np.ceil),
    "less": Operation("test", np.less, "{0} < {1}", operator.lt),
    "less_equal": Operation("test", np.less_equal, "{0} <= {1}", operator.le),
    "equal": Operation("test", np.equal, "{0} == {1}", operator.eq),
    "not_equal": Operation("test", np.not_equal, "{0} != {1}", operator.ne),
    "isfinite": Operation("test", np.isfinite, "{0} - {0} == 0"),
    "and": Operation("logic", np.logical_and, "{0} & {1}", operator.and_),
    "or": Operation("logic", np.logical_or, "{0} | {1}", operator.or_),
    "not": Operation("logic", np.logical_not, "!{0}", operator.invert),
    "where": Operation("select", _select, "{0} ? {1} : {2}"),
}

# The value that leaves each reduction unchanged, by the operation that it repeats.
IDENTITIES = {"add": 0.0, "maximum": -np.inf, "minimum": np.inf}
