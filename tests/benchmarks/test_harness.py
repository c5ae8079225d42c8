"""What the benchmark command concludes from given measurements. Nothing here is timed."""

import pytest

from benchmarks import report
from benchmarks.pages import fill_markers
from benchmarks.results import Results, load_all
from benchmarks.row import AtMost, Faster, Outcome, Row, Setup
from benchmarks.suites import SUITES
from benchmarks.timing import race

MACHINE = {"device": "A | CPU", "kind": "cpu", "threads": 2, "versions": {"torch": "2.13.0"}}


def outcome(**seconds):
    return Outcome({"step": {name.replace("_", " "): value for name, value in seconds.items()}})


def test_the_fastest_peer_is_neither_the_limit_nor_symopt_itself():
    measured = outcome(symopt=2, symopt_early=1, limit=1, slow=10, quick=5)
    assert measured.speedup() == 2.5
    assert measured.speedup(("slow", "absent")) == 5


@pytest.mark.parametrize(
    "target, met",
    [
        (Faster(2.5), True),
        (Faster(2.6), False),
        (Faster(0.6, ("limit",)), False),
        (Faster(1, ("absent",)), None),
        (Faster(1, metric="first"), None),
        (AtMost(2), True),
        (AtMost(1.9), False),
    ],
)
def test_a_target_is_met_missed_or_not_measured(target, met):
    measured = outcome(symopt=2, limit=1, peer=5)
    assert report.is_met(target, measured) is met
    word = {True: ": met", False: ": MISSED", None: ": not measured"}[met]
    assert word in report.line(Row("row", None, (target,)), measured)


def test_a_race_takes_medians_and_names_a_missing_peer():
    reported = iter([9.0, 9.0] + [1.0] * 10**6)
    contenders = {
        "symopt": lambda: lambda: {"step": next(reported, 1.0)},
        "absent": lambda: __import__("no_such_peer"),
        "left out": lambda: pytest.fail("it should not be built"),
    }
    measured = race(contenders, Setup("cpu", 1, without=("LEFT",)))
    assert measured.values["step"] == {"symopt": 1.0}
    assert measured.missing == {"absent": "no_such_peer is not installed"}


def test_a_rerun_replaces_its_rows_and_the_page_shows_losses(tmp_path):
    first, second = (f"matrix/{row.name}" for row in SUITES["matrix"].rows[:2])
    rows = {first: outcome(symopt=1, peer=8), second: outcome(symopt=1, peer=3)}
    Results(MACHINE, rows).save(tmp_path)
    Results(MACHINE, {second: outcome(symopt=2, peer=1)}).save(tmp_path)
    report.write_pages(load_all(tmp_path), tmp_path)
    page = (tmp_path / report.PAGE).read_text("utf-8")
    assert r"| A \| CPU, 2 threads | The step | 2 | 2.00x | 0.50x | 1 |" in page
    assert "2 rows, which meet 1 of 2 targets" in page
    assert "| 2 s | peer 1 s | 0.50x |" in page.partition("behind?")[2]
    assert "MISSED (0.50x)" in "".join(report.every_row(load_all(tmp_path)))


def test_markers_are_filled_again_and_the_rest_is_kept(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before <!-- t --><!-- /t --> after")
    for text in ("old", r"new \1"):
        fill_markers(page, "t", text)
    assert page.read_text() == "before <!-- t -->\n\nnew \\1\n\n<!-- /t --> after"


@pytest.mark.parametrize("suite", SUITES)
def test_rows_have_names_of_their_own(suite):
    names = [row.name for row in SUITES[suite].rows]
    assert len(set(names)) == len(names)
