"""Optimizers from mappings with the fields of SINGA's `OptimizerConf` and `ParamSpec`."""

from collections.abc import Iterable, Mapping
from typing import Any

from symopt.errors import SettingError, near_matches
from symopt.optimizers.base import Optimizer
from symopt.optimizers.chain import chain
from symopt.optimizers.rules.adagrad import Adagrad
from symopt.optimizers.rules.adam import Adam
from symopt.optimizers.rules.rmsprop import RMSprop
from symopt.optimizers.rules.sgd import SGD, Nesterov
from symopt.optimizers.stages import Transform
from symopt.optimizers.transforms.constraints import ClipByNorm
from symopt.optimizers.transforms.regularizers import L1, L2

_DEFAULTS = {"rho": 0.95, "beta_1": 0.9, "beta_2": 0.999, "momentum": 0.9, "delta": 1e-8}
_FIELDS = {
    "sgd": ("momentum",),
    "nesterov": ("momentum",),
    "adagrad": ("delta",),
    "rmsprop": ("rho", "delta"),
    "adam": ("beta_1", "beta_2", "delta"),
}
_TRANSFORMS = ("regularizer", "constraint")


def from_singa(
    conf: Mapping[str, Any], params: Iterable[Mapping[str, Any]] = (), *, lr: Any
) -> Optimizer:
    """SINGA's optimizer for an `OptimizerConf`, with a `ParamSpec` for each of some weights.

    The rules are SINGA's variants. A `filler` describes a weight's first value, and is not used.
    """
    _check_keys("OptimizerConf", conf, ["type", *_DEFAULTS, *_TRANSFORMS])
    kind = _type("optimizer", conf, _FIELDS, "sgd")
    for field, default in _DEFAULTS.items():
        if field not in _FIELDS[kind] and conf.get(field, default) != default:
            raise SettingError(f"{kind} has no use for {field!r}; it reads {_FIELDS[kind]}.")
    optimizer = _optimizer(kind, lr, {**_DEFAULTS, **conf})
    if not isinstance(params, Iterable) or isinstance(params, Mapping):
        raise SettingError(f"params is a list with a ParamSpec for each weight, not {params!r}.")
    for spec in params:
        _check_keys("ParamSpec", spec, ["name", "lr_mult", "decay_mult", "filler", *_TRANSFORMS])
        if not isinstance(spec.get("name"), str) or optimizer.groups.of(spec["name"]):
            raise SettingError(f"Each ParamSpec needs a name of its own, unlike {spec!r}.")
        multipliers = {name: spec[name] for name in ("lr_mult", "decay_mult") if name in spec}
        optimizer.configure(spec["name"], **multipliers, **_transforms(spec))
    transforms = list(filter(None, _transforms(conf).values()))
    return chain(*transforms, optimizer) if transforms else optimizer


def _optimizer(kind: str, lr: Any, conf: Mapping[str, Any]) -> Optimizer:
    if kind == "adam":
        return Adam(lr, betas=(conf["beta_1"], conf["beta_2"]), eps=conf["delta"])
    if kind == "adagrad":
        return Adagrad(lr, eps=conf["delta"], eps_inside_root=True)
    if kind == "rmsprop":
        return RMSprop(lr, alpha=conf["rho"], eps=conf["delta"], eps_inside_root=True)
    rule = Nesterov if kind == "nesterov" and conf["momentum"] != 0 else SGD
    return rule(lr, momentum=conf["momentum"], lr_in_velocity=True)


def _transforms(message: Mapping[str, Any]) -> dict[str, Transform | None]:
    """Those that `message` sets, in the order in which SINGA applies them."""
    found: dict[str, Transform | None] = {}
    if (conf := message.get("regularizer")) is not None:
        _check_keys("RegularizerConf", conf, ["type", "coefficient"])
        kinds = {"l2": L2, "l1": L1, "notset": None}
        cls = kinds[_type("regularizer", conf, kinds, "l2")]
        found["regularizer"] = None if cls is None else cls(conf.get("coefficient", 0.0))
    if (conf := message.get("constraint")) is not None:
        _check_keys("ConstraintConf", conf, ["type", "threshold"])
        clips = _type("constraint", conf, ["l2", "notset"], "l2") == "l2" and conf.get("threshold")
        found["constraint"] = ClipByNorm(conf["threshold"], eps=0) if clips else None
    return found


def _type(what: str, conf: Mapping[str, Any], known: Iterable[str], default: str) -> str:
    name = str(conf.get("type", default)).lower()
    if name not in known:
        raise SettingError(f"SINGA has no {what} {conf['type']!r}. {near_matches(name, known)}")
    return name


def _check_keys(message: str, conf: object, known: list[str]) -> None:
    if not isinstance(conf, Mapping):
        raise SettingError(f"{message} must be a mapping, but is {conf!r}.")
    for key in conf:
        if key not in known:
            raise SettingError(f"{message} has no field {key!r}. {near_matches(key, known)}")
