"""Writing an export without touching anything else in its folder."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from symopt.drafts import in_draft_folder
from symopt.errors import ExportError

MANIFEST = "manifest.json"


def write_folder(
    folder: Path, files: Mapping[str, Iterable[bytes]], manifest: dict[str, Any]
) -> None:
    """A file is replaced or removed only if the manifest there shows that an export left it so."""
    if folder.exists() and not folder.is_dir():
        raise ExportError(f"Cannot export to {str(folder)!r}: it is not a folder.")
    own = _own_files(folder / MANIFEST)
    stale = [name for name in own if name not in (*files, MANIFEST) and Path(name).name == name]
    strange = [
        name
        for name in (*files, *stale, MANIFEST)
        if os.path.lexists(folder / name) and _digest_of(folder / name) != own.get(name, "")
    ]
    # After an export that was cut short, some files are new and the manifest is old.
    if MANIFEST in strange:
        raise _refusal(folder, MANIFEST)

    def write(drafts: Path) -> None:
        digests = {name: _write(drafts / name, parts) for name, parts in files.items()}
        for name in strange:
            if _digest_of(folder / name) != digests.get(name, ""):
                raise _refusal(folder, name)
        _write(drafts / MANIFEST, [_sealed(manifest | {"files": digests})])
        for name in stale:  # which would be compiled with the new files
            (folder / name).unlink(missing_ok=True)
        for name in (*files, MANIFEST):
            (drafts / name).replace(folder / name)

    created = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        in_draft_folder(folder, write)
    finally:
        if created and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def _refusal(folder: Path, name: str) -> ExportError:
    return ExportError(
        f"{str(folder / name)!r} is not as an export wrote it, so it is not overwritten. "
        "Move it, or choose another folder."
    )


def _write(path: Path, parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for part in parts:
            file.write(part)
            digest.update(part)
    return digest.hexdigest()


def _digest_of(path: Path) -> str | None:
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sealed(manifest: dict[str, Any]) -> bytes:
    """With a checksum of the rest, so that an edited manifest is known to be the user's."""
    checksum = hashlib.sha256(_text(manifest).encode()).hexdigest()
    return _text(manifest | {"checksum": checksum}).encode()


def _text(manifest: dict[str, Any]) -> str:
    """One line for each variable, region or launch."""
    lines = []
    for key, value in manifest.items():
        if isinstance(value, list) and value:
            items = ",\n".join(f"    {json.dumps(item, allow_nan=False)}" for item in value)
            lines.append(f"  {json.dumps(key)}: [\n{items}\n  ]")
        else:
            lines.append(f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}")
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _own_files(path: Path) -> dict[str, Any]:
    """The digests that an untouched manifest vouches for, with its own."""
    digest = _digest_of(path)
    try:
        manifest = json.loads(path.read_bytes()) if digest else {}
        del manifest["checksum"]
        if hashlib.sha256(_sealed(manifest)).hexdigest() == digest:
            return {**manifest["files"], MANIFEST: digest}
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return {}
