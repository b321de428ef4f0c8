"""Figures, tables and references for a paper, from a saved result."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import xarray as xr

from analysis import catalogue, plotting
from analysis.files import replacing
from analysis.notebook import claims
from analysis.report.saved import Saved

_IN_LATEX = {character: f"\\{character}" for character in "&%$#_{}"}
_IN_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_IN_LATEX |= {
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "[": "{[}",
    "]": "{]}",
    "−": "$-$",
    "×": r"$\times$",
}
_IN_LATEX |= {"±": r"$\pm$", "≤": r"$\leq$", "ᵗ": "$^t$", "₁": "$_1$", "₀": "$_0$"}


def export(result: Path, out: Path, width: float, notebook: str | None = None) -> list[Path]:
    """Write the files into `out`, and return them. `width` is in inches."""
    saved = Saved(result, notebook)
    found = saved.tree["claims"].to_dataset()
    folder = catalogue.FOLDER / "references"
    cited = [*folder.glob(f"{saved.original}.bib")] or sorted(folder.glob("*.bib"))
    texts = {
        "claims.csv": claims.csv(found),
        "claims.tex": _latex(found),
        "references.bib": "\n".join(file.read_text("utf-8") for file in cited),
        "provenance.json": _provenance(saved),
    }
    for name, text in texts.items():
        with replacing(out / name) as temporary:
            temporary.write_text(text, encoding="utf-8")
    figures = [] if saved.is_sweep else [*_figures(saved, out, width)]
    return [*(out / name for name in texts), *figures]


def _figures(saved: Saved, out: Path, width: float) -> Iterator[Path]:
    counts: Counter[str] = Counter()
    captions = {}
    with plotting.for_a_column(width):
        for name, made in saved.drawings():
            for figure in made.figures:
                plotting.fit_to_column(figure, width)
                counts[name] += 1
                captions[name] = f"{name}: {made.caption}\n"
                stem = name if counts[name] == 1 else f"{name}_{counts[name]}"
                for kind in ("pdf", "svg"):
                    with replacing(out / f"{stem}.{kind}") as temporary:
                        figure.savefig(temporary, format=kind, dpi=300)
                    yield out / f"{stem}.{kind}"
    with replacing(out / "captions.txt") as temporary:
        temporary.write_text("".join(captions.values()), encoding="utf-8")
    yield out / "captions.txt"


def _provenance(saved: Saved) -> str:
    as_json = ("parameters", "versions", "sources", "notes", "skipped", "grid", "points", "failed")
    facts = {
        k: json.loads(v) if k in (*as_json, "records") else v for k, v in saved.tree.attrs.items()
    }
    return json.dumps(facts, indent=2, ensure_ascii=False, default=str) + "\n"


def _latex(found: xr.Dataset) -> str:
    table = claims.table(found)
    widths = {"claim": 0.23, "control": 0.2, "verdict": 0.14}
    columns = "".join(
        f"p{{{widths.get(name, 0.32 / (table.shape[1] - 3)):.2f}\\linewidth}}" for name in table
    )
    header, body = _line(name.capitalize() for name in table), []
    for origin, rows in claims.by_origin(claims.table(found, in_full=True)).items():
        title = f"\\emph{{{claims.ORIGINS[origin]}}}"
        body.append(f"\\multicolumn{{{table.shape[1]}}}{{l}}{{{title}}}\\\\*")
        body += [_line(row[name] for name in table) for row in rows]
    lines = [
        "% Needs \\usepackage{booktabs,longtable}",
        "{\\footnotesize\\setlength{\\tabcolsep}{3pt}",
    ]
    lines += [f"\\begin{{longtable}}{{{columns}}}", f"\\caption{{{_escaped(claims.NOTE)}}}\\\\"]
    lines += ["\\toprule", header, "\\midrule", "\\endhead", *body, "\\bottomrule"]
    return "\n".join([*lines, "\\end{longtable}}", ""])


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
