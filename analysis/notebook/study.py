"""One run of a notebook: its checked parameters, its results and its claims."""

import time
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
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
    """

    def __init__(
        self, namespace: MutableMapping[str, Any], /, experiments: Sequence[str], **extra: Rule
    ) -> None:
        self._started = time.monotonic()
        declared = {**parameters.COMMON, "experiments": rules.some_of(experiments), **extra}
        self.parameters = parameters.check(namespace, declared)
        self.device = resolve_device(self.parameters["device"])
        self.data = _load(self.parameters)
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


def _load(given: Mapping[str, Any]) -> data.Data:
    """A notebook that can work on images streamed from disk says so by having `image_size`."""
    if "image_size" in given:
        return data.load(given["dataset"], image_size=given["image_size"])
    loaded = data.load(given["dataset"])
    if not isinstance(loaded.train, data.Split):
        raise ValueError(
            f"{loaded.name} is read from disk as needed, and this notebook holds its data in "
            "memory. Save the images, or some of them, as a .npz file."
        )
    return loaded
