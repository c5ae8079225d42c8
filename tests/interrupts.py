"""Ctrl-C at every point of a call, in turn."""

import itertools
import sys


def at_each_line(call, *files):
    """Interrupts `call` at its first line in one of `files`, then at its second, and so on.

    Yields after each, while the exception and its frames are still alive, as they are at a prompt.
    """
    for position in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, position=position, lines=lines):
            if not frame.f_code.co_filename.endswith(files):
                return None
            if event == "line" and next(lines) == position:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        try:
            try:
                sys.settrace(trace)
                call()
            finally:
                sys.settrace(before)
        except KeyboardInterrupt:
            yield
        else:
            assert 0 < next(lines) <= position, "an interrupt was swallowed, or none was sent"
            return
