"""The kept results of the `full` presets and the default runs. `make evidence` mends them."""

import runpy
from pathlib import Path
from types import CodeType

import pytest
from torch import Tensor

import analysis
from analysis import catalogue
from analysis.cache.code import Reach
from analysis.notebook import claims, saving
from analysis.notebook.sheets import Sheet
from tests.evidence import Evidence
from tests.studies import edited_copy, study_of

DOCS = Path(__file__).parent.parent / "docs"
VERDICTS = runpy.run_path(str(DOCS / "make_verdicts.py"))


@pytest.mark.parametrize("is_default", [False, True], ids=["full", "default"])
@pytest.mark.parametrize("name", catalogue.STUDIES)
def test_a_kept_result_is_of_todays_protocols_values_and_claims(tmp_path, name, is_default):
    today = Evidence(name, output_dir=tmp_path, is_default=is_default)
    current = today.current()
    assert [*current] == today.asked
    judged = claims.to_dataset((n, claim) for n, found in current.items() for claim in found.claims)
    shipped = analysis.load(today.path)["claims"].to_dataset()
    assert claims.table(judged, in_full=True).equals(claims.table(shipped, in_full=True))
    assert {*shipped.origin.values} <= {"paper", "reviewer", "ours", "identity"}
    assert all(shipped.source.values[shipped.origin == "paper"])
    assert "fails" not in shipped.verdict[shipped.origin == "identity"]


@pytest.mark.parametrize(
    ("right", "wrong", "outdated"),
    [
        ("radius=radius, seed=seed", "radius=2 * radius, seed=seed", {"partition", "transfer"}),
        ("score(n, train[: p.n_test])", "score(n, train[:9])", {"fit"}),
        ('"k", 20,', '"k", 21,', {"geometry"}),
        ("The validation score at each rate.", "Another docstring.", set()),
        ("the best on validation", "another figure", set()),
    ],
)
def test_an_edit_outdates_exactly_the_experiments_that_it_reaches(tmp_path, right, wrong, outdated):
    name = "compare_architectures"
    changed = Evidence(name, edited_copy(tmp_path, name, right, wrong), tmp_path)
    assert changed.study.experiments.keys() - changed.current().keys() == outdated


@pytest.mark.parametrize("name", catalogue.STUDIES)
def test_a_shipped_protocols_hash_rests_on_nothing_that_differs_between_machines(monkeypatch, name):
    met, describe = [], Reach._described
    monkeypatch.setattr(Reach, "_described", lambda own, x: met.append(x) or describe(own, x))
    Reach([*study_of(name).experiments.values()])
    assert not [x for x in met if isinstance(x, CodeType | Path | Tensor)]


@pytest.mark.parametrize("is_edited", [False, True])
def test_what_has_not_run_shows_the_shipped_result_unless_its_protocol_is_another(
    tmp_path, is_edited
):
    name, line = "compare_architectures", '"feature_overlap": likeness'
    notebook = edited_copy(tmp_path, name, line, '"other": likeness' if is_edited else line)
    study = study_of(notebook, output_dir=tmp_path, rivals="vit")
    sheet = Sheet.of(study, study.experiments["transfer"], study.now(), None)
    for shown in ("shipped result", "Guided by cnn, mlp is closer"):
        assert (shown in sheet.html()) == bool(sheet.pictures) == (not is_edited)
    assert not study.result()["claims"].claim.size


def test_the_shipped_results_are_small():
    assert sum(saving.shipped_path(name).stat().st_size for name in catalogue.STUDIES) < 15e6


def test_the_docs_tables_are_those_of_the_shipped_results():
    for page, text in VERDICTS["pages"]():
        assert page.read_text("utf-8") == text, page.name


@pytest.mark.parametrize("name", catalogue.NOTEBOOKS)
def test_the_docs_discuss_each_experiment_in_which_a_claim_of_the_paper_fails(name):
    discussion = VERDICTS["PAGES"][name].read_text("utf-8").partition("<!-- /verdicts -->")[2]
    for row in VERDICTS["failures"](name):
        assert f"`{row['experiment']}`" in discussion, row["claim"]
