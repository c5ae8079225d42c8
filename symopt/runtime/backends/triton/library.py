"""The routines of `graph.library` that torch has, so that their matrices stay on the device."""

from collections.abc import Callable

import torch
from torch import Tensor


def _identity(x: Tensor, columns: int) -> Tensor:
    return torch.eye(len(x), columns, dtype=x.dtype, device=x.device)


def _eigh(x: Tensor) -> tuple[Tensor, ...]:
    for dtype in dict.fromkeys([x.dtype, torch.float64]) if x.isfinite().all() else ():
        try:
            values, vectors = (each.to(x.dtype) for each in torch.linalg.eigh(x.to(dtype)))
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            continue
        if values.isfinite().all() and vectors.isfinite().all():
            return values, vectors
    return x.new_zeros(len(x)), _identity(x, len(x))


def _qr(x: Tensor) -> tuple[Tensor, ...]:
    if x.isfinite().all():
        q, r = torch.linalg.qr(x)
        if r.diagonal().isfinite().all() and q.isfinite().all():
            signs = torch.where(r.diagonal() < 0, -1, 1)
            return q * signs, r * signs[:, None]
    return _identity(x, min(x.shape)), x.new_zeros(min(x.shape), x.shape[1])


def _sort_by(x: Tensor, keys: Tensor, axis: int) -> tuple[Tensor, ...]:
    return (x.index_select(axis, torch.argsort(keys, stable=True)),)


ROUTINES: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "eigh": _eigh,
    "qr": _qr,
    "sort_by": _sort_by,
}
