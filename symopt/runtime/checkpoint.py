"""Checkpoints: one safetensors file, written whole or not at all, and checked before it is used.

Tensors are a graph's variables, by name and in their stored form. The metadata holds the format's
version, a JSON description and that description's checksum.
"""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors
import safetensors.numpy
from zlib_ng.zlib_ng import crc32  # several times as fast as zlib's

from symopt.drafts import replace_file
from symopt.errors import CheckpointError, InputError, SettingError
from symopt.graph.coding import stored_shape
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.tensor import Array, as_bytes
from symopt.runtime.store import Store
from symopt.runtime.stored import Stored, coding_of, current_coding

FORMAT_VERSION = 1
_SMALL = 1 << 20  # bytes, for which handing an array to a thread does not pay

PathLike = str | os.PathLike[str]


class Holder(Protocol):
    """What a checkpoint needs of a runtime."""

    graph: Graph
    store: Store
    originals: dict[Node, Array]

    @property
    def threads(self) -> int: ...


def save_runtime(runtime: Holder, path: PathLike) -> None:
    configs = [optimizer.config() for optimizer in _optimizers(runtime.graph)]
    write_checkpoint(path, values_of(runtime), {"optimizers": configs})


def load_runtime(runtime: Holder, path: PathLike) -> None:
    with open_checkpoint(path) as checkpoint:
        optimizers = _optimizers(runtime.graph)
        commits = checkpoint.prepare_configs(optimizers)
        checkpoint.check_variables(runtime.graph)
        _refuse_other_structure(checkpoint, runtime.graph, optimizers)
        checkpoint.check_contents(runtime.threads)
        checkpoint.commit(runtime, commits)


def values_of(runtime: Holder) -> dict[str, Stored]:
    """Every variable. A weight for which its average stands in is given as it was before."""
    variables, originals = runtime.graph.variables, runtime.originals
    runtime.store.ensure(variables.values())
    return {
        name: Stored(
            originals[node] if node in originals else runtime.store.peek(node), coding_of(node)
        )
        for name, node in variables.items()
    }


def write_checkpoint(
    path: PathLike, values: Mapping[str, Stored], description: Mapping[str, Any]
) -> None:
    if "__metadata__" in values:
        raise InputError("safetensors cannot hold a tensor named '__metadata__': rename it.")
    arrays = {name: value.array for name, value in values.items()}
    tensors = {name: [_checksum(value.array), value.coding] for name, value in values.items()}
    text = json.dumps({**description, "tensors": tensors})
    metadata = {"symopt": str(FORMAT_VERSION), "description": text, "checksum": _text_sum(text)}
    try:
        replace_file(
            Path(path).expanduser().resolve(),
            lambda draft: safetensors.numpy.save_file(arrays, draft, metadata),
        )
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from None


@contextmanager
def open_checkpoint(path: PathLike) -> Iterator[Checkpoint]:
    path = Path(path).expanduser()
    path.open("rb").close()  # for the usual errors about a missing file or a folder
    try:
        file = safetensors.safe_open(path, "numpy")  # type: ignore[no-untyped-call,unused-ignore]
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"Cannot load {path}: it is truncated, or is not a safetensors file ({error})."
        ) from None
    with file:  # safetensors has checked the layout, but would copy a tensor at every read
        yield Checkpoint(path, np.asarray(np.memmap(path, mode="r")))


