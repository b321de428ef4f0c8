"""What an output was made from, so that it can tell when it is out of date."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from analysis.cache.steps import FILE
from analysis.cache.store import Entry
from analysis.models.factories import IN_NOTEBOOK
from analysis.notebook.experiments import Experiment, Outcome, View
from analysis.notebook.parameters import spelt
from analysis.notebook.setting import Setting

if TYPE_CHECKING:
    from analysis.notebook.live import LiveStudy


class Basis:
    """All that is read through `p`, and the experiments that are included."""

    def __init__(self, study: "LiveStudy", p: Setting) -> None:
        self._study, self._p = study, p
        self.reads = p.record.reads
        self.code: dict[Experiment | View, str] = {}
        self.shown: set[str] = set()
        self.awaited: set[str] = set()  # Those that it would show, if they were finished.

    def include(self, name: str, outcome: Outcome | None) -> None:
        if outcome is None:
            self.awaited.add(name)
            return
        self.shown.add(name)
        self._p.absorb(outcome.record)
        if (experiment := self._study.experiments.get(name)) and not experiment.undefined:
            self.code.setdefault(experiment, experiment.reach.hash)

    def changes(self, p: Setting) -> list[str]:
        """Each in a few words. Folders are passed over: a large one takes too long to list."""
        reads = {name: value for name, value in self.reads.items() if not _is_folder(name)}
        found = []
        for name in p.differences(reads):
            if name.startswith(FILE):
                found.append(f"{name.removeprefix(FILE)} has changed")
            elif name.startswith(IN_NOTEBOOK):
                found.append(f"{name.partition(':')[2]} was edited")
            else:
                was, now = spelt(reads[name]), spelt(p.peek(name))
                found.append(f"{name} has changed from {was} to {now}")
        if edited := [thing.name for thing, code in self.code.items() if thing.reach.hash != code]:
            found.append(f"the code of {', '.join(edited)} was edited")
        return found

    def arrivals(self, p: Setting) -> list[str]:
        """The awaited experiments that have a result by now."""
        entries = {name: self._entry(name, p) for name in sorted(self.awaited)}
        return [name for name, entry in entries.items() if entry and not isinstance(entry[1], str)]

    def is_finished(self, p: Setting) -> bool:
        """Whether all that it shows has been computed for these values too."""
        return all(self._entry(name, p) for name in self.shown)

    def _entry(self, name: str, p: Setting) -> Entry | None:
        with suppress(ValueError):  # Its own cell says what is wrong with its code.
            if name in self._study.experiments and self._study.is_wanted(name, p):
                return self._study.experiments[name].find(p)
        return None


def _is_folder(read: str) -> bool:
    return read.startswith(FILE) and Path(read.removeprefix(FILE)).expanduser().is_dir()
