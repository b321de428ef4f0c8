"""Claims: an effect against a control, its interval, and a verdict from a region set beforehand."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from analysis import checks, files

FEWEST_REPEATS, MOST_REPEATS = 3, 1000
ORIGINS = {  # Results of earlier versions state none.
    "paper": "The paper's claims",
    "reviewer": "Its reviewers' questions",
    "ours": "Our claims",
    "": "Claims of no stated origin",
    "identity": "Identities, which check the code",
}
NOTE = (
    "Intervals are 95% Student-t intervals on seed-paired differences, not corrected for "
    "multiplicity unless the control says so. A claim holds if its interval lies wholly inside its "
    f"region, and fails if wholly outside. Otherwise, or with fewer than {FEWEST_REPEATS} repeats, "
    "it is inconclusive. It is not tested if its premise was not met, whichever way it goes."
)

_NOT_FINITE = "A value is undefined or infinite, as when a network diverges or dies. Lower lr."
_TEXTS_OF_ORIGIN = ("origin", "source", "published")
_TEXTS = ("verdict", "experiment", "control", "region", "scale", "reason", *_TEXTS_OF_ORIGIN)
_NUMBERS = ("effect", "low", "high", "published_effect", "repeats_needed")


@dataclass(frozen=True)
class Claim:
    """`control` says in words what is subtracted from what. `differences` has one per repeat.

    It is `ours` until `paper`, `reviewer` or `identity` gives it another origin.
    """

    statement: str
    control: str
    region: str
    effect: float
    low: float
    high: float
    verdict: str
    scale: str
    differences: list[float] = field(default_factory=list)
    reason: str = ""
    origin: str = "ours"
    source: str = ""
    published: str = ""
    published_effect: float = field(default=math.nan, compare=False)  # NaN equals nothing.
    repeats_needed: float = field(default=math.nan, compare=False)

    def given(self, premise: Any, reason: str) -> "Claim":
        """Unless the premise holds in every repeat, the claim is `not tested`, for this reason.

        A premise must be blind to the effect: exchanging the values of the arm and its control
        must not change it. So ask it of both arms, or of either, and never of one alone.
        """
        if np.all(premise):
            return self
        return replace(self, verdict="not tested", reason=reason, repeats_needed=math.nan)

    def between(self, least: float, most: float) -> "Claim":
        """The effect can only lie in this range, as a correlation does, so its interval is cut."""
        low, high = np.clip([self.low, self.high], least, most).tolist()
        return replace(self, low=low, high=high)

    def paper(self, source: str, published: str = "", *, effect: float = math.nan) -> "Claim":
        """The paper makes it, in `source`: "Fig. 3", say. `published` gives its numbers in words.

        `effect` is its effect in this claim's own units, for the scorecard. It changes no verdict.
        """
        return replace(
            self, origin="paper", source=source, published=published, published_effect=effect
        )

    def reviewer(self, source: str = "", published: str = "") -> "Claim":
        """It comes from the paper's reviews, or from the authors' replies."""
        return replace(self, origin="reviewer", source=source, published=published)

    def identity(self) -> "Claim":
        """It holds by construction, and only checks the code."""
        return replace(self, origin="identity")


def bounds(region: str) -> tuple[float, float]:
    """The ends of a region such as `> 0`, `≤ 0.01` or `±0.5`."""
    sign, number = region[0], float(region[1:])
    return {">": (number, math.inf), "±": (-number, number)}.get(sign, (-math.inf, number))


def inside(region: str, effect: float) -> float:
    """How far the effect lies inside the region. It is negative outside."""
    low, high = bounds(region)
    return min(effect - low, high - effect)


def pair(values: Any, /, **labels: Any) -> tuple[Any, Any]:
    """An arm and its control, as in pair(accuracy, guide=["trained", "none"])."""
    ((dimension, (arm, control)),) = labels.items()
    return values.sel({dimension: arm}, drop=True), values.sel({dimension: control}, drop=True)


def greater(
    statement: str, measured: Any, baseline: Any, control: str, *, log: bool = False, pairs: int = 1
) -> Claim:
    """Claim that measured exceeds baseline. Each has a value per repeat, or baseline is a number.

    With `log`, for heavy tails, the effect is the mean of log₁₀ of their ratio. Where a choice
    rests on several `pairs`, give their number: the intervals then cover all at once (Bonferroni).
    """
    return _paired(statement, measured, baseline, control, log, "> 0", pairs)


def less(
    statement: str, measured: Any, baseline: Any, control: str, *, log: bool = False, pairs: int = 1
) -> Claim:
    """As `greater`, the other way round."""
    return _paired(statement, measured, baseline, control, log, "< 0", pairs)


def within(
    statement: str, measured: Any, baseline: Any, control: str, *, margin: float, log: bool = False
) -> Claim:
    """Claim that the two differ by less than `margin`."""
    checks.real("margin", margin)
    return _paired(statement, measured, baseline, control, log, f"±{margin:g}", 1)


def exact(statement: str, measured: Any, expected: Any, control: str, *, tolerance: float) -> Claim:
    """An identity: every value equals its expected one. The effect is the largest error."""
    error = float(np.abs(np.asarray(measured - expected, float)).max())
    verdict, region = "holds" if error <= tolerance else "fails", f"≤ {tolerance:g}"
    claim = Claim(statement, control, region, error, error, error, verdict, "largest error")
    return claim.identity().given(not math.isnan(error), _NOT_FINITE)


def computed(statement: str, value: Any, control: str, *, above: float) -> Claim:
    """Claim that a number with no sampling error, such as a closed form's, exceeds `above`."""
    effect = float(value)
    verdict = "holds" if effect > above else "fails"
    claim = Claim(statement, control, f"> {above:g}", effect, effect, effect, verdict, "value")
    return claim.given(not math.isnan(effect), _NOT_FINITE)


