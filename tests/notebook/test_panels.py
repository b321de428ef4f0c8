import time

import pytest

from analysis.notebook.panels import Panel


@pytest.fixture
def panels(kernel, monkeypatch):
    shown = []
    monkeypatch.setattr("analysis.notebook.panels.display", shown.append)
    kernel.run()
    assert [type(panel) for panel in shown] == [Panel, Panel]
    return shown


def test_the_controls_are_what_was_read_with_their_help(panels):
    controls = panels[0].controls.each
    read = "seed repeats device dataset model lr steps batch_size pause weights labels tokenizer"
    read += " image_size input_scale text_length task series missing drop"
    assert {*controls} == {*read.split()}
    assert controls["lr"].box.tooltip == "The size of a step."


def test_run_redraws_beside_the_notebooks_own_and_saves_nothing(kernel, panels):
    panel, before = panels[0], panels[0].pictures.value
    panel.controls.each["lr"].children[1].value = "0.05"
    assert "lab-outdated" in panel.pictures._dom_classes and "for lr 0.01" in panel.status.value
    panel.start().join()
    assert panel.pictures.value != before and not panel.pictures._dom_classes
    assert "-p experiments fit -p lr 0.05" in panel.status.value
    assert "falls at 0.05" in panel.words.value and "The &lt;test&gt; loss." in panel.words.value
    panel.which.index = 1
    assert panel.pictures.value == before
    kernel.run("claims")
    assert kernel.saved[0]["lr"] == 0.01
    panel.reset()
    assert panel.pictures.value == before and "falls at 0.01" in panel.words.value


def test_another_experiment_shows_its_cost_and_is_saved_once_run(kernel, panels):
    panel = panels[1]
    assert "likely to take 5 minutes" in panel.words.value and not panel.controls.each
    panel.buttons["Parameters"].click()
    likely = {*panel.controls.each}
    panel.start().join()
    assert {*panel.controls.each} == likely > {"scale", "lr"}
    kernel.run("claims")
    assert kernel.saved[1] == {"fit", "size"}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("lr", "<b>", "not &#x27;&lt;b&gt;&#x27;"), ("dataset", "a/b.csv", "no file or folder")],
)
def test_a_bad_value_is_explained_in_place(panels, name, value, message):
    panels[0].controls.each[name].box.value = value
    panels[0].start().join()
    assert message in panels[0].status.value and not panels[0].buttons["Run"].disabled


def test_stop_ends_a_long_run(kernel, panels):
    panels[0].controls.each["steps"].box.value = "1e7"
    thread = panels[0].start()
    while kernel.steps_taken < 20 and thread.is_alive():
        time.sleep(0.01)
    panels[0].buttons["Stop"].click()
    thread.join(60)
    assert "Stopped" in panels[0].status.value
