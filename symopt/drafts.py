"""Writing files so that they appear whole or not at all, with nothing left behind."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

# How network and container file systems say that they do not offer an operation.
_REFUSALS = {errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF}


def in_draft_folder(parent: Path, work: Callable[[Path], None]) -> None:
    """Call `work` with a new hidden folder in `parent`, and then remove it and its files.

    A context manager would leave the folder if Ctrl-C came while it was entered or left.
    """
    folder = parent / f".symopt-{secrets.token_hex(8)}.partial"
    try:
        folder.mkdir(0o700)
        work(folder)
        _remove(folder)
    except BaseException:
        _remove(folder)
        raise


def replace_file(path: Path, write: Callable[[Path], None]) -> None:
    """Have `write` fill a draft, which takes the place of `path` once it is on the disk."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file in it.")

    def work(folder: Path) -> None:
        draft, fresh = folder / "draft", folder / "fresh"
        write(draft)
        _flush(draft)
        fresh.touch()  # shows which permissions a new file gets
        with _if_offered():
            shutil.copymode(path if path.exists() else fresh, draft)
        draft.replace(path)

    in_draft_folder(path.parent, work)
    with _if_offered():
        _flush(path.parent)


def _remove(folder: Path) -> None:
    if folder.exists():
        for file in folder.iterdir():
            file.unlink()
        folder.rmdir()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _if_offered() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
