"""Time symopt beside its peers and the memory limit, and write the tables of the docs."""

import argparse
import importlib.util
import re
import sys
import time
from pathlib import Path

from benchmarks import report, runner
from benchmarks.pages import DOCS, ROOT, fill_markers
from benchmarks.results import Results, load_all
from benchmarks.row import SYMOPT, Setup
from benchmarks.suites import SUITES
from symopt.errors import DeviceError
from symopt.runtime.process import available_cores


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        help=f"of {', '.join(SUITES)}; by default the short ones for the device",
    )
    add("-k", default="", metavar="PATTERN", help="only rows whose name matches this expression")
    add(
        "--device",
        default="host",
        help="host, cpu, gpu, triton or part of a name that `symopt doctor` lists",
    )
    add("--threads", type=int, default=available_cores(), help="cores for every contender")
    add("--quick", action="store_true", help="small sizes, only to check that rows run")
    add("--without", nargs="+", default=[], metavar="PEER", help="e.g. compile optax limit")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="for results and pages; by default benchmarks/results and docs, or with --quick or "
        "--without a folder in build/",
    )
    add("--avx2", action="store_true", help="hold symopt's host kernels and torch to AVX2")
    add("--small-pages", action="store_true", help="give symopt no huge pages, as torch has none")
    add("--list", action="store_true", help="print the rows, and run none")
    add("--report", action="store_true", help="print the saved rows and write their pages")
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(sorted(unknown))}: choose from {', '.join(SUITES)}")
    if not 1 <= options.threads <= available_cores():
        parser.error(f"--threads must be from 1 to {available_cores()}")
    if options.out is None and (options.quick or options.without):
        options.out = ROOT / "build" / ("benchmarks-quick" if options.quick else "benchmarks")
    saved, pages = options.out or ROOT / "benchmarks" / "results", options.out or DOCS
    try:
        failures = 0 if options.report else _run(options, saved)
    except KeyboardInterrupt:  # finished rows are saved, and worth their pages
        failures = 1
    except (DeviceError, re.error, LookupError) as error:
        parser.error(str(error))
    if options.report:
        print(*report.every_row(load_all(saved)), sep="\n")
    if not options.list:
        _publish(saved, pages)
    return 1 if failures else 0


def _run(options: argparse.Namespace, folder: Path) -> int:
    """Returns the number of rows in which symopt failed. A missed target is only reported."""
    limits = [
        name for name, on in (("AVX2", options.avx2), ("small pages", options.small_pages)) if on
    ]
    runner.prepare(options.device, options.threads, limits)
    machine = runner.describe_machine(options.device, options.threads)
    machine["device"] = ", ".join([machine["device"], *limits])
    on_gpu = machine["kind"] == "gpu"
    usual = [n for n, suite in SUITES.items() if n not in ("gpu", "triton") and not suite.is_long]
    if on_gpu:
        usual = ["triton" if options.device == "triton" else "gpu"]
    chosen = [
        (suite, number, row)
        for suite in options.suites or usual
        for number, row in enumerate(SUITES[suite].rows)
        if re.search(options.k, f"{suite}/{row.name}", re.IGNORECASE)
    ]
    if not chosen:
        raise LookupError(f"no row matches {options.k!r}; --list prints them")
    if options.list:
        print(*(f"{suite}/{row.name}" for suite, _, row in chosen), sep="\n")
        return 0
    runner.preload(on_gpu)
    setup = Setup(options.device, options.threads, on_gpu, options.quick, tuple(options.without))
    results, start = Results(machine), time.monotonic()
    print(f"{len(chosen)} rows on {results.title}", flush=True)
    for suite, number, row in chosen:
        outcome = results.rows[f"{suite}/{row.name}"] = runner.measure(suite, number, setup)
        results.save(folder)
        print(f"{time.monotonic() - start:4.0f}s {suite}/{report.line(row, outcome)}", flush=True)
    return sum(SYMOPT in outcome.missing for outcome in results.rows.values())


def _publish(saved: Path, pages: Path) -> None:
    everything = load_all(saved)
    if not everything:
        sys.exit(f"{saved} holds no results.")
    report.write_pages(everything, pages)
    if pages == DOCS:
        fill_markers(ROOT / "README.md", "benchmarks", report.summary(everything))
    if importlib.util.find_spec("matplotlib"):
        from benchmarks.chart import draw

        draw(everything[0], pages / "benchmarks.svg")
    print(f"\n{report.summary(everything)}\n\nWrote {pages / report.PAGE}")


if __name__ == "__main__":
    sys.exit(main())
