"""Short versions of the chapters in examples/book, against least squares and torch.optim."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from tests.closeness import assert_same_change

BOOK = Path(__file__).parents[1] / "examples" / "book"


@pytest.fixture
def open_chapter(monkeypatch):
    monkeypatch.syspath_prepend(BOOK)
    return importlib.import_module


def train_as_torch_does(chapter, data, passes):
    ours = chapter.train(chapter.with_symopt, data, passes)
    theirs = chapter.train(chapter.with_torch, data, passes)
    np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-4)
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-3)
    assert ours.weights.keys() == theirs.weights.keys()
    first = chapter.first_weights(data) if hasattr(chapter, "first_weights") else {}
    # As one vector, since a bias may end where it began. Hundreds of roundings add up at random.
    vectors = [
        np.concatenate([np.ravel(weights.get(name, 0 * w)) for name, w in ours.weights.items()])
        for weights in (ours.weights, theirs.weights, first)
    ]
    assert_same_change(*vectors, steps=16, tolerance=1e-4)
    return ours


def every(stride, data):
    return data._replace(x=data.x[::stride], y=data.y[::stride])


def test_the_line_reaches_least_squares(open_chapter):
    chapter = open_chapter("fit_a_line")
    data = chapter.load()
    run = train_as_torch_does(chapter, data, passes=2)
    for name, best in chapter.least_squares(data).items():
        np.testing.assert_allclose(run.weights[name], best, rtol=0, atol=1e-4)


def test_digits(open_chapter):
    chapter = open_chapter("recognize_digits")
    data = chapter.load()
    # In float32, one rounding can put a unit on the other side of ReLU's kink.
    data = data._replace(x=np.float64(data.x), held_x=np.float64(data.held_x))
    assert train_as_torch_does(chapter, data, passes=5).scores[-1] > 0.9


def test_images_across_the_fall_of_the_rate(open_chapter):
    chapter = open_chapter("image_classification")
    run = train_as_torch_does(chapter, every(12, chapter.load()), passes=4)
    assert run.scores[-1] > 0.6  # of three classes


def test_tags_across_the_end_of_an_averaging_window(open_chapter):
    chapter = open_chapter("sequence_labelling")
    data = every(10, chapter.load())
    run = train_as_torch_does(chapter, data, passes=3)
    assert run.scores[-1] > 0.7  # the commonest tag has a fifth of the words
    np.testing.assert_array_equal(run.weights["frozen"], chapter.first_weights(data)["frozen"])
    unseen = np.setdiff1d(np.arange(chapter.WORDS), np.concatenate(data.x))
    assert len(unseen) and not run.weights["table"][unseen].any()


def test_the_first_two_chapters_run_and_plot_without_torch(python, tmp_path):
    script = """
        import runpy, sys

        book, folder = sys.argv[1:]
        sys.path.insert(0, book)
        for name in ("fit_a_line", "recognize_digits"):
            sys.argv[1:] = ["--passes", "2", "--plot", f"{folder}/{name}.png"]
            runpy.run_path(f"{book}/{name}.py", run_name="__main__")
        assert "torch" not in sys.modules
    """
    printed = python(script, BOOK, tmp_path)
    assert "held-out R2 0.33" in printed and "held-out accuracy 0." in printed
    assert [path.read_bytes()[1:4] for path in tmp_path.iterdir()] == [b"PNG"] * 2
