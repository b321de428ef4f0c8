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
from tests.evidence import SHIPPED, Evidence, on_the_second_seed
from tests.studies import edited_copy, study_of

DOCS = Path(__file__).parent.parent / "docs"
VERDICTS = runpy.run_path(str(DOCS / "make_verdicts.py"))
DECIDED = VERDICTS["DECIDED"]


@pytest.mark.parametrize(("name", "preset"), SHIPPED + [(name, None) for name in catalogue.STUDIES])
def test_a_kept_result_is_of_todays_protocols_values_and_claims(tmp_path, name, preset):
    require_current(Evidence(name, preset, output_dir=tmp_path))


@pytest.mark.parametrize("name", catalogue.NOTEBOOKS)
def test_the_second_seeds_results_are_current_and_share_no_repeat_with_the_first(tmp_path, name):
    first = saving.shipped_outcomes(name)
    for today in on_the_second_seed(name, output_dir=tmp_path):
        require_current(today)
        for experiment, found in saving.outcomes_in(analysis.load(today.path)).items():
            seeds = first[experiment].outcome.result.seed.values
            assert {*seeds}.isdisjoint(found.result.seed.values)


@pytest.mark.parametrize("name", catalogue.NOTEBOOKS)
def test_the_main_claims_keep_their_verdicts_on_the_second_seed(name):
    second = VERDICTS["on_the_second_seed"](name)
    for entry in VERDICTS["entries"](name):
        assert not entry.is_main or second[entry.statement].verdict == entry.verdict


def require_current(today):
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
    changed = Evidence(name, "full", edited_copy(tmp_path, name, right, wrong), tmp_path)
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
    assert sum(saving.shipped_path(*each).stat().st_size for each in SHIPPED) < 15e6


def test_the_docs_tables_are_those_of_the_shipped_results():
    for page, text in VERDICTS["pages"]():
        assert page.read_text("utf-8") == text, page.name


@pytest.mark.parametrize("name", catalogue.NOTEBOOKS)
def test_each_test_of_a_paper_counts_under_one_claim_of_its_outline(name):
    outline = catalogue.read_yaml(catalogue.FOLDER / "outlines" / f"{name}.yaml")
    entries = VERDICTS["entries"](name)
    assert [entry.statement for entry in entries] == [*outline["main"], *outline["others"]]
    assert 3 <= len(outline["main"]) <= 5
    of_the_paper = VERDICTS["claims_of"](name).origin == "paper"
    assert sum(len(entry.tests) for entry in entries) == of_the_paper.sum()
    assert all(entry.deciding["reason"] for entry in entries if entry.verdict not in DECIDED)


@pytest.mark.parametrize("name", catalogue.NOTEBOOKS)
def test_the_docs_discuss_each_main_claim_that_fails(name):
    discussion = VERDICTS["PAGES"][name].read_text("utf-8").partition("<!-- /verdicts -->")[2]
    for entry in VERDICTS["entries"](name):
        if entry.is_main and entry.verdict == "fails":
            assert f"`{entry.deciding['experiment']}`" in discussion, entry.statement


def test_a_result_on_downloaded_data_takes_the_place_of_fulls_and_draws_without_it(tmp_path):
    study = study_of("geometry_bias", output_dir=tmp_path)
    sheet = Sheet.of(study, study.experiments["pruning"], study.now(), None)
    assert sheet.pictures and "full_cifar10: cnn on cifar10-16" in sheet.html()
