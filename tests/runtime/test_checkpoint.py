import errno
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import symopt as so
from tests.front_ends import Bind, Execute
from tests.interrupts import at_each_line

VERSION_1 = Path(__file__).with_name("checkpoint_v1.safetensors")
both_fronts = pytest.mark.parametrize("front", [Execute, Bind])


def rule(**options):
    adam = so.AdamW(so.CosineDecay(0.1, 10), **{"state_dtype": "8bit"} | options)
    chain = so.chain(so.ClipByGlobalNorm(1.0), adam, so.EMA(0.5))
    chain.configure("1", weight_decay=0.0)
    return chain


def small(front=Bind, optimizer=None, shapes=((3, 2), (2,)), dtype=np.float32, **backend):
    weights = [np.ones(shapes[0], ml_dtypes.bfloat16), *(np.ones(s, dtype) for s in shapes[1:])]
    return front(optimizer or rule(), weights, **backend or {"device": "numpy"}), weights


def train(run, weights, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        run.step([rng.standard_normal(w.shape).astype(w.dtype) for w in weights])


def contents(run):
    runtime = run.stepper.runtime if isinstance(run, Bind) else run.runtime
    values = {name: runtime.read(name).tobytes() for name in runtime.graph.variables}
    return values, run.rule.config()


@both_fronts
def test_resuming_is_bit_exact_and_the_file_opens_anywhere(front, backends, tmp_path):
    path, shapes = tmp_path / "saved", ((64, 64), (3, 2))
    run, weights = small(front, shapes=shapes, device="cpu")
    train(run, weights, range(2))
    run.rule.set(max_norm=0.5, decay=0.75, betas=(0.8, 0.9))
    run.save(path)
    saved = contents(run)
    train(run, weights, range(2, 4))
    assert safetensors.numpy.load_file(path)["0/adamw/exp_avg"].dtype == np.uint8

    for name, backend in backends.items():
        others = [np.zeros_like(weights[0]), np.zeros_like(weights[1], order="F")]
        resumed = (Execute if name == "cpu" and front is Execute else Bind)(
            rule(), others, **backend
        )
        resumed.load(path)
        assert contents(resumed) == saved
        if name == "cpu":
            train(resumed, others, range(2, 4))
            assert contents(resumed) == contents(run)


def test_version_1_still_loads():
    # Written after train(..., range(3)) and `max_norm = 0.5`.
    (run, weights), (expected, theirs) = (small(shapes=((3, 2), (4096,))) for _ in range(2))
    run.load(VERSION_1)
    train(expected, theirs, range(3))
    assert (run.rule.max_norm, run.read("adamw/global_step"), run.state(0, "step")) == (0.5, 3, 3)
    np.testing.assert_allclose(weights[1], theirs[1], atol=0.03)
    np.testing.assert_allclose(run.state(1, "exp_avg"), expected.state(1, "exp_avg"), atol=2e-3)
    assert np.abs(run.state(1, "exp_avg")).max() > 6e-3


def test_bind_resumes_structure_idle_state_and_sparse_storage(tmp_path):
    def start(optimizer):
        params = {"w": np.zeros(2, np.float32), "table": np.zeros(4096, np.float32)}
        return so.bind(optimizer, params, device="numpy")

    grads = {"w": np.ones(2, np.float32), "table": so.SparseRows([5], [0.3])}
    first, second = start(so.SGD(1.0, momentum=0.5, state_dtype="8bit")), start(so.SGD())
    first.step(grads)
    first.optimizer.configure("w", frozen=True)
    first.step(grads)
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    for stepper in (first, second):
        stepper.optimizer.groups[0].frozen = False
        stepper.step(grads)
    np.testing.assert_equal(first.params, second.params)
    assert second.params["w"][0] == -2.5


@both_fronts
def test_saving_while_averages_stand_in_keeps_the_weights(front, tmp_path):
    (run, weights), (other, _) = small(front), small(front)
    train(run, weights, range(2))
    with run.rule.apply(run.stepper if front is Bind else run.runtime):
        run.save(tmp_path / "saved")
    other.load(tmp_path / "saved")
    assert contents(other) == contents(run)


def rewrite(path, **metadata):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata)


