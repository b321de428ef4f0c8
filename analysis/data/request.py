"""What `load` was asked for, and what the readers have to say about it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from analysis.runtime import CPU, require_memory

_WORKING_BYTES = 2**23  # Buffers and the allocator's slack, whatever the size of the data.


@dataclass(frozen=True)
class Request:
    name: str
    labels: list[str]
    missing: str
    drop: list[str]
    task: str | None
    series: bool
    image_size: Any
    text_length: int
    tokens: Any  # None for words, a vocabulary of words to reuse, or a tokenizer.json.
    stream: bool | str
    notes: dict[str, bool] = field(default_factory=dict)  # Each with whether it is a warning too.

    def note(self, sentence: str) -> None:
        self.notes.setdefault(sentence, False)

    def warn(self, sentence: str) -> None:
        """A note that may mean a wrong number if nobody reads it."""
        self.notes[sentence] = True


def reserve(n_bytes: float, what: str, fix: str = "Keep fewer examples.") -> None:
    """Refuse a step that will allocate `n_bytes`, unless they and a tenth more are free."""
    require_memory(int(1.1 * n_bytes) + _WORKING_BYTES, CPU, what, fix)


def listed(items: Iterable[Any], most: int = 6, spell: Any = repr) -> str:
    items = list(items)
    more = f" and {len(items) - most:,} more" * (len(items) > most)
    return ", ".join(map(spell, items[:most])) + more
