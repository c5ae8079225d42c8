"""What the compiler needs to know about a device."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from symopt.errors import GraphError, near_matches

Kind: TypeAlias = Literal["cpu", "gpu", "host", "triton"]

# A "buffers" address is (slot << SLOT_SHIFT) + byte offset, where slot counts kernel arguments.
SLOT_SHIFT = 48
# Moments that see only zero gradients turn subnormal, which slows a CPU tenfold.
BUILD_OPTIONS = "-w -cl-denorms-are-zero"


@dataclass(frozen=True)
class Target:
    """Says how kernels are written. Wherever one is taken, its `kind` alone may stand for it.

    The kind is "host" for C, "cpu" or "gpu" for OpenCL, or "triton". The other fields describe
    an OpenCL device: whether kernels get addresses or buffers, whether it has float64, how many
    buffers a kernel may take, the threads of a work-group, and the largest buffer in bytes.
    With `tensor_cores`, Triton multiplies float32 matrices on those of an NVIDIA GPU.
    """

    kind: Kind
    # "host": tables hold plain addresses, which C, Triton and some CPU drivers can follow.
    # "buffers": they hold offsets into buffer arguments, which is portable OpenCL.
    addressing: Literal["host", "buffers"] = "buffers"
    fp64: bool = True
    buffer_slots: int = 24  # with the other arguments, below the 31 buffers that Metal binds
    group_size: int = 256  # threads that share a chunk on a GPU; a power of two
    largest_buffer: int | None = None  # in bytes
    cores: int = 4  # of a CPU; it changes neither the source nor any result
    tensor_cores: bool = False

    def __post_init__(self) -> None:
        if self.kind in ("host", "triton"):
            object.__setattr__(self, "addressing", "host")

    @property
    def on_cpu(self) -> bool:
        return self.kind in ("cpu", "host")

    @property
    def lanes(self) -> int:
        """Elements in one block: a cache line of floats, or 16 bytes for each thread."""
        return {"gpu": 4, "triton": 4 * self.group_size}.get(self.kind, 16)

    @property
    def chunk(self) -> int:
        """Elements in one piece of work. Fixed, so that sums do not depend on the thread count."""
        return 16384 if self.on_cpu else 16 * self.group_size

    @property
    def tile_rows(self) -> int:
        """Of a matrix product. On a GPU each thread holds 16 of a tile's values."""
        return 128 if self.on_cpu else 64 if self.kind == "triton" else self.group_size // 4

    @property
    def dynamic_chunks(self) -> int:
        """Chunks for work whose size follows the batch."""
        return 64 if self.on_cpu else 4 * self.group_size

    @property
    def least_workspace(self) -> int:
        """In bytes. Below it, more launches would cost more than the memory is worth."""
        return 4096 * self.group_size**2 if self.kind == "triton" else 1 << 20

    @property
    def key_pieces(self) -> int:
        """The most pieces that a reduction cuts listed rows into. Each has a partial result."""
        if self.kind == "triton":  # a program has one warp, and a large GPU runs about 4,096
            return max(self.group_size**2 // 16, 16)
        return 1024 if self.on_cpu else self.dynamic_chunks

    @property
    def key_chunks(self) -> int:
        """Chunks for listed rows. Each costs a little even if a step has no rows for it."""
        return min(16 * self.cores, self.key_pieces) if self.on_cpu else self.key_pieces


def as_target(target: Target | str) -> Target:
    if isinstance(target, Target):
        return target
    for kind in get_args(Kind):
        if kind == str(target).lower():
            return Target(kind)
    raise GraphError(f"Unknown target {target!r}. {near_matches(target, get_args(Kind))}")
