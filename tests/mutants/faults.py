"""Small faults, each with the few tests that must notice it."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Fault(NamedTuple):
    description: str
    file: str  # within the package
    old: str  # its first occurrence is replaced
    new: str
    tests: tuple[str, ...]  # pytest's arguments

    def planted(self):
        source = (ROOT / "symopt" / self.file).read_text("utf-8")
        assert self.old in source, f"{self.file} no longer has {self.old!r}: update this fault"
        return source.replace(self.old, self.new, 1)


def selected(file, words):
    return f"tests/{file}.py", "-k", words


def within(file, tests, faults):
    return [Fault(description, file, *change, tests) for description, change in faults.items()]


# The float32 comparison is the weaker of the two, so it is the one that is put to the test.
RULES = selected("optimizers/test_rules", "float32_follows and numpy")
TRANSFORMS = selected("optimizers/test_transforms", "not cpu and not gpu")
AVERAGES = selected("optimizers/test_averages", "not cpu and not gpu")
SCHEDULES = selected("optimizers/test_schedules", "numpy")
SPARSE = selected("optimizers/test_sparse", "numpy")
CODECS = (
    "tests/graph/test_rounding.py",
    *selected("codegen/test_narrow", "test_rounding or cpu and (every_code or stall)"),
)
GRAPHS = selected("codegen/test_random_graphs", "on_the_host")
EIGHT_BIT = selected("codegen/test_narrow", "bits_of and cpu and float32")
CPU = selected("codegen/test_kernels", "cpu")
GPU = selected("codegen/test_kernels", "gpu")

FAULTS = [
    *within("optimizers/terms.py", RULES, {
        "bias correction a step ahead": ("beta**count", "beta**(count + 1)"),
        "a late bias correction is off": ("beta**count", "beta**(count + 0.05 * (count > 18))"),
        "eps outside the root": ("sqrt(squares + eps) if", "sqrt(squares) + eps if"),
        "decay 0.1% too strong": ("1 - lr * decay", "1 - lr * decay * 1.001"),
        "second moment 0.01% too large": ("* new * new", "* new * new * 1.0001"),
        "cautious mask not rescaled": ("maximum(mean(agrees), 1e-3)", "maximum(mean(agrees), 1)"),
    }),
    *within("optimizers/rules/adam.py", RULES, {
        "eps is bias-corrected": ("(root + h.eps)", "(root + h.eps / sqrt(1 - h.betas[1]**t))"),
        "decay after the step": ("w - change", "w - change * (1 - h.lr * h.weight_decay)"),
        "AMSGrad forgets slowly": ("maximum(highest, v)", "maximum(highest * 0.9999, v)"),
        "NAdam's momentum a step late": ('(t + 1, "mu_next")', '(t, "mu_next")'),
        "RAdam trusts too early": ("rho > 5", "rho > 4"),
    }),
    *within("optimizers/rules/adagrad.py", RULES, {
        "Adagrad's rate decays a step early": ("(t - 1) * h.lr_decay", "t * h.lr_decay"),
    }),
    *within("optimizers/rules/sgd.py", RULES, {
        "the first step is dampened": ("1), 1, 1 - h.dampening", "0), 1, 1 - h.dampening"),
        "Nesterov on the old velocity": ("h.momentum * new_velocity", "h.momentum * velocity"),
    }),
    *within("optimizers/rules/signs.py", RULES, {
        "Lion's direction from the wrong beta": ("grad, h.betas[0]", "grad, h.betas[1]"),
    }),
    *within("optimizers/rules/proximal.py", RULES, {
        "FTRL's l2 counted once": ("2 * h.l2", "h.l2"),
    }),
    *within("optimizers/rules/averaged.py", RULES, {
        "ASGD averages a step early": ("t - h.t0", "t + 1 - h.t0"),
    }),
    *within("optimizers/rules/layerwise.py", SPARSE, {
        "trust ratio counts absent rows": ("on_rows_of(direction, weight)", "weight"),
    }),
    *within("optimizers/transforms/constraints.py", TRANSFORMS, {
        "clipping forgets its eps of 1e-6": ("norm + h.eps", "norm"),
    }),
    *within("optimizers/transforms/averages.py", AVERAGES, {
        "an averaging window ends late": ("length >= window", "length > window"),
        "a spilled sum is overwritten": ("0, spilled + total", "0, total"),
    }),
    *within("optimizers/schedules.py", SCHEDULES, {
        "cosine decay with a short pi": ("math.pi", "3.1416"),
    }),
    # The evaluator shares the codecs with the kernels, so comparing the two cannot show these.
    *within("graph/codecs.py", CODECS, {
        "codec: bfloat16 rounds down too often": ("(random >> 16)", "(random >> 16) * 31 // 32"),
        "codec: bfloat16 ties round up": ("0x7FFF + (bits >> 16 & 1)", "0x8000"),
        "codec: bfloat16 rounds up to infinity": ("< 0x7F7F0000", "< 0x7F800000"),
        "codec: float16 rounds down too often": ("(random >> 19)", "(random >> 19) * 31 // 32"),
        "codec: float16 rounds up to infinity": ("0x7BFF", "0x7C00"),
        "codec: a float16 subnormal is misread": ("size < 0x400", "size < 0x3FF"),
        "codec: 8-bit means round up": ("= random >> (32 - shift)", "= random >> (33 - shift)"),
        "codec: 8-bit nearest rounds up": ("1 << (shift - 1)", "0"),
        "codec: squares lean down": ("random - xp.where", "random + xp.where"),
        "codec: the scale is a binade too high": ("- 1) >> 23", "+ _BINADE) >> 23"),
        "codec: the knee moves": ("5 * _BINADE", "4 * _BINADE"),
        "codec: an infinite square turns finite": ("U32) & _INFINITE_SQUARE", "U32) & largest"),
        "codec: state's noise stands still": ("+ now * _GOLDEN_RATIO", "+ now * 0"),
        "codec: all state has the same noise": ("key + stream", "key + 1"),
    }),
    *within("codegen/passes/schedules/sweeps.py", GRAPHS, {
        "kernel: a tail of one is dropped": ("If(at < end, rest)", "If(at + 1 < end, rest)"),
        "kernel: a sum of repeats ends early": ("each.run.last, ONE", "each.run.last - 1, ONE"),
        "kernel: two lanes are left unreduced": ("halving) > 1", "halving) > 2"),
    }),
    *within("codegen/passes/schedules/strips.py", EIGHT_BIT, {
        "kernel: a group's maximum misses blocks": ("range(HALVINGS)", "range(1)"),
    }),
    *within("codegen/printers/host_helpers.py", GRAPHS, {
        "kernel: a masked store drops a lane": ("n; ++k) ((vol", "n - 1; ++k) ((vol"),
    }),
    *within("codegen/passes/schedules/cpu.py", CPU, {
        "kernel: the last ticket is lost": ("(count, grain)", "(count - 1, grain)"),
    }),
    *within("codegen/passes/schedules/gpu.py", GPU, {
        "kernel: a tree reduction stops early": ("distance > 0", "distance > 1"),
        "kernel: a repeated row is stepped twice": ("in_range & ~repeats", "in_range"),
    }),
]  # fmt: skip
