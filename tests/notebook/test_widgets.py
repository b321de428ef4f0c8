import gc
import weakref
from unittest.mock import Mock

import pytest
from matplotlib.backends.backend_agg import RendererAgg

from analysis.notebook import widgets


def draw(figure, height, colour="red"):
    if height < 0:
        raise ValueError("<i>negative</i>")
    figure.subplots().bar(0, height, color=colour)


def test_an_explorer_redraws_and_shows_errors_as_text():
    explorer = widgets.Explorer(draw, (2, 2), height=([-1, 1, 2], 1), colour=["red", "blue"])
    first = bytes(explorer.image.value)
    explorer.controls["colour"].value = "blue"
    assert bytes(explorer.image.value) != first
    explorer.controls["height"].value = -1
    assert "ValueError: &lt;i&gt;negative" in explorer.message.value
    assert explorer.image.layout.display == "none"
    explorer.controls["height"].value = 2
    assert (explorer.message.value, explorer.image.layout.display) == ("", None)


def test_a_redrawn_picture_keeps_nothing_of_the_last():
    moved, fresh = (widgets.Explorer(draw, (2, 2), height=h) for h in ([7, 1], [1]))
    moved._layouts = fresh._layouts
    moved.controls["height"].value = 1
    assert bytes(moved.image.value) == bytes(fresh.image.value)


def draw_words(figure, paper="white", ink="black", size=10, place=0.5, words="Ågf $x^2$"):
    ax = figure.add_axes((0.2, 0.2, 0.6, 0.6), facecolor=paper, xticks=[], yticks=[])
    for angle in (0, 40, 90):
        ax.text(place, 0.5, words, color=ink, size=size, rotation=angle, style="italic")
    ax.text(0.8, 0.1, "cut off here", clip_on=True)
    figure.text(-0.05, 0.97, "over the edge")
    figure.text(0.2, 0.02, "two\nlines")


@pytest.mark.filterwarnings("ignore:There are no gridspecs")
@pytest.mark.parametrize(
    "options",
    [
        {"paper": ["white", "yellow"]},
        {"ink": ["black", "red"]},
        {"size": [10, 11]},
        {"place": [0.5, 0.503]},
        {"words": ["fjord", "fjorb"]},
    ],
)
def test_copied_words_are_those_that_matplotlib_would_write(options, monkeypatch):
    def second_picture():
        explorer = widgets.Explorer(draw_words, (2, 2), **options)
        (control,) = explorer.controls.values()
        control.index = 1
        return bytes(explorer.image.value)

    copied = second_picture()
    monkeypatch.setattr(widgets.lettering, "Renderer", RendererAgg)
    assert copied == second_picture()


def test_words_that_stay_are_written_once(monkeypatch):
    explorer = widgets.Explorer(draw, (2, 2), height=[1], colour=["red", "blue"])
    monkeypatch.setattr(RendererAgg, "draw_text", write := Mock())
    explorer.controls["colour"].value = "blue"
    assert bytes(explorer.image.value) != explorer.first_picture and not explorer.message.value
    write.assert_not_called()


def test_an_explorer_keeps_no_figure():
    """Figures that outlive their move add up to a full collection, which stalls a later one."""
    figures = weakref.WeakSet()

    def noted(figure, height):
        figures.add(figure)
        draw(figure, height)

    explorer = widgets.Explorer(noted, (2, 2), height=[1, 2])
    gc.collect()
    assert explorer.image.value and not figures


def test_an_explorer_that_cannot_draw_fails_at_once():
    with pytest.raises(ValueError, match="negative"):
        widgets.Explorer(draw, height=[-1])
