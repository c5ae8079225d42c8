"""Reports, drawings, profiles, and the bandwidth that they are held against."""

import shutil
import signal
from xml.etree import ElementTree

import numpy as np
import pytest

import symopt as so
from symopt.runtime import bandwidth, profile
from tests.codegen.examples import EXAMPLES, optimized
from tests.steps import adam_step, ones


def drawn_texts(explanation):
    return [text for text in ElementTree.fromstring(explanation._repr_svg_()).itertext()]


def test_explain_prints_the_equations_kernels_and_costs(capsys):
    opt = so.chain(so.ClipByGlobalNorm(1.0), so.SGD(0.1))
    explanation = so.lower(*optimized(opt, [(1000,), (30, 100)])).explain()
    printed = capsys.readouterr().out
    assert printed == f"{explanation}\n"
    assert all(line in printed for line in opt.equations().text.splitlines())
    rows = [line.split() for line in printed.splitlines()]
    assert ["reduce_0", "elements", "2", "20,000", "16,000", "16"] in rows
    assert ["bytes", "written", "16,024", "4.01"] in rows


def test_a_sparse_step_is_given_as_a_function_of_its_rows():
    program = so.lower(*optimized(so.SGD(0.1), [(100, 8)], sparse={}))
    rows = [line.split() for line in str(program.explain(10, show=False)).splitlines()]
    assert ["bytes", "read", "720", "0", "72", "0.90"] in rows


@pytest.mark.parametrize("name", ["trained", "lamb", "averaged_sparse", "narrow"])
def test_each_kernel_is_one_box_of_the_drawing(require, name):
    require(shutil.which("dot"), "Graphviz is not installed")
    program = so.lower(*EXAMPLES[name]())
    titles = [text.partition(":")[0] for text in drawn_texts(program.explain(show=False))]
    assert all(titles.count(kernel.name) == 1 for kernel in program.kernels)


def test_what_one_kernel_leaves_leads_to_the_next():
    dot = so.lower(*EXAMPLES["clipped_momentum"]()).explain(show=False).dot
    assert "reduce_0_w1 -> combine_1_r0" in dot
    assert "combine_1_w1 -> update_2_" in dot


def test_names_stay_text_in_reports_and_drawings(require, tmp_path):
    require(shutil.which("dot"), "Graphviz is not installed")
    graph, name = so.Graph(), '<b>"]; a -> b \\N & 重\x1b[2J\n'
    update = so.SGD().make(graph.zeros(3, name=name), graph.input(3), graph)
    explanation = so.lower(graph, [update]).explain(show=False)
    shown = '<b>"]; a -> b \\N & 重\\x1b[2J\\n'
    assert shown in explanation.text
    assert "\x1b" not in explanation.text
    assert shown in drawn_texts(explanation)
    assert explanation.draw(tmp_path / "step.PNG").read_bytes().startswith(b"\x89PNG")


def test_without_graphviz_only_dot_files_are_drawn(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    explanation = so.lower(*EXAMPLES["adamw"]()).explain(show=False)
    assert explanation._repr_svg_() is None
    assert explanation.draw(tmp_path / "step.dot").read_text() == explanation.dot
    with pytest.raises(OSError, match="Graphviz"):
        explanation.draw(tmp_path / "step.svg")
    assert not (tmp_path / "step.svg").exists()


@pytest.fixture
def known_bandwidth(monkeypatch):
    monkeypatch.setattr(profile, "measure_bandwidth", lambda device: 1e9)


def test_a_profile_takes_real_steps_and_times_each_kernel(schedule, known_bandwidth):
    profiled, plain = (adam_step([(300,), (5, 7)], **schedule) for _ in range(2))
    result = profiled.profile(ones(profiled), steps=3)
    for _ in range(3):
        plain.execute(ones(plain))
    np.testing.assert_array_equal(profiled.runtime.read("w0"), plain.runtime.read("w0"))
    costs = profiled.program.kernel_costs()
    assert list(result.kernels) == list(costs)
    for name, timing in result.kernels.items():
        assert timing.share == pytest.approx(costs[name].bytes_moved / timing.seconds / 1e9)
        assert name in str(result)
    assert result.step.launches == len(costs)


def test_ctrl_c_within_a_profile_leaves_a_whole_step(known_bandwidth, monkeypatch):
    step = adam_step([(300,)], device="cpu")
    wait = step._runner._wait
    monkeypatch.setattr(step._runner, "_wait", lambda: (wait(), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        step.profile(ones(step))
    assert step.runtime.read("w0/adam/step") == 1
    np.testing.assert_allclose(step.runtime.read("w0"), -0.1, 1e-5)


def test_the_evaluator_has_no_profile():
    step = adam_step([(3,)], device="numpy")
    with pytest.raises(so.DeviceError, match="no kernels"):
        step.profile(ones(step))


@pytest.mark.parametrize(
    ("name", "read_only", "read_write"), [("host", 1, 0), ("host", 1, 3), ("gpu", 1, 3)]
)
def test_traffic_moves_the_bytes_that_it_counts_in_one_pass(backends, name, read_only, read_write):
    device = so.Runtime(so.Graph(), **backends[name]).device
    traffic = bandwidth.Traffic(device, 200_000, read_only, read_write)
    assert traffic.bytes == 4 * 200_000 * (read_only + 2 * read_write)
    for walk in traffic.walks:
        costs = walk.program.kernel_costs().values()
        assert max(cost.bytes_moved for cost in costs) == pytest.approx(traffic.bytes, rel=1e-3)
