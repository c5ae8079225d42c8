"""The system's C compiler, and the user's cache of what it has built."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from symopt.errors import DeviceError
from symopt.runtime.process import cache_folder

INSTALL_COMPILER = (
    "install a C compiler (Debian, Ubuntu: `sudo apt-get install gcc libc6-dev`; "
    "Fedora: `sudo dnf install gcc`; macOS: `xcode-select --install`)"
)
_FLAGS = ("-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
_SHARED = ("-w", "-fPIC", "-shared")
# They drop the tests for NaN, and loading their library makes the whole process flush subnormals.
_UNSAFE = {"-Ofast", "-ffast-math", "-funsafe-math-optimizations", "-ffinite-math-only"}

loaded: dict[tuple[str, str], ctypes.CDLL] = {}  # by a compiler's identity, and the source


class Compiler:
    """A command with its flags. Raises `DeviceError` if it does not run."""

    def __init__(self, command: Sequence[str], flags: Sequence[str]) -> None:
        self.command, self.name = command, shlex.join(command)
        self._with_flags = [*command, *flags, "-fno-fast-math", *_FLAGS]
        try:
            macros = subprocess.run(
                [*self._with_flags, "-dM", "-E", "-x", "c", os.devnull],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=True,
            ).stdout
        except subprocess.CalledProcessError as error:
            raise self._error(error.stderr) from None
        except OSError as error:
            raise DeviceError(f"`{self.name}` does not run ({error.strerror})") from None
        # The macros name the compiler's version, and each feature of the processor that it may use.
        facts = (self._with_flags, _SHARED, sorted(macros.splitlines()), platform.libc_ver())
        self.identity = hashlib.sha256(repr(facts).encode()).hexdigest()

    def load(self, source: str, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
        with self.building([source], mode) as libraries:
            pass
        return libraries[0]

    @contextmanager
    def building(
        self, sources: Sequence[str], mode: int = ctypes.RTLD_LOCAL
    ) -> Iterator[list[ctypes.CDLL]]:
        """The compiler runs during the block, and the list holds the libraries after it."""
        libraries: list[ctypes.CDLL] = []
        with ExitStack() as stack:
            missing = [source for source in sources if not self._find(source, mode)]
            started = [self._start(source, stack) for source in missing]
            yield libraries
            for source, (process, built) in zip(missing, started, strict=True):
                self._finish(source, process, built, mode)
        libraries += [loaded[self.identity, source] for source in sources]

    def _find(self, source: str, mode: int) -> bool:
        key = (self.identity, source)
        if key not in loaded and (path := self._cached(source)):
            with suppress(OSError):  # it is not there, or may not be run from there
                loaded[key] = ctypes.CDLL(str(path), mode)
        return key in loaded

    def _cached(self, source: str) -> Path | None:
        """None without a folder that only this user can write, since its files are run."""
        folder = cache_folder() / "host"
        try:
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            statuses = folder.parent.stat(), folder.stat()
        except OSError:
            return None
        if any(each.st_uid != os.geteuid() for each in statuses):
            return None
        if statuses[0].st_mode & 0o002 or statuses[1].st_mode & 0o022:
            return None
        return folder / f"{hashlib.sha256((self.identity + source).encode()).hexdigest()[:32]}.so"

    def _start(self, source: str, stack: ExitStack) -> tuple["subprocess.Popen[bytes]", Path]:
        try:
            folder = Path(tempfile.mkdtemp(prefix="symopt-"))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            text, built = folder / "step.c", folder / "step.so"
            text.write_text(source, "utf-8")
            process = subprocess.Popen(
                [*self._with_flags, *_SHARED, text, "-o", built, "-lm"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise DeviceError(f"Cannot run `{self.name}`: {error}") from None
        return stack.enter_context(process), built

    def _finish(
        self, source: str, process: "subprocess.Popen[bytes]", built: Path, mode: int
    ) -> None:
        log = process.communicate()[0]
        if process.returncode:
            raise self._error(log)
        if cached := self._cached(source):
            with suppress(OSError):
                _publish(built, cached)
        if not self._find(source, mode):
            try:
                loaded[self.identity, source] = ctypes.CDLL(str(built), mode)
            except OSError as error:
                raise DeviceError(
                    f"Cannot load what `{self.name}` built ({error}). If its folder is on a noexec "
                    "mount, set XDG_CACHE_HOME or TMPDIR to another one."
                ) from None

    def _error(self, log: bytes) -> DeviceError:
        return DeviceError(f"`{self.name}` failed: {log.decode(errors='replace').strip()[:2000]}")


def _publish(built: Path, path: Path) -> None:
    """Other processes see the whole file or none, even after a crash."""
    descriptor, draft = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(built.read_bytes())
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def system_compiler() -> Compiler:
    """$CC, or else gcc or clang, with $CFLAGS. It builds for this processor unless those say."""
    found = _system_compiler(*(os.environ.get(name, "") for name in ("CC", "CFLAGS", "PATH")))
    if isinstance(found, str):
        raise DeviceError(found)
    return found


@functools.cache
def _system_compiler(command: str, flags: str, path: str) -> Compiler | str:
    """The compiler, or why there is none."""
    words = shlex.split(command) or list(filter(shutil.which, ("gcc", "clang", "cc")))[:1]
    if not words or os.name != "posix":
        return "there is no C compiler on PATH"
    given = [flag for flag in shlex.split(flags) if flag not in _UNSAFE]
    if not any(flag.startswith(("-march=", "-mcpu=")) for flag in given):
        for native in ("-march=native", "-mcpu=native"):
            with suppress(DeviceError):
                return Compiler(words, [native, *given])
    try:
        return Compiler(words, given)
    except DeviceError as error:
        return str(error)