def to_dataset(claims: Iterable[tuple[str, Claim]]) -> xr.Dataset:
    """The claims, each given with the name of its experiment, along `claim`."""
    rows = [{"experiment": experiment, **vars(claim)} for experiment, claim in claims]
    differences = np.full((len(rows), max([0, *(len(row["differences"]) for row in rows)])), np.nan)
    for slots, row in zip(differences, rows, strict=True):
        slots[: len(row["differences"])] = row["differences"]
    numbers = {n: ("claim", np.array([row[n] for row in rows], float)) for n in _NUMBERS}
    texts = {n: ("claim", np.array([row[n] for row in rows], str)) for n in _TEXTS}
    found = xr.Dataset({**numbers, **texts, "difference": (("claim", "repeat"), differences)})
    statements = np.array([row["statement"] for row in rows], str)
    return found.assign_coords(claim=statements).assign_attrs(note=NOTE)


def from_dataset(claims: xr.Dataset) -> list[tuple[str, Claim]]:
    found = rows(claims).rename(columns={"claim": "statement"}).to_dict("records")
    return [
        (row.pop("experiment"), Claim(**row, differences=differences.tolist()))
        for row, differences in zip(found, claims.difference.values, strict=True)
    ]


def rows(claims: xr.Dataset) -> pd.DataFrame:
    """A row for each claim, and in a sweep for each point, with the numbers in full."""
    order = [*claims.verdict.dims]
    found = claims.drop_dims("repeat").to_dataframe(order).reset_index()
    for name in _TEXTS_OF_ORIGIN:
        found[name] = found[name].fillna("") if name in found else ""
    return found


def csv(claims: xr.Dataset) -> str:
    return files.as_csv(rows(claims))


