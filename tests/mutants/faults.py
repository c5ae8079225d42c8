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

FAULTS = [
    *within("optimizers/terms.py", RULES, {
        "bias correction a step ahead": ("beta**count", "beta**(count + 1)"),
        "bias correction stops at step 19": ("beta**count", "beta**count * (1 - 0.01 * (count > 18))"),
        "eps outside the root": ("sqrt(squares + eps) if", "sqrt(squares) + eps if"),
        "decay 0.1% too strong": ("1 - lr * decay", "1 - lr * decay * 1.001"),
        "second moment 0.01% too large": ("* new * new", "* new * new * 1.0001"),
        "cautious mask not rescaled": ("maximum(mean(agrees), 1e-3)", "maximum(mean(agrees), 1)"),
    }),
    *within("optimizers/rules/adam.py", RULES, {
        "eps inside Adam's correction": ("(root + h.eps)", "(root + h.eps / sqrt(1 - h.betas[1]**t))"),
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
        "a spilled sum is overwritten": ("where(ends, 0, spilled + total)", "where(ends, 0, total)"),
    }),
    *within("optimizers/schedules.py", SCHEDULES, {
        "cosine decay with a short pi": ("math.pi", "3.1416"),
    }),
]  # fmt: skip
