"""Figures, their numbers, tables and references for a paper, from a saved result."""

import io
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from analysis import catalogue, checks, files, plotting
from analysis.notebook import claims
from analysis.report import latex
from analysis.report.saved import Saved

_MOST_NUMBERS = 200_000  # Of one variable, in a CSV file.


def export(
    result: Path,
    out: Path,
    width: float,
    notebook: str | None = None,
    *,
    experiments: Sequence[str] = (),
    names: Mapping[str, str] = {},
) -> list[Path]:
    """Write the files into `out`, and return them. `width` is in inches.

    `experiments` are those to export, if not all. `names` gives models the names to show.
    """
    saved, rename = Saved(result, notebook), _renaming(names)
    plotting.note_names(names)
    relabel = _renaming({_label(name): _label(shown) for name, shown in names.items()})
    chosen = {checks.one_of("experiment", name, saved.groups) for name in experiments}
    found = saved.claims
    is_chosen = found.experiment.isin([*chosen]).any([*{*found.experiment.dims} - {"claim"}])
    found = found.isel(claim=is_chosen.values) if chosen else found
    shown = xr.apply_ufunc(
        rename,
        found[["claim", "control"]].reset_index("claim").reset_coords(),
        vectorize=True,
        output_dtypes=[object],
    )
    found = found.assign(control=shown.control.variable).assign_coords(claim=shown.claim.values)
    folder = catalogue.FOLDER / "references"
    own = [*folder.glob(f"{saved.original}.bib")] if saved.original else []
    cited = (file.read_text("utf-8") for file in own or sorted(folder.glob("*.bib")))
    texts = {
        "references.bib": "\n".join(cited),
        "provenance.json": _provenance(saved),
        "captions.txt": "",
    }
    if "claims" in saved.tree.children:
        texts |= {"claims.csv": claims.csv(found), "claims.tex": latex.long_table(found)}
        texts["claims_tabular.tex"] = latex.tabular(found)
    _require_places(out, texts)
    pictures: dict[str, bytes] = {}
    with plotting.for_a_column(width):
        for name, made in saved.drawings():
            if chosen and name not in chosen:
                continue
            stem = re.sub(r"[^\w.-]", "_", name)
            pictures |= dict(_figures(made.figures, stem, width, relabel, pictures))
            if made.figures:
                texts["captions.txt"] += f"{name}: {rename(made.caption)}\n"
            if name in saved.groups:
                texts[f"{stem}.csv"] = claims.as_csv(_numbers(saved.tree[name]))
            tables = [t for t in [*made.opening, *made.findings] if isinstance(t, pd.DataFrame)]
            for i, table in enumerate(tables, 1):
                texts[f"{stem}_table_{i}.csv"] = claims.as_csv(
                    table.rename(index=rename).reset_index(allow_duplicates=True)
                )
    _require_places(out, written := texts | pictures)
    for name, contents in written.items():
        files.write(out / name, contents)
    if undrawn := [name for name in saved.undrawn if name in chosen or not chosen]:
        warnings.warn(
            f"{', '.join(undrawn)}: drawn in a standard layout. For your own figure, name the "
            "notebook that has it, with --notebook.",
            stacklevel=2,
        )
    return [out / name for name in written]


def _require_places(out: Path, names: Iterable[str]) -> None:
    """An earlier export's notes may be gone. In its folder, a file in doubt is only kept."""
    if not all((out / name).exists() for name in ("provenance.json", "captions.txt")):
        for name in names:
            files.require_ours(out / name)


def _label(name: str) -> str:
    """As it stands in a finished figure."""
    return plotting.literal(name).removeprefix(plotting.KEEP)


def _renaming(names: Mapping[str, str]) -> Callable[[str], str]:
    """Figures write a name with spaces for underscores, and a long one by its end."""
    forms = {
        form: shown
        for name, shown in names.items()
        for short in (name, f"…{name[-29:]}")
        for form in (short, _label(plotting.words(short)))
    }
    either = "|".join(map(re.escape, sorted(forms, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(rf"(?<![\w:/])(?:{either})(?!\w|[.:/]\w)")
    return lambda text: pattern.sub(lambda found: forms[found[0]], str(text))


def _figures(
    figures: list[Any], stem: str, width: float, rename: Callable[[str], str], taken: Iterable[str]
) -> Iterator[tuple[str, bytes]]:
    count = sum(bool(re.fullmatch(rf"{re.escape(stem)}(_\d+)?\.pdf", name)) for name in taken)
    for number, figure in enumerate(figures, 1 + count):
        plotting.reword(figure, rename)
        plotting.fit_width(figure, width)
        name = f"{stem}_{number}" if number > 1 else stem
        for kind in ("pdf", "svg"):
            figure.savefig(file := io.BytesIO(), format=kind, dpi=300)
            yield f"{name}.{kind}", file.getvalue()


def _numbers(node: Any) -> pd.DataFrame:
    """A row for each value of each variable, with its labels. Pictures stay in the result file."""
    parts = [pd.DataFrame({"variable": []})]
    for group in (own.to_dataset() for own in node.subtree):
        labels = {name: c.item() for name, c in group.coords.items() if not c.ndim}
        for name, values in group.items():
            if values.size <= _MOST_NUMBERS and name != "picture":
                column = "value" if values.dtype.kind in "biuf" else "text"
                cells = values.astype(int) if values.dtype == bool else values
                rows = (
                    cells.to_series().reset_index(name=column)
                    if values.ndim
                    else pd.DataFrame({column: [cells.item()]})
                )
                parts.append(
                    rows.dropna(subset=column).astype(object).assign(variable=name, **labels)
                )
    whole = pd.concat(parts)
    return whole[sorted(whole, key=lambda name: name in ("value", "text"))]


def _provenance(saved: Saved) -> str:
    as_json = ("parameters", "versions", "sources", "notes", "skipped", "grid", "points", "failed")
    facts = {
        k: json.loads(v) if k in (*as_json, "records") else v for k, v in saved.tree.attrs.items()
    }
    return json.dumps(facts, indent=2, ensure_ascii=False, default=str) + "\n"
