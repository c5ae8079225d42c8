"""The `symopt` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from symopt import __version__
from symopt.cli import catalogue, demo, doctor, explain, export
from symopt.errors import DeviceError, SymoptError

_FAILED, _BAD_INPUT, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"{self.prog}: {_one_line(message)} (see `{self.prog} --help`)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not be in its encoding
    parser = _Parser(
        prog="symopt",
        description="Compile update rules to fused kernels, inspect them and export them.",
        epilog="Exit status: 0 on success, 1 if a device, a check or the system fails, "
        "2 for bad input.",
    )
    parser.add_argument("--version", action="version", version=f"symopt {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (doctor, demo, catalogue, explain, export):
        module.register(commands)
    for word in sys.argv[1:] if arguments is None else arguments:
        if word.startswith("-") and word.endswith("=--"):  # argparse would make its value a list
            parser.error(f"{word[:-3]} needs a value")
    # argparse alone would take settings only before the first option.
    options, later = parser.parse_known_args(arguments)
    if later and "settings" not in options:
        parser.error(f"unrecognized arguments: {' '.join(later)}")
    options.settings = [*getattr(options, "settings", ()), *later]
    try:
        status = int(options.run(options))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (SymoptError, OSError, MemoryError) as error:
        print(f"symopt: {_one_line(str(error) or 'out of memory')}", file=sys.stderr)
        return _FAILED if isinstance(error, DeviceError | OSError | MemoryError) else _BAD_INPUT


def _one_line(message: str) -> str:
    """Messages may quote a file, so nothing that a terminal would obey is left in them."""
    line = " ".join(message.splitlines())
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
