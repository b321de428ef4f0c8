"""What every article has in common. The counts are a floor, and do not show that one reads well."""

import nbformat
import papermill
import pytest

from analysis import catalogue
from analysis.notebook import definitions
from analysis.notebook.study import Cells

pytestmark = pytest.mark.parametrize("name", catalogue.EVERY_NOTEBOOK)

EVERY_STUDY_HAS = {"seed", "repeats", "device", "dataset", "model", "experiments", "optimizer"}
EVERY_STUDY_HAS |= {"lr", "steps", "batch_size", "output_dir"}


def cells_of(name, kind):
    return [cell for cell in catalogue.cells(catalogue.find(name)) if cell["cell_type"] == kind]


def study_of(name):
    return definitions.load(path := catalogue.find(name), catalogue.cells(path), {})


def test_it_is_short_and_mostly_prose(name):
    lines = [len(cell["source"].splitlines()) for cell in cells_of(name, "code")]
    words = sum(len(cell["source"].split()) for cell in cells_of(name, "markdown"))
    assert sum(lines) <= 300 and max(lines) <= 30 and words >= 5 * sum(lines)
    assert len(Cells(catalogue.cells(catalogue.find(name))).listed) <= 15


def test_its_cell_and_the_listing_agree_with_the_replication(name):
    study, path = study_of(name), catalogue.find(name)
    cells = catalogue.cells(path)
    assert definitions.defaults(path, cells) == study.defaults
    listed = catalogue.parameters(path, cells)
    assert {key: eval(value) for key, (value, _) in listed.items()} == study.defaults
    assert all(meaning for _, meaning in listed.values())
    assert study.defaults.keys() >= EVERY_STUDY_HAS or name not in catalogue.STUDIES
    with_help = [key for key, found in papermill.inspect_notebook(path).items() if found["help"]]
    assert with_help == Cells(catalogue.cells(catalogue.find(name))).listed


def test_every_experiment_has_its_tag_its_question_and_its_figure(name):
    study, cells = study_of(name), catalogue.cells(catalogue.find(name))
    assert sorted(study.experiments) == sorted(catalogue.experiments(cells))
    for experiment in study.experiments.values():
        assert experiment.question.endswith("?") and experiment.explanation and experiment.draw
    assert study.key in study.experiments and study.summarise
    assert len(catalogue.tagged(cells, "claims")) == 1


def test_only_the_parameters_cell_sets_a_parameter(name):
    declared = study_of(name).defaults.keys()
    for cell in cells_of(name, "code"):
        if "parameters" not in cell["metadata"]["tags"]:
            assert not declared & catalogue.bound(cell["source"])


def test_it_is_committed_with_the_outputs_of_one_clean_run(name):
    path = catalogue.find(name)
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for output in cells[1].outputs)
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert path.stat().st_size < 3_000_000
