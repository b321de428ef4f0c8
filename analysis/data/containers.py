"""What `load` returns, with its summary, and the request that its readers work from."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from analysis import checks
from analysis.models.normalisation import standardising
from analysis.probing import UNSCORED
from analysis.probing.batches import sampled_rows
from analysis.runtime import CPU, require_memory

_STREAM_SAMPLE = 1024  # Images from which a stream's mean and deviation are estimated.
_THUMBNAIL = 64  # Pixels.
_WORKING_BYTES = 2**23  # Buffers and the allocator's slack, whatever the size of the data.


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Examples and their labels."""

    x: Tensor
    y: Tensor

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> "Split":
        return Split(self.x[rows], self.y[rows])

    def __repr__(self) -> str:
        return f"Split({len(self):,} examples of shape {self.shape})"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return tuple(self.x.shape[1:])

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """(x, y) batches in order; the last may be short."""
        checks.whole("size", size)
        return zip(self.x.split(size), self.y.split(size), strict=True)

    def sample(self, n: int, seed: int) -> "Split":
        """`n` examples drawn without replacement, or all of them, shuffled, if there are fewer."""
        return self[sampled_rows(len(self), n, seed)]

    def to(self, device: torch.device | str) -> "Split":
        return Split(self.x.to(device), self.y.to(device))

    def transformed(self, function: Callable[[Tensor], Tensor]) -> "Split":
        return Split(function(self.x), self.y)

    def in_memory(self) -> "Split":
        return self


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
    words: list[str] = field(default_factory=list)  # The vocabulary of those.
    length: int = 0  # The tokens to which a text is cut.


@dataclass(frozen=True, eq=False)
class Data:
    """Label i means `classes[i]`. Several labels get a column of `y` and a class list each.

    A regression has no classes: `y` is float32, (N,) or (N, K), and `targets` names its columns.
    The splits are each a Split, or for a folder of images an ImageStream.
    """

    name: str
    classes: list[Any]
    train: Any
    test: Any
    vocabulary: list[str] | None = None  # Of texts, whose `x` numbers their tokens.
    padding: int = 0  # The token that fills short texts up.
    columns: list[str] | None = None  # Of a table.
    also_read: tuple[str, ...] = ()  # Files and folders beside the one that was named.
    targets: list[str] | None = None
    notes: tuple[str, ...] = ()  # Whatever was merged, guessed, filled or dropped.
    has_test_split: bool = True  # False if `load` held examples out.
    terms: Terms | None = field(default_factory=Terms, repr=False)  # None once it is transformed.
    # For "train" and "test", each example's file or line, under its row in the source's split.
    origins: Mapping[str, pd.Series] = field(default_factory=dict, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return self.train.shape

    @property
    def outputs(self) -> int:
        """How many a model needs: one for each class, or for each target."""
        return len(self.targets or self.classes)

    def summary(self) -> str:
        """The task, the splits, the classes, the columns, the `notes` and a few examples."""
        return "\n".join([self.name, *(f"  {topic:<9}{fact}" for topic, fact in _facts(self))])

    def _repr_html_(self) -> str:
        rows = [(topic, escape(fact)) for topic, fact in _facts(self)]
        if len(self.shape) > 1:
            rows.append(("Examples", "".join(_figure(x, y) for x, y in _examples(self, 8))))
        left = 'style="text-align:left;vertical-align:top"'
        lines = [f"<tr><th {left}>{topic}</th><td {left}>{fact}</td></tr>" for topic, fact in rows]
        return f"<b>{escape(self.name)}</b><table>{''.join(lines)}</table>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.summary())

    def transformed(self, function: Callable[[Tensor], Tensor]) -> "Data":
        """The same examples with a function applied to the inputs of both splits."""
        return self._with_each_split(lambda split: split.transformed(function))

    def standardised(self) -> "Data":
        """Mean 0 and deviation 1 on the training split, for each channel, column and target."""
        found = self.with_standard_targets()
        if self.vocabulary:
            return found
        held = isinstance(self.train, Split)
        x = (self.train if held else self.train.sample(_STREAM_SAMPLE, 0).in_memory()).x
        return found.transformed(standardising(x).apply)

    def with_standard_targets(self) -> "Data":
        if not self.targets:
            return self
        scale = standardising(self.train.y).apply
        return self._with_each_split(lambda split: replace(split, y=scale(split.y)))

    def _with_each_split(self, change: Callable[[Any], Any]) -> "Data":
        test = change(self.test)
        train = test if self.train is self.test else change(self.train)
        return replace(self, train=train, test=test, terms=None)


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
    tokens: Any  # None for words, or else a tokenizer or its path.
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


def listed(items: Iterable[Any], most: int = 6, spell: Callable[[Any], str] = repr) -> str:
    items = list(items)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(spell, items[:most])) + more


