"""Figures, their numbers, tables and references for a paper, from a saved result."""

import io
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from analysis import catalogue, checks, files, plotting
from analysis.notebook import claims
from analysis.report.saved import Saved

Files = dict[str, str | bytes]  # Their contents, by name.

_MOST_NUMBERS = 200_000  # Of one variable, in a CSV file.
_AS_JSON = {"parameters", "versions", "sources", "notes", "skipped", "records"}
_AS_JSON |= {"grid", "points", "failed"}  # Those of a sweep.
_IN_LATEX = {character: f"\\{character}" for character in "&%$#_{}"}
_IN_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_IN_LATEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}"}
_IN_LATEX |= {"−": "$-$", "×": r"$\times$", "±": r"$\pm$", "≤": r"$\leq$"}
_IN_LATEX |= {"ᵗ": "$^t$", "₁": "$_1$", "₀": "$_0$"}


def export(
    result: Path,
    out: Path,
    width: float,
    notebook: str | None,
    experiments: Sequence[str],
    names: Mapping[str, str],
) -> list[Path]:
    """Write the files into `out`, and return them. `width` is in inches.

    `experiments` are those to export, if not all. `names` gives models the names to show.
    """
    saved = Saved(result, notebook)
    chosen = {checks.one_of("experiment", name, saved.groups) for name in experiments}
    with plotting.for_a_column(width):
        written = _exhibits(saved, chosen, width, names)
    if "claims" in saved.tree.children:
        written |= _claims(saved.claims, chosen, names)
    folder = catalogue.FOLDER / "references"
    cited = [*folder.glob(f"{saved.original}.bib")] or sorted(folder.glob("*.bib"))
    written["references.bib"] = "\n".join(file.read_text("utf-8") for file in cited)
    written["provenance.json"] = _provenance(saved)
    # An earlier export's notes may be gone. In its folder, a file in doubt is only kept.
    if not all((out / name).exists() for name in ("provenance.json", "captions.txt")):
        for name in written:
            files.require_ours(out / name)
    for name, contents in written.items():
        files.write(out / name, contents)
    if undrawn := [name for name in saved.undrawn if name in chosen or not chosen]:
        warnings.warn(
            f"{', '.join(undrawn)}: drawn in a standard layout. For your own figure, name the "
            "notebook that has it, with --notebook.",
            stacklevel=2,
        )
    return [out / name for name in written]


def _exhibits(saved: Saved, chosen: set[str], width: float, names: Mapping[str, str]) -> Files:
    """The figures, with their captions, their numbers and the tables that come with them."""
    plotting.note_names(names)
    rename = _renaming(names)
    relabel = _renaming({_label(name): _label(shown) for name, shown in names.items()})
    written: Files = {}
    captions, counts = "", Counter[str]()
    for name, made in saved.drawings(chosen):
        stem = re.sub(r"[^\w.-]", "_", name)
        for figure in made.figures:
            counts[stem] += 1
            numbered = f"{stem}_{counts[stem]}" if counts[stem] > 1 else stem
            plotting.reword(figure, relabel)
            plotting.fit_width(figure, width)
            for kind in ("pdf", "svg"):
                figure.savefig(file := io.BytesIO(), format=kind, dpi=300)
                written[f"{numbered}.{kind}"] = file.getvalue()
        if made.figures:
            captions += f"{name}: {rename(made.caption)}\n"
        if name in saved.groups:
            written[f"{stem}.csv"] = files.as_csv(_numbers(saved.tree[name]))
        tables = [t for t in [*made.opening, *made.findings] if isinstance(t, pd.DataFrame)]
        for i, table in enumerate(tables, 1):
            renamed = table.rename(index=rename).reset_index(allow_duplicates=True)
            written[f"{stem}_table_{i}.csv"] = files.as_csv(renamed)
    return written | {"captions.txt": captions}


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


def _numbers(node: xr.DataTree | xr.DataArray) -> pd.DataFrame:
    """A row for each value of each variable, with its labels. Pictures stay in the result file."""
    parts = [pd.DataFrame({"variable": []})]
    for group in (own.to_dataset() for own in node.subtree):
        labels = {str(name): c.item() for name, c in group.coords.items() if not c.ndim}
        for name, values in group.items():
            if values.size <= _MOST_NUMBERS and name != "picture":
                column = "value" if values.dtype.kind in "biuf" else "text"
                cells = values.astype(int) if values.dtype == bool else values
                if cells.ndim:
                    rows = cells.to_series().reset_index(name=column)
                else:
                    rows = pd.DataFrame({column: [cells.item()]})
                rows = rows.dropna(subset=column).astype(object)
                parts.append(rows.assign(variable=name, **labels))
    whole = pd.concat(parts)
    return whole[sorted(whole, key=lambda name: name in ("value", "text"))]


