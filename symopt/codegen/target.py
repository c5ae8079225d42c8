"""What the compiler needs to know about a device."""

from dataclasses import dataclass
from typing import Literal

from symopt.errors import GraphError, near_matches

# A "buffers" address is (slot << SLOT_SHIFT) + byte offset, where slot counts kernel arguments.
SLOT_SHIFT = 48
GROUPS_PER_UNIT = 32  # in a launch of the GPU schedule
# Moments that see only zero gradients turn subnormal, which slows a CPU tenfold.
BUILD_OPTIONS = "-w -cl-denorms-are-zero"


@dataclass(frozen=True)
class Target:
    kind: Literal["cpu", "gpu"]
    # "host": tables hold plain host addresses, which some CPU drivers can follow.
    # "buffers": they hold offsets into buffer arguments, which is portable.
    addressing: Literal["host", "buffers"] = "buffers"
    fp64: bool = True
    buffer_slots: int = 24  # with the other arguments, below the 31 buffers that Metal binds
    group_size: int = 256  # of the GPU schedule; a power of two
    largest_buffer: int | None = None  # in bytes
    # With host addressing on x86-64: each kernel only reports a function for any thread to call.
    entry_points: bool = False

    @property
    def lanes(self) -> int:
        """Elements in one vector: a cache line of floats, or a 16-byte access."""
        return 16 if self.kind == "cpu" else 4

    @property
    def chunk(self) -> int:
        """Elements in one piece of work. Fixed, so that sums do not depend on the thread count."""
        return 16384 if self.kind == "cpu" else 16 * self.group_size

    @property
    def tile_rows(self) -> int:
        """Of a matrix product. On a GPU each work-item holds 16 of a tile's values."""
        return 128 if self.kind == "cpu" else self.group_size // 4

    @property
    def dynamic_chunks(self) -> int:
        """Chunks for work whose size only a step knows: the rows of a sparse gradient, a batch."""
        return 64 if self.kind == "cpu" else 4 * self.group_size


def as_target(target: Target | str) -> Target:
    if isinstance(target, Target):
        return target
    presets = {"cpu": Target("cpu"), "gpu": Target("gpu")}
    if str(target).lower() not in presets:
        raise GraphError(f"Unknown target {target!r}. {near_matches(target, presets)}")
    return presets[target.lower()]
