"""Checks on the finished kernels. A failure here is symopt's fault, never the user's."""

from symopt.codegen.passes.body import Place
from symopt.codegen.passes.kernel import Kernel
from symopt.codegen.passes.library_calls import LibraryCall
from symopt.codegen.passes.workspace import Work
from symopt.errors import CompilerBug


def verify(kernels: list[Kernel], calls: list[LibraryCall]) -> None:
    writers = _single_writers(kernels) | {place: call for call in calls for place in call.writes}
    for call in calls:
        for place in call.reads:
            _check_read(place, call, writers)
    for kernel in kernels:
        read = [operand for each in kernel.body.instructions for operand in each.reads]
        for binding in kernel.bindings:
            for operand in read:
                _check_read(binding.places[operand], binding, writers)


def _single_writers(kernels: list[Kernel]) -> dict[Place, Work]:
    writers: dict[Place, Work] = {}
    for kernel in kernels:
        for binding in kernel.bindings:
            for store in kernel.body.stores:
                place = binding.places[store.operand]
                if place in writers:
                    raise CompilerBug(f"Two stores write the {place.kind} {place.node!r}.")
                writers[place] = binding
                if place.position is not None:
                    writers[place._replace(position=None)] = binding  # the latest, as stages ascend
    return writers


def _check_read(place: Place, reader: Work, writers: dict[Place, Work]) -> None:
    if place.node.op == "exchange" and place.kind == "reduced":
        place = Place("reduced", place.node.args[0])
    writer = writers.get(place)
    if place.kind == "variable":
        if writer is not None and writer is not reader and writer.stage <= reader.stage:
            raise CompilerBug(f"{place.node!r} is stored before a pass has read its old value.")
    elif place.kind not in ("input", "left") and (writer is None or writer.stage >= reader.stage):
        raise CompilerBug(f"The {place.kind} {place.node!r} is read before it is written.")
