"""`python -m tests.mutants [WORD]` plants each fault in a copy, and runs the tests named for it.

With a word, only the faults whose description has it. The exit status is 1 if any goes unnoticed.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.mutants.faults import FAULTS, ROOT


def run_tests(tests, fault=None):
    """pytest's exit status and last lines."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("symopt", "tests"):
            junk = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, Path(folder, name), ignore=junk)
        shutil.copy(ROOT / "pyproject.toml", folder)
        if fault is not None:
            Path(folder, "symopt", fault.file).write_text(fault.planted(), "utf-8")
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=line", *tests]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    return done.returncode, done.stdout + done.stderr


def main(word=""):
    faults = [fault for fault in FAULTS if word in fault.description]
    for tests in dict.fromkeys(fault.tests for fault in faults):
        status, output = run_tests(tests)
        if status:
            sys.exit(f"{output}\nThese tests fail with no fault planted: {tests}")
    caught = 0
    for fault in faults:
        status, output = run_tests(fault.tests, fault)
        # A fault that merely raises an error would show nothing about the comparisons.
        noticed = status == 1 and ("AssertionError" in output or "E   assert" in output)
        caught += noticed
        verdict = "caught" if noticed else "CRASHED" if status else "SURVIVED"
        failed = [line.split()[1] for line in output.splitlines() if line.startswith("FAILED")]
        print(f"{verdict:8} {fault.description}", *failed, sep="\n         ", flush=True)
    print(f"{caught} of {len(faults)} caught")
    return int(caught < len(faults) or not faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
