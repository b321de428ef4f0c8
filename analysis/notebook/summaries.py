"""What a study says of itself: after its check, of its claims, and after saving."""

from collections.abc import Mapping
from functools import partial

import xarray as xr

from analysis.data.loading import EMBEDDED
from analysis.notebook import claims, tables
from analysis.notebook.basis import Basis
from analysis.notebook.experiments import Outcome
from analysis.notebook.faces import show_words
from analysis.notebook.live import LiveStudy
from analysis.notebook.setting import Setting
from analysis.notebook.sheets import Sheet


def show_check(study: LiveStudy, p: Setting) -> None:
    line = f"The parameters are in order, and {p.model} runs on {p.device}."
    remarks = [*p.record.notes.values(), *study.cells.suspects()]
    # Data of your own may have been read in another way than you meant, so it is open.
    data = tables.folded(
        f"The data: {p.loaded.name}", p.loaded._repr_html_(), is_open=p.dataset != EMBEDDED
    )
    words = tables.paragraphs([line]) + tables.remarks(remarks) + data
    text = "\n".join([p.loaded.summary(), line, *remarks])
    show_words(study, Sheet(Basis(study, p), words, text), None, "Run this cell to check again.")


def show_verdicts(study: LiveStudy) -> None:
    remake = partial(_verdicts, study)
    show_words(study, remake(study.now()), remake, "Run the experiments, or this cell, again.")


def show_saved(
    study: LiveStudy, p: Setting, found: Mapping[str, Outcome], line: str, remarks: list[str]
) -> None:
    p, made = p.anew(), _claims(found)
    p.pick("output_dir", "result_name")
    words = tables.paragraphs([line]) + tables.counts(made) + tables.remarks(remarks)
    totals = tables.totals(made) if made.claim.size else []
    sheet = Sheet(_basis(study, p, found), words, "\n".join([line, *totals, *remarks]))
    show_words(study, sheet, None, "The file is as it was. Run this cell to save again.")


def _verdicts(study: LiveStudy, p: Setting) -> Sheet:
    found = study.outcomes(p)[0]
    made = _claims(found)
    words = tables.paragraphs(tables.totals(made))
    if made.claim.size:
        words += tables.of_claims(made) + tables.paragraphs([claims.NOTE], tables.QUIET)
    text = "\n".join([*tables.totals(made), tables.as_text(made)])
    return Sheet(_basis(study, p.anew(), found), words, text)


def _claims(found: Mapping[str, Outcome]) -> xr.Dataset:
    return claims.to_dataset((name, claim) for name in found for claim in found[name].claims)


def _basis(study: LiveStudy, p: Setting, found: Mapping[str, Outcome]) -> Basis:
    basis = Basis(study, p)
    for name in [*study.experiments, *found]:
        basis.include(name, found.get(name))
    return basis
