"""Checkpoints: one safetensors file, written whole or not at all, and checked before it is used.

Tensors are a graph's variables, by name and in their stored form. The metadata holds the format's
version, a JSON description and that description's checksum.
"""

from __future__ import annotations

import copy
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors
import safetensors.numpy

from symopt.errors import CheckpointError, InputError, SettingError
from symopt.graph.coding import stored_shape
from symopt.graph.graph import Graph
from symopt.graph.node import Node
from symopt.graph.tensor import Array, as_bytes
from symopt.runtime.stored import Stored, coding_of

if TYPE_CHECKING:
    from symopt.runtime.runtime import Runtime

FORMAT_VERSION = 1

PathLike = str | os.PathLike[str]


def save_runtime(runtime: Runtime, path: PathLike) -> None:
    configs = [optimizer.config() for optimizer in _optimizers(runtime.graph)]
    write_checkpoint(path, values_of(runtime), {"optimizers": configs})


def load_runtime(runtime: Runtime, path: PathLike) -> None:
    with open_checkpoint(path) as checkpoint:
        optimizers = _optimizers(runtime.graph)
        commits = checkpoint.prepare_configs(optimizers)
        checkpoint.check_variables(runtime.graph)
        _refuse_other_structure(checkpoint, runtime.graph, optimizers)
        checkpoint.check_contents()
        checkpoint.commit(runtime, commits)


def values_of(runtime: Runtime) -> dict[str, Stored]:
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
    tensors = {name: [_checksum(value.array), value.coding] for name, value in values.items()}
    text = json.dumps({**description, "tensors": tensors})
    metadata = {"symopt": str(FORMAT_VERSION), "description": text, "checksum": _text_sum(text)}
    with _replacing(Path(path).expanduser().resolve()) as draft:
        arrays = {name: value.array for name, value in values.items()}
        try:
            safetensors.numpy.save_file(arrays, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A file beside `path` that takes its place once it is whole and on the disk."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file in it.")
    with tempfile.TemporaryDirectory(".partial", ".symopt-", path.parent) as folder:
        draft, fresh = Path(folder, "draft"), Path(folder, "fresh")
        yield draft
        fresh.touch()  # shows which permissions a new file gets
        shutil.copymode(path if path.exists() else fresh, draft)
        _flush(draft)
        draft.replace(path)
    if os.name == "posix":
        _flush(path.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
    with file:
        yield Checkpoint(path, file)


class Checkpoint:
    """An open file. Only `commit` changes anything."""

    def __init__(self, path: PathLike, file: Any) -> None:
        self._path, self._file = path, file
        metadata = file.metadata() or {}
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
        if set(file.keys()) != self._tensors.keys():
            raise self.error("its list of tensors is damaged")

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"Cannot load {self._path}: {cause.removesuffix('.')}.")

    def value(self, name: str) -> Stored:
        try:
            return Stored(self._file.get_tensor(name), self._tensors[name][1])
        except (safetensors.SafetensorError, TypeError, AttributeError) as error:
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
        header, coding = self._file.get_slice(name), self._tensors[name][1]
        if header.get_dtype() != _DTYPE_NAMES[storage.name]:
            raise self.error(f"{name!r} has dtype {header.get_dtype()} there, and {storage} here")
        if coding != coding_of(variable):
            raise self.error(
                f"{name!r} has the coding {coding!r} there, and {coding_of(variable)!r} here"
            )
        shape = tuple(header.get_shape())
        if shape != stored_shape(variable):
            raise self.error(f"{name!r} has shape {shape} there, and {stored_shape(variable)} here")

    def check_contents(self) -> None:
        """Reads one tensor at a time, so that loading needs no second copy of them all."""
        for name, (checksum, _) in self._tensors.items():
            if _checksum(self.value(name).array) != checksum:
                raise self.error(f"the data of {name!r} is damaged")

    def commit(self, runtime: Runtime, changes: Sequence[Callable[[], None]]) -> None:
        """Write every variable and make `changes`. Ctrl-C takes effect when all that is done."""
        variables, store = runtime.graph.variables, runtime.store
        for variable, array in store.attached.items():
            if not getattr(array.flags, "writeable", True):
                raise self.error(f"{variable!r} is read-only here")
        store.ensure(variables.values())

        def write() -> None:
            for change in changes:
                change()
            for name, variable in variables.items():
                store.write(variable, self.value(name).array)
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


def _checksum(array: Array) -> int:
    return zlib.crc32(as_bytes(array).data, zlib.crc32(f"{array.dtype}{array.shape}".encode()))


def _text_sum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
