"""Each vendor's compiler, run on OpenCL source, with the counts that it reports."""

import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

CLANG = "clang-15"
AMD_GPU, NVIDIA_GPU, INTEL_GPU = "gfx90a", "sm_80", "tgllp"
_AMD_LIBRARIES = "/usr/lib/x86_64-linux-gnu/amdgcn/bitcode"
_NVIDIA_LIBRARY = "/usr/lib/clc/nvptx64--nvidiacl.bc"
# What the runtime gives a GPU's driver when subnormals may be flushed, as in every built-in rule.
_OPTIONS = ["-cl-denorms-are-zero", "-cl-fp32-correctly-rounded-divide-sqrt"]


class Counts(NamedTuple):
    """Of one kernel. What a compiler does not report is None."""

    registers: int | None
    scratch: int  # bytes of private memory for each thread, spills included
    occupancy: int | None = None  # waves on one SIMD unit
    instructions: int | None = None


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stdout}{done.stderr}"[:2000])
    return done.stdout + done.stderr


def _number(pattern: str, text: str) -> int:
    (found,) = re.findall(pattern, text)
    return int(found)


def _assembly(path: Path, *target: str) -> str:
    return _run(CLANG, "-cl-std=CL1.2", "-O3", "-w", "-S", "-o", "-", *_OPTIONS, *target, path)


def _amd(path: Path) -> list[Counts]:
    target = ("--target=amdgcn-amd-amdhsa", f"-mcpu={AMD_GPU}")
    text = _assembly(path, *target, f"--rocm-device-lib-path={_AMD_LIBRARIES}")
    kernels = re.findall(r"\n\w+: +; @(?:(?!\n\w+: +; @).)*?; Occupancy: \d+", text, re.DOTALL)
    return [
        Counts(
            _number(r"; TotalNumVgprs: (\d+)", each),
            _number(r"; ScratchSize: (\d+)", each),
            _number(r"; Occupancy: (\d+)", each),
            len(re.findall(r"^\t[a-z]", each, re.MULTILINE)),
        )
        for each in kernels
    ]


def _nvidia(path: Path) -> list[Counts]:
    triton = importlib.util.find_spec("triton")
    if triton is None or triton.origin is None:
        raise FileNotFoundError("ptxas comes with Triton, which is not installed")
    library = ("-Xclang", "-mlink-builtin-bitcode", "-Xclang", _NVIDIA_LIBRARY)
    ptx = path.with_suffix(".ptx")
    ptx.write_text(_assembly(path, "--target=nvptx64-nvidia-nvcl", *library))
    ptxas = Path(triton.origin).parent / "backends/nvidia/bin/ptxas"
    text = _run(ptxas, "-v", f"-arch={NVIDIA_GPU}", ptx, "-o", path.with_suffix(".cubin"))
    found = re.findall(r"(\d+) bytes stack frame[^\n]*\n[^\n]*Used (\d+) registers", text)
    return [Counts(int(registers), int(scratch)) for scratch, registers in found]


def _intel(path: Path) -> list[Counts]:
    options = ("-options", " ".join(_OPTIONS), "-out_dir", path.parent, "-output_no_suffix")
    _run("ocloc", "compile", "-file", path, "-device", INTEL_GPU, "--format", "zebin", *options)
    (binary,) = (each for each in path.parent.glob("kernels*") if each.suffix in ("", ".bin"))
    text = binary.read_bytes().decode("latin-1").partition("Intel_Symbol_Table_Void_Program\n")[0]
    kernels = text.split("execution_env:")[1:]  # that last entry is no kernel of the source's
    private = r"type: +(?:scratch|global)\s+usage: +\w+\s+size: +(\d+)"
    return [Counts(None, sum(map(int, re.findall(private, each)))) for each in kernels]


COMPILERS: dict[str, Callable[[Path], list[Counts]]] = {
    "AMD": _amd,
    "NVIDIA": _nvidia,
    "Intel": _intel,
}


def worst_counts(vendor: str, source: str) -> Counts:
    """Over all kernels of the source: the least occupancy, and the most of everything else."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.cl")
        path.write_text(source)
        kernels = COMPILERS[vendor](path)
    if len(kernels) != source.count("__kernel"):
        raise RuntimeError(f"{vendor}'s compiler reported on {len(kernels)} kernels.")
    columns = zip((max, max, min, max), zip(*kernels, strict=True), strict=True)
    return Counts(*(None if None in values else pick(values) for pick, values in columns))  # type: ignore[arg-type]
