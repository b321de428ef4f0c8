"""What `load` was asked for, and what the readers have to say about it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from analysis.runtime import CPU, require_memory

if TYPE_CHECKING:
    from analysis.data.splits import Data

_WORKING_BYTES = 2**23  # Buffers and the allocator's slack, whatever the size of the data.


@dataclass
class Terms:
    """What the readers settled about a source, so that another can be read like it."""

    labels: list[str] = field(default_factory=list)  # A table's columns of labels.
    inputs: dict[str, str] = field(default_factory=dict)  # The kind of each column that is used.
    categories: dict[str, list[str]] = field(default_factory=dict)
    class_names: list[str] | None = None  # What the whole numbers in an array of labels mean.
    white: int | None = 255  # The pixel value that became 1. None if the values are no pixels.
    deep: tuple[float, float] | None = None  # What became 0 and 1 in image files of over 8 bits.
    word: str = ""  # The pattern of a text's tokens, if they are our own words.
    length: int = 0  # The tokens to which a text is cut.


@dataclass(frozen=True)
class Request:
    name: str
    labels: list[str]
    missing: str
    drop: list[str]
    keep: list[str]
    task: str | None
    series: bool | str
    image_size: Any
    text_length: int
    tokens: Any  # None for words, a vocabulary of words to reuse, or a tokenizer.json.
    stream: bool | str
    like: "Data | None" = None
    terms: Terms = field(default_factory=Terms)  # The readers fill them in, or follow `like`'s.
    notes: dict[str, bool] = field(default_factory=dict)  # Each with whether it is a warning too.

    def note(self, sentence: str) -> None:
        self.notes.setdefault(sentence, False)

    def warn(self, sentence: str) -> None:
        """A note that part of the source is left out or filled in."""
        self.notes[sentence] = True


def reserve(n_bytes: float, what: str, fix: str = "Keep fewer examples.") -> None:
    """Refuse a step that will allocate `n_bytes`, unless they and a tenth more are free."""
    require_memory(int(1.1 * n_bytes) + _WORKING_BYTES, CPU, what, fix)


def listed(items: Iterable[Any], most: int = 6, spell: Any = repr) -> str:
    items = list(items)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(spell, items[:most])) + more
