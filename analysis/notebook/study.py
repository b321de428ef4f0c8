"""One run of a notebook: its checked parameters, its results and its claims."""

import time
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import xarray as xr

from analysis import data, models, results
from analysis.notebook import claims, parameters, rules
from analysis.notebook.claims import Claim
from analysis.notebook.rules import Rule
from analysis.notebook.sweeps import Protocol, sweep
from analysis.runtime import derive_seed, resolve_device, seeded


class Study:
    """Made from `globals()` in the cell after the parameters, with a rule for each extra one.

    It checks and converts the parameters in place, then finds the `device` and loads the `data`.
    `takes` lists which of "streamed images", "texts" and "several labels" the notebook can use.
    """

    def __init__(
        self,
        namespace: MutableMapping[str, Any],
        /,
        experiments: Sequence[str],
        takes: Collection[str] = (),
        **extra: Rule,
    ) -> None:
        self._started = time.monotonic()
        declared = {**parameters.COMMON, "experiments": rules.some_of(experiments), **extra}
        self.parameters = parameters.check(namespace, declared)
        self.device = resolve_device(self.parameters["device"])
        self.data = _load(self.parameters, takes)
        for name, rule in declared.items():
            if rule is rules.model:
                models.check(self.parameters[name], self.data.shape)
        repeats = range(self.parameters["repeats"])
        self.seeds = [derive_seed(self.parameters["seed"], "repeat", i) for i in repeats]
        self.path = Path(self.parameters["output_dir"], f"{self.parameters['result_name']}.nc")
        self._experiments = list(experiments)
        self._groups: dict[str, xr.Dataset] = {}
        self._claims: dict[str, tuple[Claim, ...]] = {}

    def sweep(self, protocol: Protocol, /, **dimensions: Iterable[Any]) -> xr.Dataset:
        """Sweep protocol(seed=..., **point) over the dimensions and over `repeat`.

        Within a repeat every point gets the same seed, also in the global generators, so that an
        arm and its control are paired.
        """

        def repeated(repeat: int, **point: Any) -> Any:
            with seeded(self.seeds[repeat], self.device):
                return protocol(seed=self.seeds[repeat], **point)

        repeated.__name__ = getattr(protocol, "__name__", "sweep")
        result = sweep(repeated, repeat=range(len(self.seeds)), **dimensions)
        return result.assign_coords(seed=("repeat", self.seeds))

    def record(self, experiment: str, result: xr.Dataset, *claims: Claim) -> None:
        """Keep an experiment's result and claims, in place of those from an earlier run."""
        self._groups[experiment], self._claims[experiment] = result, claims

    def result(self) -> xr.DataTree:
        pairs = ((name, claim) for name, group in self._claims.items() for claim in group)
        tree = xr.DataTree.from_dict({**self._groups, "claims": claims.to_dataset(pairs)})
        run_time = round(time.monotonic() - self._started, 1)
        tree.attrs = results.provenance(self.parameters, str(self.device), run_time)
        return tree

    def save(self) -> None:
        results.save(self.result(), self.path)

    def _repr_html_(self) -> str:
        """The claims table, which is what a notebook shows for `study`."""
        table = claims.table(self.result()["claims"].to_dataset())
        html = f"{table.to_html(index=False, border=0)}<p>{claims.NOTE}</p>"
        if skipped := [name for name in self._experiments if name not in self._groups]:
            html += f"<p>Experiments not run: {escape(', '.join(skipped))}.</p>"
        return html

    def __repr__(self) -> str:
        lines = (
            f"{c.verdict:>12}  {c.statement}" for group in self._claims.values() for c in group
        )
        return "\n".join(lines) or "No claims yet."


def _load(given: Mapping[str, Any], takes: Collection[str]) -> data.Data:
    sizes = {name: given[name] for name in ("image_size", "text_length") if name in given}
    loaded = data.load(given["dataset"], label=given.get("labels"), **sizes)
    traits = {
        "streamed images": not isinstance(loaded.train, data.Split),
        "texts": loaded.vocabulary is not None,
        "several labels": loaded.train.y.ndim > 1,
    }
    if refused := [trait for trait, present in traits.items() if present and trait not in takes]:
        raise ValueError(
            f"{loaded.name} has {' with '.join(refused)}, which this notebook cannot use. Give it "
            "images or a table with one label, in a .npz file."
        )
    return loaded