@both_fronts
@pytest.mark.parametrize(
    ("saved", "damage", "message"),
    [
        ({"shapes": ((2, 3), (2,))}, None, r"'0' has shape \(2, 3\) there"),
        ({"shapes": ((3, 2), (2,), (1,))}, None, "a tensor '2'"),
        ({"dtype": np.float16}, None, "'1' has dtype F16 there"),
        ({"optimizer": so.Lion()}, None, "another optimizer"),
        ({}, lambda path: rewrite(path, symopt="2"), "format version 2"),
        ({}, lambda path: rewrite(path, symopt=""), "not one that symopt wrote"),
        ({}, lambda path: rewrite(path, description="{}"), "description is damaged"),
        ({}, lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        ({}, lambda path: path.write_bytes(b""), "truncated"),
        ({}, lambda path: path.write_bytes(path.read_bytes()[:-2] + b"\1\1"), "data of .* damaged"),
    ],
)
def test_a_file_is_refused_by_cause_with_nothing_changed(front, saved, damage, message, tmp_path):
    path, (source, weights), (run, _) = tmp_path / "saved", small(front, **saved), small(front)
    train(source, weights, range(1))
    source.rule.betas = (0.5, 0.5)
    source.save(path)
    if damage:
        damage(path)
    before = contents(run)
    with pytest.raises(so.CheckpointError, match=message):
        run.load(path)
    assert contents(run) == before


def test_a_runtime_refuses_settings_that_its_graph_cannot_follow(tmp_path):
    small(Execute, rule(maximize=True))[0].save(tmp_path / "saved")
    run, weights = small(Execute)
    with pytest.raises(so.CheckpointError, match=r"AdamW\.maximize is True there"):
        run.load(tmp_path / "saved")
    train(run, weights, range(1))
    with pytest.raises(FileNotFoundError):
        run.load(tmp_path / "missing")


def test_a_newer_coding_is_refused(tmp_path, monkeypatch):
    run, _ = small(shapes=((64, 64), (2,)))
    with monkeypatch.context() as patch:
        patch.setattr("symopt.runtime.stored.EIGHT_BIT_VERSION", 3)
        run.save(tmp_path / "saved")
    with pytest.raises(so.CheckpointError, match="coding '8bit/3/signed'"):
        run.load(tmp_path / "saved")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    (run, weights), path = small(), tmp_path_factory.mktemp("fuzz") / "saved"
    train(run, weights, range(2))
    run.save(path)
    return path, path.read_bytes(), contents(run)


@settings(max_examples=120)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_file_is_refused_or_loads_as_it_was(original, where, removed, inserted):
    path, data, saved = original
    position = int(where * 1e6) % len(data)
    path.write_bytes(data[:position] + inserted + data[position + removed :])
    run, _ = small()
    expected = contents(run)
    try:
        run.load(path)
        expected = saved
    except so.CheckpointError:
        pass
    assert contents(run) == expected


def test_saving_keeps_links_and_permissions_and_leaves_nothing_behind(tmp_path):
    run, _ = small()
    (tmp_path / "plain").touch()
    run.save(str(tmp_path / "saved"))
    assert (tmp_path / "saved").stat().st_mode == (tmp_path / "plain").stat().st_mode
    (tmp_path / "saved").chmod(0o640)
    (tmp_path / "latest").symlink_to("saved")
    run.rule.max_norm = 3.0
    run.save(tmp_path / "latest")
    with safetensors.safe_open(tmp_path / "saved", "numpy") as file:
        assert json.loads(file.metadata()["description"])["optimizers"] == [run.rule.config()]
    assert stat.S_IMODE((tmp_path / "saved").stat().st_mode) == 0o640
    assert sorted(os.listdir(tmp_path)) == ["latest", "plain", "saved"]


def refuse(monkeypatch, function, code, only_folders=False):
    real = getattr(os, function)

    def refusing(target, *arguments, **options):
        if only_folders and not os.path.isdir(target):
            return real(target, *arguments, **options)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, function, refusing)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EPERM, errno.EACCES])
