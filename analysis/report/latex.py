"""A result's claims as LaTeX tables."""

import unicodedata
from collections.abc import Iterable

import xarray as xr

from analysis.notebook import claims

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


def long_table(found: xr.Dataset) -> str:
    """For an appendix: it has the controls and regions too, and may run over several pages."""
    table = claims.table(found)
    widths = {"claim": 0.23, "control": 0.2, "verdict": 0.14}
    columns = "".join(
        f"p{{{widths.get(name, 0.32 / (table.shape[1] - 3)):.2f}\\linewidth}}" for name in table
    )
    header, *body = _rows(found, [*table])
    lines = [
        "% Needs \\usepackage{booktabs,longtable}",
        "{\\footnotesize\\setlength{\\tabcolsep}{3pt}",
    ]
    lines += [f"\\begin{{longtable}}{{{columns}}}", f"\\caption{{{_escaped(claims.NOTE)}}}\\\\"]
    lines += ["\\toprule", header, "\\midrule", "\\endhead", *body, "\\bottomrule"]
    return "\n".join([*lines, "\\end{longtable}}", ""])


def tabular(found: xr.Dataset) -> str:
    """For a `table` in one column of a paper, where a longtable cannot stand."""
    names = [name for name in claims.table(found) if name not in ("control", "region")]
    shares = [{"claim": 3, "95% interval": 1.5, "verdict": 1.7}.get(name, 1.2) for name in names]
    columns = "".join(
        f"p{{\\dimexpr{share / sum(shares):.3f}\\linewidth-2\\tabcolsep}}" for share in shares
    )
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
