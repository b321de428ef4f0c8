import pytest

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


def test_an_explorer_that_cannot_draw_fails_at_once():
    with pytest.raises(ValueError, match="negative"):
        widgets.Explorer(draw, height=[-1])
