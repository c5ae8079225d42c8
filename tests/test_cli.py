"""The `symopt` command."""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

import symopt as so
from symopt import shapes
from symopt.cli import main
from symopt.cli.catalogue import catalogue
from symopt.cli.config import read_optimizer
from symopt.cli.tensors import parse_shape
from symopt.cli.values import parse_settings

TOML = """\
# Clipped AdamW, naïvely tuned
[[stages]]
type = "ClipByGlobalNorm"
max_norm = 1.0

[[stages]]
type = "AdamW"
lr = { schedule = "CosineDecay", initial = 3e-4, steps = 1000 }
betas = [0.9, 0.95]
groups = [{ weights = ["b"], weight_decay = 0.0 }]
"""


def recipe():
    adam = so.AdamW(so.CosineDecay(3e-4, 1000), betas=(0.9, 0.95))
    adam.configure("b", weight_decay=0.0)
    return so.chain(so.ClipByGlobalNorm(1.0), adam)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def symopt(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
    return Outcome(status, out.getvalue(), err.getvalue())


def cost(*arguments):
    outcome = symopt("explain", "--json", *arguments)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)["total"]


def assert_one_line_refusal(outcome):
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err.startswith("symopt")
    assert outcome.err[:-1].isprintable()


@pytest.mark.parametrize("command", ["doctor", "demo", "list", "explain", "export"])
def test_each_command_has_help(command):
    assert re.search(rf"^ +{command} ", symopt("--help").out, re.MULTILINE)
    outcome = symopt(command, "--help")
    assert (outcome.status, outcome.out.split()[:3]) == (0, ["usage:", "symopt", command])


def test_the_doctor_finds_a_working_device():
    outcome = symopt("doctor")
    assert outcome.status == 0
    assert f"so.Runtime: {so.Runtime(so.Graph()).device.name}" in outcome.out
    stepper = so.bind(so.SGD(), [np.zeros(1, np.float32)])
    assert f"symopt.torch: {stepper.runtime.device.name}" in outcome.out


@pytest.fixture
def small_demo(monkeypatch, tmp_path):
    monkeypatch.setitem(shapes.MODELS, "gpt2", lambda: {"a": (300, 7), "b": (5,)})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_the_demo_checks_times_and_shows_its_kernel(small_demo):
    outcome = symopt("demo", "--device", "cpu")
    said = dict(line.split(maxsplit=1) for line in outcome.out.splitlines())
    assert outcome.status == 0
    assert said["check"].startswith("every weight agrees")
    assert re.search(r"\d+% of the measured bandwidth", said["traffic"])
    assert "__kernel" in Path(said["kernel"]).read_text()


def test_the_demo_fails_if_the_device_computes_something_else(small_demo, monkeypatch):
    rates, adamw = iter([1.01e-3]), so.AdamW
    monkeypatch.setattr(so, "AdamW", lambda lr: adamw(next(rates, lr)))
    outcome = symopt("demo", "--device", "cpu")
    assert outcome.status == 1
    assert "FAILED" in outcome.out


def test_the_known_models_have_their_published_sizes():
    assert cost("SGD", "--model", "GPT-2")["bytes_written"] == 4 * 124_439_808
    assert cost("SGD", "--model", "resnet50")["bytes_written"] == 4 * 25_557_032


def test_whatever_is_listed_is_described_and_each_optimizer_is_explained():
    listed = symopt("list").out
    for name, cls in catalogue().items():
        assert f"  {name}(" in listed
        assert symopt("list", name.upper()).out.startswith(f"{name}\n")
        if issubclass(cls, so.Optimizer):
            assert "w' = " in symopt("explain", name.lower(), "lr=0.1").out
    assert "betas: default (0.9, 0.999), in [0, 1) and [0, 1)" in symopt("list", "adam").out
    assert "one of 'float32', 'bfloat16', '8bit'" in symopt("list", "adam").out