def _provenance(saved: Saved) -> str:
    facts = {k: json.loads(v) if k in _AS_JSON else v for k, v in saved.tree.attrs.items()}
    return json.dumps(facts, indent=2, ensure_ascii=False, default=str) + "\n"


def _claims(found: xr.Dataset, chosen: set[str], names: Mapping[str, str]) -> Files:
    if chosen:
        is_chosen = found.experiment.isin([*chosen]).any([*{*found.experiment.dims} - {"claim"}])
        found = found.isel(claim=is_chosen.values)
    rename = np.vectorize(_renaming(names), otypes=[object])
    found = found.assign(control=(found.control.dims, rename(found.control.values)))
    found = found.assign_coords(claim=rename(found.claim.values))
    tables = {"claims.tex": _long_table(found), "claims_tabular.tex": _tabular(found)}
    return {"claims.csv": claims.csv(found), **tables}


def _long_table(found: xr.Dataset) -> str:
    """For an appendix: it has the controls and regions too, and may run over several pages."""
    table = claims.table(found)
    widths = {"claim": 0.23, "control": 0.2, "verdict": 0.14}
    usual = 0.32 / (table.shape[1] - len(widths))
    columns = "".join(f"p{{{widths.get(name, usual):.2f}\\linewidth}}" for name in table)
    header, *body = _rows(found, [*table])
    lines = ["% Needs \\usepackage{booktabs,longtable}"]
    lines += ["{\\footnotesize\\setlength{\\tabcolsep}{3pt}"]
    lines += [f"\\begin{{longtable}}{{{columns}}}", f"\\caption{{{_escaped(claims.NOTE)}}}\\\\"]
    lines += ["\\toprule", header, "\\midrule", "\\endhead", *body, "\\bottomrule"]
    return "\n".join([*lines, "\\end{longtable}}", ""])


def _tabular(found: xr.Dataset) -> str:
    """For a `table` in one column of a paper, where a longtable cannot stand."""
    names = [name for name in claims.table(found) if name not in ("control", "region")]
    shares = [{"claim": 3, "95% interval": 1.5, "verdict": 1.7}.get(name, 1.2) for name in names]
    widths = np.divide(shares, sum(shares))
    columns = "".join(f"p{{\\dimexpr{width:.3f}\\linewidth-2\\tabcolsep}}" for width in widths)
    header, *body = _rows(found, names)
    lines = ["% Needs \\usepackage{booktabs}", "{\\scriptsize\\setlength{\\tabcolsep}{2pt}%"]
    lines += [f"\\begin{{tabular}}{{{columns}}}", "\\toprule", header, "\\midrule", *body]
    return "\n".join([*lines, "\\bottomrule", "\\end{tabular}}", ""])


def _rows(found: xr.Dataset, names: list[str]) -> list[str]:
    lines = [_line(name.capitalize() for name in names)]
    for origin, rows in claims.by_origin(claims.table(found, in_full=True)).items():
        title = f"\\emph{{{claims.ORIGINS[origin]}}}"
        lines.append(f"\\multicolumn{{{len(names)}}}{{l}}{{{title}}}\\\\*")
        lines += [_line(row[name] for name in names) for row in rows]
    return lines


def _line(cells: Iterable[object]) -> str:
    return "\\raggedright " + " & \\raggedright ".join(map(_escaped, cells)) + " \\tabularnewline"


def _escaped(value: object) -> str:
    def plain(character: str) -> str:
        *kind, letter = unicodedata.name(character, "?").lower().replace("lamda", "lambda").split()
        if kind == ["greek", "small", "letter"]:
            return f"$\\{letter}$"
        if character in "ΓΔΘΛΞΠΣΦΨΩ":
            return f"$\\{letter.capitalize()}$"
        return _IN_LATEX.get(character, character)

    return "".join(map(plain, " ".join(str(value).split()))).replace("$_1$$_0$", "$_{10}$")
