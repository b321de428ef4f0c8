"""What `load` was asked for, and what the readers have to say about it."""

from dataclasses import dataclass, field
from typing import Any

from analysis.data.splits import Data, Terms
from analysis.runtime import CPU, require_memory

_WORKING_BYTES = 2**23  # Buffers and the allocator's slack, whatever the size of the data.


@dataclass(frozen=True)
class Request:
    name: str
    labels: list[str]
    imputes: bool
    drop: list[str]
    keep: list[str]
    task: str | None
    series: bool | str
    image_size: int | str
    text_length: int
    tokens: Any  # None for words, a vocabulary of words to reuse, or a tokenizer or its path.
    stream: bool | str
    like: Data | None
    terms: Terms  # The readers fill them in, or follow `like`'s.
    notes: dict[str, bool] = field(default_factory=dict)  # Each with whether it is a warning too.

    def note(self, sentence: str) -> None:
        self.notes.setdefault(sentence, False)

    def warn(self, sentence: str) -> None:
        """A note that part of the source is left out or filled in."""
        self.notes[sentence] = True


def reserve(n_bytes: float, what: str, fix: str = "Keep fewer examples.") -> None:
    """Refuse a step that will allocate `n_bytes`, unless they and a tenth more are free."""
    require_memory(int(1.1 * n_bytes) + _WORKING_BYTES, CPU, what, fix)