@pytest.mark.parametrize(
    ("spec", "given_settings"),
    [
        ("AdamW", "lr=CosineDecay(3e-4,1000) betas=0.9,0.95 amsgrad=true state_dtype=8bit"),
        ("adam_w", "LR=cosine_decay(.0003,steps=1_000) betas=[.9,.95] amsgrad=1 state-dtype=8BIT"),
        (
            "so.AdamW(0.1, betas=(0.9, 0.95), state_dtype='8bit', amsgrad=True)",
            "lr=CosineDecay(3e-4,1e3)",
        ),
    ],
)
def test_settings_may_be_typed_in_many_ways(spec, given_settings):
    lr = so.CosineDecay(3e-4, 1000)
    expected = so.AdamW(lr, betas=(0.9, 0.95), amsgrad=True, state_dtype="8bit")
    assert (
        read_optimizer(spec, parse_settings(given_settings.split())).config() == expected.config()
    )


def test_settings_count_wherever_they_stand():
    before = cost("Adam", "amsgrad=true", "--model", "resnet50", "--shape", "5")
    assert before != cost("Adam", "--model", "resnet50", "--shape", "5")
    assert before == cost("Adam", "--model", "resnet50", "amsgrad=true", "--shape", "5")
    assert before == cost("Adam", "--model", "resnet50", "--shape", "5", "amsgrad=true")


JSON = json.dumps(recipe().config(), indent=2)
SAVED = {
    "plain.toml": TOML.encode(),
    "notepad.TOML": TOML.replace("\n", "\r\n").encode("utf-8-sig"),
    "nested.toml": TOML.replace("[[stages", "[[Optimizer.stages").encode(),
    "typed.toml": TOML.replace("max_norm = 1.0", 'Max-Norm = "1"')
    .replace("AdamW", "adamw")
    .encode(),
    "call.toml": re.sub(r"lr = .*", 'lr = "CosineDecay(3e-4, 1000)"', TOML).encode(),
    "plain.json": JSON.encode(),
    "powershell.json": JSON.replace("\n", "\r\n").encode("utf-16"),
    "bom.json": JSON.encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_config_means_the_same_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read_optimizer(str(tmp_path / name), {}).config() == recipe().config()
    assert read_optimizer(str(tmp_path / name), {"lr": 0.5}).lr == 0.5


def test_a_rule_written_in_sympy_comes_back_from_its_config(tmp_path):
    w, g, rate = sympy.symbols("w g Rate", real=True)
    rule = so.Rule(weight=w, grad=g, hyper={rate: 0.25}, steps=[(w, w - rate * sympy.sign(g))])
    (tmp_path / "rule.json").write_text(json.dumps(rule.config()))
    assert "w' = w - Rate*sign(g)" in symopt("explain", tmp_path / "rule.json").out
    assert read_optimizer(str(tmp_path / "rule.json"), parse_settings(["Rate=2"])).Rate == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b'type = "Adam"\nlr = 0,1\n', "line 2, column 7): 'lr = 0,1'"),
        ("a.toml", b'type = "Adam"\nlr = "0,1"\n', "Adam.lr must be a number"),
        ("a.toml", TOML.encode("utf-16"), "not UTF-8"),
        ("a.toml", b"", "with a type"),
        ("a.toml", b'type = "Adam"\nlearning_rate = 1\n', "no hyperparameter 'learning_rate'"),
        ("a.toml", b'lr = 1\n[optimizer]\ntype = "Adam"\n', "'lr' stands beside"),
        ("a.toml", b'type = "EMA"', "not an optimizer"),
        ("a.json", b'{"type": "Adam", "lr": 1, "LR": 2}', "'lr' is given twice"),
        ("a.json", b'{"type": "Adam",\n}', "line 2"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.json", b" " * (17 << 20), "at most"),
        ("a.yaml", b"type: Adam", ".toml or .json"),
    ],
    ids=range(12),
)
def test_a_bad_config_gets_one_line_that_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    outcome = symopt("explain", tmp_path / name)
    assert_one_line_refusal(outcome)
    assert name in outcome.err
    assert message in outcome.err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required"),
        ("list --all", "unrecognized"),
        ("explain Adma", "'Adam' or"),
        ("explain FTRL", "'lr'"),
        ("explain Adam lr=-1", "must be in [0, inf)"),
        ("explain Adam lr=1 LR=2", "twice"),
        ("explain Adam --lr 1", "such as lr=1e-3"),
        ("explain Adam lr=__import__('os')", "Nothing is named"),
        ("explain missing.toml", "No such file"),
        ("explain Adam --shape 50,257x768", "thousands"),
        ("explain Adam --shape=--", "needs a value"),
        ("explain Adam --shape 1,024", "thousands"),
        ("explain Adam --shape a=1 --shape a=2", "'a'"),
        ("explain Adam --shape 99999999x99999999", "limit"),
        ("explain Adam --model gpt3", "gpt2"),
        ("explain Adam --sparse table", "names no weight"),
        ("explain Adam --rows 3", "--sparse"),
        ("explain Adam --draw step.bmp", ".svg"),
        ("export Adam -o step", "no weights"),
        ("export Adam --shape 3", "--output"),
    ],
)
def test_bad_arguments_get_one_line(monkeypatch, tmp_path, command, message):
    monkeypatch.chdir(tmp_path)
    outcome = symopt(*command.split())
    assert_one_line_refusal(outcome)
    assert message in outcome.err
    assert not any(tmp_path.iterdir())