def table(claims: xr.Dataset, *, in_full: bool = False) -> pd.DataFrame:
    """The claims as text for a reader; `in_full` with their experiments, reasons and origins."""
    found = rows(claims)
    unit = {"log10 ratio": " (log₁₀)", "largest error": " (at worst)"}
    effects, intervals = [], []
    for row in found.itertuples():
        effects.append(f"{row.effect:.3g}{unit.get(row.scale, '')}" if row.scale else "")
        has_interval = row.scale not in ("largest error", "value") and not math.isnan(row.low)
        intervals.append(f"{row.low:.3g} to {row.high:.3g}" if has_interval else "")
    found["effect"], found["95% interval"] = effects, intervals
    columns = ["control", "effect", "95% interval", "region", "verdict"]
    if in_full:
        columns += ["experiment", "reason", *_TEXTS_OF_ORIGIN]
    return found.reindex(columns=[*claims.verdict.dims, *columns], fill_value="")


def by_origin(table: pd.DataFrame) -> dict[str, list[dict[str, Any]]]:
    """The rows of each origin that occurs, the paper's first."""
    parts = {origin: table[table.origin == origin] for origin in ORIGINS}
    return {origin: part.to_dict("records") for origin, part in parts.items() if len(part)}


def _paired(
    statement: str, measured: Any, baseline: Any, control: str, log: bool, region: str, pairs: int
) -> Claim:
    if checks.whole("pairs", pairs) > 1:
        control += f", corrected for {pairs} pairs"
    with np.errstate(divide="ignore", invalid="ignore"):
        paired = np.log10(measured) - np.log10(baseline) if log else np.subtract(measured, baseline)
        differences = np.atleast_1d(np.asarray(paired, float))
        dimensions = getattr(paired, "dims", ("repeat",))
        if differences.ndim != 1 or not differences.size or dimensions not in [("repeat",), ()]:
            raise ValueError(
                f"The claim {statement!r} needs one value per repeat, not {np.shape(paired)} along "
                f"{dimensions}. Select or average the other dimensions first."
            )
        n, effect = len(differences), float(differences.mean())
        spread = float(differences.std(ddof=1)) if n > 1 else math.nan
    half = spread * _half_width(n, pairs)
    low, high, (least, most) = effect - half, effect + half, bounds(region)
    verdict, reason, needed = "inconclusive", "", math.nan
    if n < FEWEST_REPEATS:
        reason = f"Set repeats to {FEWEST_REPEATS} or more to decide it."
    elif least < low and high < most:
        verdict = "holds"
    elif high <= least or low >= most:
        verdict = "fails"
    else:
        needed = _repeats_to_show(abs(inside(region, effect)), spread, pairs)
        reason = f"At this effect and spread, raising repeats to about {needed:.0f} decides it."
        if needed > MOST_REPEATS:
            reason = f"At this effect and spread, even {MOST_REPEATS:,} repeats do not decide it."
    scale = "log10 ratio" if log else "difference"
    claim = Claim(statement, control, region, effect, low, high, verdict, scale)
    claim = replace(claim, differences=differences.tolist(), reason=reason, repeats_needed=needed)
    # Two arms that both reach a ceiling do lie within any margin of each other.
    is_same = np.ndim(baseline) and not differences.any()
    is_same = is_same and (0 in (least, most) or np.ptp(np.asarray(measured)) > 0)
    claim = claim.given(not is_same, "The arm and its control are the same in every repeat.")
    return claim.given(np.isfinite(differences), _NOT_FINITE)


def _half_width(repeats: int, pairs: int) -> float:
    """Of an interval, at a spread of 1."""
    return float(stdtrit(repeats - 1, 1 - 0.025 / pairs)) / math.sqrt(repeats)


def _repeats_to_show(distance: float, spread: float, pairs: int) -> float:
    """The fewest whose interval, at this spread, is narrower than `distance` on each side."""
    counts = range(FEWEST_REPEATS, MOST_REPEATS + 1)
    first = bisect_left(counts, True, key=lambda n: spread * _half_width(n, pairs) < distance)
    return float(counts[first]) if first < len(counts) else math.inf