class Checkpoint:
    """An open file. Only `commit` changes anything."""

    def __init__(self, path: PathLike, mapped: Array) -> None:
        start = 8 + int.from_bytes(mapped[:8].tobytes(), "little")
        self._path, self._data = path, mapped[start:]
        self._header: dict[str, Any] = json.loads(mapped[8:start].tobytes())
        metadata = self._header.pop("__metadata__", None) or {}
        version, text = metadata.get("symopt", ""), metadata.get("description", "")
        if not version.isdecimal():
            raise self.error("it is a safetensors file, but not one that symopt wrote")
        if int(version) > FORMAT_VERSION:
            raise self.error(
                f"it has format version {version}, and this symopt reads up to {FORMAT_VERSION}; "
                "install a newer one"
            )
        if _text_sum(text) != metadata.get("checksum"):
            raise self.error("its description is damaged")
        self.description: dict[str, Any] = json.loads(text)
        self._tensors: dict[str, list[Any]] = self.description["tensors"]
        if self._header.keys() != self._tensors.keys():
            raise self.error("its list of tensors is damaged")

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"Cannot load {self._path}: {cause.removesuffix('.')}.")

    def value(self, name: str) -> Stored:
        """A copy, which may outlive the file."""
        view = self._view(name)
        return view._replace(array=view.array.copy())

    def _view(self, name: str) -> Stored:
        try:
            entry = self._header[name]
            data = self._data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]])
            return Stored(data.reshape(entry["shape"]), self._tensors[name][1])
        except (KeyError, ValueError) as error:
            raise self.error(f"{name!r} is damaged ({error})") from None

    def prepare_configs(self, optimizers: Sequence[Any]) -> list[Callable[[], None]]:
        configs = self.description["optimizers"]
        if len(configs) != len(optimizers):
            raise self.error(f"it is for {len(configs)} optimizers, not {len(optimizers)}")
        try:
            return [each.prepare_config(c) for each, c in zip(optimizers, configs, strict=True)]
        except SettingError as error:
            raise self.error(f"it is for another optimizer. {error}") from None

    def check_variables(self, graph: Graph, others: Collection[str] = ()) -> None:
        """The file must have the variables of `graph`, and besides them only `others`."""
        for name, variable in graph.variables.items():
            if name not in self._tensors:
                raise self.error(f"it has no tensor {name!r}")
            self._check_variable(variable)
        for name in self._tensors:
            if name not in graph.variables and name not in others:
                raise self.error(f"it has a tensor {name!r}, for which there is no place here")

    def _check_variable(self, variable: Node) -> None:
        name, storage = variable.name, variable.tensor.storage
        header, coding = self._header[name], self._tensors[name][1]
        if header["dtype"] != _DTYPE_NAMES[storage.name]:
            raise self.error(f"{name!r} has dtype {header['dtype']} there, and {storage} here")
        if current_coding(coding) != coding_of(variable):
            raise self.error(
                f"{name!r} has the coding {coding!r} there, and {coding_of(variable)!r} here"
            )
        shape = tuple(header["shape"])
        if shape != stored_shape(variable):
            raise self.error(f"{name!r} has shape {shape} there, and {stored_shape(variable)} here")

    def check_contents(self, threads: int) -> None:
        arrays = {name: self._view(name).array for name in self._tensors}
        found = _for_each(arrays, lambda _, array: _checksum(array), threads)
        for name, (checksum, _) in self._tensors.items():
            if found[name] != checksum:
                raise self.error(f"the data of {name!r} is damaged")

    def commit(self, runtime: Holder, changes: Sequence[Callable[[], None]]) -> None:
        """Write every variable and make `changes`. Ctrl-C takes effect when all that is done."""
        variables, store = runtime.graph.variables, runtime.store
        for variable, array in store.attached.items():
            if not getattr(array.flags, "writeable", True):
                raise self.error(f"{variable!r} is read-only here")
        store.ensure(variables.values())
        arrays = {name: self._view(name).converted(node) for name, node in variables.items()}
        threads = runtime.threads if store.memory.is_host else 1

        def write() -> None:
            for change in changes:
                change()
            _for_each(arrays, lambda name, array: store.write(variables[name], array), threads)
            runtime.originals = {}

        try:
            write()
        except KeyboardInterrupt:
            write()
            raise


_DTYPE_NAMES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


def _optimizers(graph: Graph) -> list[Any]:
    return list(graph.optimizers)


def _refuse_other_structure(checkpoint: Checkpoint, graph: Graph, optimizers: list[Any]) -> None:
    """Tries the file's settings on copies, since a graph cannot follow every change."""
    copies: dict[int, Any] = {}
    for commit in checkpoint.prepare_configs(copy.deepcopy(optimizers, copies)):
        commit()
    for setting, view, built_with in graph.assumptions.values():
        loaded = copies.get(id(setting))
        if loaded is not None and view(loaded.value) != view(copy.deepcopy(built_with, copies)):
            raise checkpoint.error(
                f"{setting.name} is {loaded.value!r} there, but this graph was built with "
                f"{built_with!r}, which needs other kernels"
            )


def _for_each(
    arrays: Mapping[str, Array], work: Callable[[str, Array], Any], threads: int
) -> dict[str, Any]:
    """Threads share the large arrays, since one cannot use all of the memory's bandwidth."""
    large = [name for name, each in arrays.items() if threads > 1 and each.nbytes > _SMALL]
    with ThreadPoolExecutor(threads) as pool:
        started = {name: pool.submit(work, name, arrays[name]) for name in large}
        done = {name: work(name, each) for name, each in arrays.items() if name not in started}
        return done | {name: each.result() for name, each in started.items()}


def _checksum(array: Array) -> int:
    return crc32(as_bytes(array).data, crc32(f"{array.dtype}{array.shape}".encode()))


def _text_sum(text: str) -> str:
    return f"{crc32(text.encode()):08x}"