@given(
    st.lists(st.integers(0, 10**6), max_size=4),
    st.sampled_from(["x", " X ", "\N{MULTIPLICATION SIGN}", "*", ",", ", "]),
    st.sampled_from(["({})", "[ {} ]", "{}"]),
)
def test_shapes_may_be_typed_in_many_ways(lengths, separator, brackets):
    text = (brackets if lengths else "()").format(separator.join(map(str, lengths)))
    assert parse_shape(f"a=b.c={text}", "w")[:2] == ("a=b.c", tuple(lengths))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    tensors = {
        "embed": np.ones((50, 8), ml_dtypes.bfloat16),
        "b": np.ones(8, np.float32),
        "position_ids": np.arange(4),
    }
    safetensors.numpy.save_file(tensors, path)
    return path


def test_a_model_gives_shapes_and_dtypes(model):
    outcome = symopt("explain", "SGD", "--model", model)
    assert outcome.err == "symopt: left out what holds no floats: 'position_ids'\n"
    assert cost("SGD", "--model", model)["bytes_written"] == 2 * 400 + 4 * 8
    assert cost("SGD", "--model", model, "--dtype", "Float64")["bytes_written"] == 8 * 408
    sparse = cost("SGD", "--model", model, "--sparse", "emb*", "--rows", 3)
    assert sparse["bytes_written"] == 2 * 3 * 8 + 4 * 8


def test_export_writes_what_the_python_call_does(tmp_path):
    (tmp_path / "recipe.toml").write_text(TOML, "utf-8")
    weights = ["--shape", "w=3x4", "--shape", "b=4", "--target", "GPU"]
    command = ["export", tmp_path / "recipe.toml", *weights, "-o", tmp_path / "cli"]
    assert symopt(*command).status == 0
    graph, sizes = so.Graph(), {"w": (3, 4), "b": (4,)}
    pairs = [(graph.zeros(s, name=n), graph.input(s, name=f"{n}.grad")) for n, s in sizes.items()]
    updates = recipe().make_multiple(*zip(*pairs, strict=True), graph)
    expected = so.lower(graph, updates, target="gpu").export(tmp_path / "python")
    assert (tmp_path / "cli/manifest.json").read_text() == (expected / "manifest.json").read_text()
    (tmp_path / "cli/Makefile").write_text("mine")
    assert_one_line_refusal(symopt(*command))


def test_explain_profiles_a_real_step(monkeypatch):
    monkeypatch.setattr("symopt.runtime.profile.measure_bandwidth", lambda device: 1e9)
    sparse = ["--shape", "t=9x4", "--sparse", "t", "--rows", 2]
    outcome = symopt("explain", "SGD", *sparse, "--profile", "--device", "cpu")
    assert re.search(r"^update_0 +1 .*%$", outcome.out, re.MULTILINE), outcome


