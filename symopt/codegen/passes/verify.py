"""Checks on the finished kernels. A failure here is symopt's fault, never the user's."""

from symopt.codegen.passes.body import Binding, Place
from symopt.codegen.passes.kernel import Kernel
from symopt.errors import CompilerBug


def verify(kernels: list[Kernel]) -> None:
    writers = _single_writers(kernels)
    for kernel in kernels:
        read = [operand for each in kernel.body.instructions for operand in each.reads]
        for binding in kernel.bindings:
            for operand in read:
                _check_read(binding.places[operand], binding, writers)


def _single_writers(kernels: list[Kernel]) -> dict[Place, Binding]:
    writers: dict[Place, Binding] = {}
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


def _check_read(place: Place, reader: Binding, writers: dict[Place, Binding]) -> None:
    if place.node.op == "exchange" and place.kind == "reduced":
        place = Place("reduced", place.node.args[0])
    writer = writers.get(place)
    if place.kind == "variable":
        if writer is not None and writer is not reader and writer.stage <= reader.stage:
            raise CompilerBug(f"{place.node!r} is stored before a pass has read its old value.")
    elif place.kind not in ("input", "left") and (writer is None or writer.stage >= reader.stage):
        raise CompilerBug(f"The {place.kind} {place.node!r} is read before it is written.")