@pytest.mark.parametrize("function", ["fsync", "chmod", "open"])
def test_saving_needs_no_chmod_and_no_flush_of_the_folder(function, code, tmp_path, monkeypatch):
    (run, weights), (other, _) = small(), small()
    for step in range(2):  # a new file, and then one that is replaced
        train(run, weights, [step])
        with monkeypatch.context() as patch:
            refuse(patch, function, code, only_folders=function != "chmod")
            run.save(tmp_path / "saved")
        other.load(tmp_path / "saved")
        assert (contents(other), os.listdir(tmp_path)) == (contents(run), ["saved"])


@pytest.mark.parametrize("only_folders", [False, True])
def test_a_failing_disk_is_reported(only_folders, tmp_path, monkeypatch):
    refuse(monkeypatch, "fsync", errno.EIO, only_folders)
    with pytest.raises(OSError, match="Input/output error"):
        small()[0].save(tmp_path / "saved")
    assert os.listdir(tmp_path) == ["saved"] * only_folders


def test_ctrl_c_anywhere_in_a_save_leaves_one_whole_file_and_nothing_else(tmp_path):
    path, (run, weights), (other, _) = tmp_path / "saved", small(), small()
    run.save(path)
    old, whole, seen = path.read_bytes(), [contents(run)], set()
    train(run, weights, range(1))
    whole.append(contents(run))
    for _ in at_each_line(lambda: run.save(path), "drafts.py", "contextlib.py", "shutil.py"):
        assert os.listdir(tmp_path) == ["saved"]
        other.load(path)
        seen.add(whole.index(contents(other)))
        path.write_bytes(old)
    assert seen == {0, 1}


def test_loaded_state_does_not_depend_on_the_file(tmp_path):
    first, second = (
        so.bind(so.SGD(1, momentum=0.5), {"w": np.zeros(2)}, device="numpy") for _ in range(2)
    )
    first.step({"w": np.ones(2)})
    first.optimizer.configure("w", frozen=True)  # so that its momentum is set aside
    first.save(tmp_path / "saved")
    second.optimizer.configure("w", frozen=True)
    second.load(tmp_path / "saved")
    (tmp_path / "saved").write_bytes(bytes((tmp_path / "saved").stat().st_size))
    second.optimizer.groups[0].frozen = False
    assert second.read("w/sgd/momentum_buffer").tolist() == [1, 1]


CUT_SHORT = """
import resource, signal, sys, numpy as np, symopt as so
stepper = so.bind(so.SGD(), [np.full(1 << 18, 2, np.float32)], device="numpy")
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
try:  # Python ignores the signal, so the write fails as on a full disk
    stepper.save(sys.argv[1])
except OSError:
    print("refused", flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # now it kills, in the middle of the write
stepper.save(sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_a_full_disk_or_a_kill_leaves_the_previous_file(tmp_path, pytestconfig):
    path = tmp_path / "saved"
    so.bind(so.SGD(), [np.ones(1 << 18, np.float32)], device="numpy").save(path)
    before = path.read_bytes()
    command = [sys.executable, "-c", CUT_SHORT, path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert (done.stdout, done.returncode < 0) == ("refused\n", True), done.stderr
    assert path.read_bytes() == before


def test_a_path_may_start_at_home_and_may_not_be_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    weights = [np.ones(2)]
    stepper = so.bind(so.SGD(0.1), weights, device="numpy")
    stepper.save("~/saved")
    weights[0][:] = 5
    stepper.load("~/saved")
    assert weights[0].tolist() == [1, 1]
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        stepper.save("~")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_large_tensors_load_on_threads_into_the_step_that_is_already_built(tmp_path):
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(n, np.float32) for n in (300_000, 5, 400_000)]
    stepper = so.bind(so.Adam(0.1), weights, threads=2)
    stepper.step([w + 1 for w in weights])
    stepper.save(path := tmp_path / "saved")
    program, grads = stepper.program, [w - 1 for w in weights]
    stepper.step(grads)
    expected = [w.copy() for w in weights]
    stepper.load(path)
    stepper.step(grads)
    assert stepper.program is program
    assert all(map(np.array_equal, weights, expected))
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(so.CheckpointError, match="is damaged"):
        stepper.load(path)
    assert all(map(np.array_equal, weights, expected))