def assert_works_or_is_refused(*arguments):
    outcome = symopt("explain", *arguments)
    if outcome.status:
        assert_one_line_refusal(outcome._replace(err=re.sub("^.*left out.*\n", "", outcome.err)))


WORDS = [
    *("Adam", "SGD", "Chain", "EMA", "Rule", "Penalty", "ClipByValue", "Warmup", "StepDecay"),
    *("type", "stages", "groups", "weights", "w", "lr", "betas", "schedule", "then", "steps"),
    *("definition", "sympy", "python", "state", "shared", "step_variable", "transforms", "frozen"),
    *("state_dtype", "8bit", "seed", "optimizer", "initial", "limit", "hyper", "true", "1e999"),
]
FRAGMENTS = st.lists(st.sampled_from([*WORDS, *"()[],=-.x'\"\\\0\n 019", "9" * 400]), max_size=8)
TEXTS = FRAGMENTS.map("".join) | st.text(max_size=8)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | TEXTS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4)
    ),
    max_leaves=6,
)


def test_any_text_works_or_is_refused(effort):
    @settings(max_examples=100 * effort)
    @given(TEXTS, st.sampled_from(WORDS))
    def check(text, name):
        assert_works_or_is_refused("SGD", f"--shape={text}")
        assert_works_or_is_refused("Adam", f"{name}={text}")
        assert_works_or_is_refused(f"{name}({text})")

    check()


def test_any_change_to_a_config_works_or_is_refused(tmp_path, effort):
    @settings(max_examples=200 * effort)
    @given(st.integers(0, 3), st.sampled_from(WORDS), DATA)
    def check(depth, key, value):
        config = json.loads(JSON)
        adam = config["stages"][1]
        [config, adam, adam["lr"], adam["groups"][0]][depth][key] = value
        (tmp_path / "a.json").write_text(json.dumps(config))
        assert_works_or_is_refused(tmp_path / "a.json", "--shape", "b=3")

    check()


def test_any_damage_to_a_file_works_or_is_refused(tmp_path, model, effort):
    @settings(max_examples=100 * effort)
    @given(st.integers(0, 250), st.integers(0, 3), st.binary(max_size=3))
    def check(start, length, inserted):
        for name, data in (("a.toml", TOML.encode()), ("a.safetensors", model.read_bytes())):
            (tmp_path / name).write_bytes(data[:start] + inserted + data[start + length :])
        assert_works_or_is_refused(tmp_path / "a.toml", "--shape", "b=3")
        assert_works_or_is_refused("SGD", "--model", tmp_path / "a.safetensors")

    check()


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
def test_a_console_needs_no_utf_8(encoding, tmp_path):
    def printed(action):
        console = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        with contextlib.redirect_stdout(console):
            action()
        return console.buffer.getvalue().decode(encoding)

    def command(*arguments):
        statuses = []
        text = printed(lambda: statuses.append(main(list(map(str, arguments)))))
        assert statuses == [0]
        return text

    shown, step = "中" if encoding == "utf-8" else r"\u4e2d", ("AdamW", "--shape", "中=3")
    assert shown in command("explain", *step)
    assert shown in command("export", *step, "-o", tmp_path / "中")
    assert json.loads(command("explain", *step, "--json"))["total"]
    assert command("explain", *step, "--source")
    assert all(
        name in command("list", name)
        for name in re.findall(r"(\w+)\(", command("list"))
        if hasattr(so, name)
    )
    graph = so.Graph()
    update = so.SGD().make(graph.zeros(3, name="中"), graph.input(3), graph)
    assert shown in printed(so.lower(graph, [update]).explain)


def test_a_checkpoint_as_a_model_gives_its_weights_and_not_their_state(tmp_path):
    so.bind(so.Adam(), {"a/w": np.ones((4, 3), np.float32)}, device="numpy").save(tmp_path / "a")
    assert cost("SGD", "--model", tmp_path / "a")["bytes_written"] == 4 * 12


def test_a_second_shape_needs_its_own_option():
    assert "write --shape before each" in symopt("explain", "SGD", "--shape", "3", "b=4x2").err