def class_lists(data: Data) -> list[list[Any]]:
    """The classes of each label. A regression has none."""
    if data.targets:
        return []
    return data.classes if data.test.y.ndim > 1 else [data.classes]


def _facts(data: Data) -> list[tuple[str, str]]:
    kind = "texts" if data.vocabulary else {1: "rows", 2: "series"}.get(len(data.shape), "images")
    task = "Regression" if data.targets else "Classification"
    n_train = 0 if data.train is data.test else len(data.train)
    facts = [
        ("Task", f"{task} from {kind} of shape {data.shape}"),
        ("Splits", f"{n_train:,} for training, {len(data.test):,} for testing"),
    ]
    labels = data.train.y.reshape(len(data.train), -1).T
    for name, y in zip(data.targets or [], labels[:10], strict=False):
        spread = f"mean {y.mean():.4g}, from {y.min():.4g} to {y.max():.4g}"
        facts.append(("Target", f"{name}: {spread} in training"))
    for names, y in zip(class_lists(data), labels, strict=False):
        counts = y[y != UNSCORED].bincount(minlength=len(names)).tolist()
        each = listed((f"{name} ({n:,})" for name, n in zip(names, counts, strict=False)), 12, str)
        facts.append(("Classes", f"{len(names):,}, with their training examples: {each}"))
    if data.columns:
        widths = Counter(name.partition(" = ")[0] for name in data.columns)
        used = (f"{name} ({n} categories)" if n > 1 else name for name, n in widths.items())
        facts.append(("Columns", listed(used, 30, str)))
    if data.vocabulary:
        facts.append(("Tokens", f"{len(data.vocabulary):,} different ones"))
    facts += [("Note", note) for note in data.notes]
    if len(data.shape) == 1:
        facts += [("Example", f"{_spelt(data, x)} → {label}") for x, label in _examples(data, 3)]
    return facts


def _examples(data: Data, count: int) -> Iterator[tuple[Tensor, str]]:
    some = data.train.sample(count, seed=0)
    for x, y in zip(some.x.cpu(), some.y.reshape(len(some), -1).tolist(), strict=True):
        pairs = zip(class_lists(data), y, strict=False)
        names = ["?" if i == UNSCORED else classes[i] for classes, i in pairs]
        yield x, listed(names or [f"{value:.4g}" for value in y], 4, str)


def _spelt(data: Data, x: Tensor) -> str:
    if data.vocabulary:
        tokens = [data.vocabulary[i] for i in x.tolist() if i != data.padding]
        start = " ".join(" ".join(tokens[:20]).split())
        return f"{start} …" if len(tokens) > 20 else start
    return spelt_row(data.columns or [""] * len(x), x)


def spelt_row(columns: list[str], x: Tensor) -> str:
    shown = []
    for name, value in zip(columns, x.tolist(), strict=False):
        if " = " not in name:
            shown.append(f"{name} {value:.5g}".strip())
        elif value > 1e-4:  # The one category that applies.
            shown.append(name)
    return listed(shown, 6, str)


def _figure(x: Tensor, label: str) -> str:
    """An image at full contrast, or the first channels of a series as lines."""
    values = x.float().numpy(force=True)
    values = (values - values.min()) / (np.ptp(values) or 1)
    if x.ndim == 2:
        image = Image.new("RGB", (2 * _THUMBNAIL, _THUMBNAIL), "white")
        for channel, colour in zip(values, ["steelblue", "darkorange", "green"], strict=False):
            points = np.column_stack([np.linspace(0, 2, len(channel)), 1 - channel])
            ImageDraw.Draw(image).line((points.ravel() * (_THUMBNAIL - 1)).tolist(), colour)
    else:
        pixels = values.transpose(1, 2, 0) if len(values) == 3 else values[0]
        image = Image.fromarray((255 * pixels).round().astype(np.uint8))
        size = [max(1, side * _THUMBNAIL // max(image.size)) for side in image.size]
        image = image.resize((size[0], size[1]), Image.Resampling.BOX)
    file = io.BytesIO()
    image.save(file, "png")
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return (
        '<span style="display:inline-block;margin:0 8px 4px 0;text-align:center">'
        f'<img src="{source}" alt="{escape(label)}"><br>{escape(label)}</span>'
    )
