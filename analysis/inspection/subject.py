"""The model under inspection, its controls, and the examples as the model takes them."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from itertools import count
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from analysis import geometry, models, probing
from analysis.data import Data, Split
from analysis.data.images import ImageStream
from analysis.models.building import n_tokens
from analysis.models.normalisation import RAW, Normalisation
from analysis.results import stack
from analysis.runtime import derive_seed, seeded
from analysis.tracking.readings import frozen_copy

T = TypeVar("T")
Examples = Split | ImageStream
Tokenizer = Callable[[str], Mapping[str, list[int]]]

# Operations in one pass over the examples, which keep a ResNet or a BERT to minutes on a laptop.
FOR_A_READING = 2e11
CONTROLS = 3
BATCH = 32


@dataclass(frozen=True, eq=False)
class Subject:
    """`model` is our own copy, and gives a logit for each of the data's classes, or its targets.

    `feed` turns a part of a split into the model's inputs, and normalises them by `scale`. `notes`
    say how that was settled. A model that `is_masked` does not read padding. `n_unread` test
    examples are not among the data. Unless it `has_train`, the training examples are test ones too.
    """

    model: nn.Module
    data: Data
    feed: Callable[[Examples], Tensor]
    seed: int = 0
    n_points: int | None = None
    n_test: int | None = None
    n_train: int | None = None
    scale: Normalisation = RAW
    has_train: bool = True
    notes: list[str] = field(default_factory=list)
    kept: dict[Any, Any] = field(default_factory=dict, init=False)  # See `once`.
    is_masked: bool = False
    n_unread: int = 0

    @property
    def task(self) -> str:
        return "regression" if self.data.targets else "classes"

    @property
    def score_name(self) -> str:
        return "r2" if self.data.targets else "accuracy"

    @property
    def at(self) -> str | None:
        return probing.first_embedding(self.model) if self.data.vocabulary else None

    @property
    def is_of_images(self) -> bool:
        return len(self.data.shape) == 3

    @property
    def is_table(self) -> bool:
        """Many columns without names are a flat image or an embedding, and share one scale."""
        is_flat = len(self.data.shape) == 1 and not self.data.vocabulary
        return is_flat and bool(self.data.columns or self.data.shape[0] < 144)

    @cached_property
    def columns(self) -> list[str]:
        return self.data.columns or [f"column {i}" for i in range(self.data.shape[0])]

    @cached_property
    def networks(self) -> dict[str, nn.Module]:
        return {"trained": self.model, "control": self._reinitialised("control")}

    def controls(self) -> Iterator[nn.Module]:
        """Several re-initialised copies, since one may be far from usual."""
        yield self.networks["control"]
        yield from (self._reinitialised(f"control {i}") for i in range(1, CONTROLS))

    def _reinitialised(self, purpose: str) -> nn.Module:
        with seeded(derive_seed(self.seed, purpose)):
            fresh = models.reinitialise(frozen_copy(self.model).cpu())
        return fresh.to(probing.placement(self.model)[0])

    @cached_property
    def operations(self) -> float:
        """Of a forward pass of one example."""
        row = 0
        if self.data.vocabulary:
            row = int((self.data.test.x != self.data.padding).sum(1).median(0).indices)
        x = self.fed(self.data.test[[row, row]]).x
        with probing.borrowed(self.model) as model, FlopCounterMode(display=False) as counter:
            probing.run(model, x)
        return max(counter.get_total_flops() / 2, 1)

    @cached_property
    def size(self) -> int:
        """The examples behind a reading."""
        numbers = math.prod(self.fed(self.data.test[[0]]).shape)
        fitting = min(FOR_A_READING / self.operations, 2**24 / numbers)
        return self.n_points or int(np.clip(fitting, 32, 512))

    @cached_property
    def test(self) -> Examples:
        """All test examples, or `n_test` of them, in a random order."""
        return self.data.test.sample(self.n_test or len(self.data.test), self.seed)

    @cached_property
    def test_points(self) -> Split:
        return self.fed(self.test[: self.size])

    @cached_property
    def train_points(self) -> Split:
        return self.fed(self.data.train.sample(self.size, self.seed))

    def predict(self, split: Examples, model: nn.Module | None = None) -> Tensor:
        with probing.borrowed(self.model if model is None else model) as model:
            found = [(rows, probing.run(model, x).cpu()) for rows, x in self.batches(split)]
        rows, outputs = (torch.cat(parts) for parts in zip(*found, strict=True))
        return outputs[rows.argsort()]

    def answers(self, x: Tensor) -> Tensor:
        """The outputs for inputs that are as the model takes them."""
        return replace(self, feed=attrgetter("x")).predict(Split(x, x)).float()

    def score(self, outputs: Tensor, y: Tensor) -> float:
        task = probing.Task(self.task)
        return task.scores(task.tally(outputs, task.targets(outputs, y, None), 1))[self.score_name]

    def fed(self, split: Examples) -> Split:
        x = self.feed(split)
        if self.is_masked and (is_used := (x != self.data.padding).any(0)).any():
            x = x[:, is_used]
        return Split(x, split.y)

    def batches(self, split: Examples) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows and inputs of each. Masked texts go by length, so that none is padded."""
        groups = [torch.arange(len(split), device="cpu")]
        if self.is_masked:
            lengths = (split.x != self.data.padding).sum(1)
            groups = [groups[0][lengths == length] for length in lengths.unique()]
        size = self.batch_size(self.feed(split[:1]))
        for group in groups:
            for rows in group.split(size):
                yield rows, self.fed(split[rows.tolist()]).x

    def batch_size(self, x: Tensor) -> int:
        """A CPU is quickest while a layer's output fits into its cache."""
        if x[0].numel() > 2**16 and probing.placement(self.model)[0].type == "cpu":
            return BATCH // 4
        return 8 * BATCH if x[0].numel() < 1024 and not self.data.vocabulary else BATCH

    def embedded(self, model: nn.Module, x: Tensor) -> Tensor:
        return probing.layer_output(model, x, self.at).cpu() if self.at else x

    def slopes(self, model: nn.Module, x: Tensor) -> Tensor:
        """The rows of G: input gradients of the predicted class's lead, or of the first target."""

        def lead(model: nn.Module, args: object, output: Tensor) -> Tensor:
            return output if self.data.targets else (output.amax(1) - output.mean(1))[:, None]

        # The warning is of a dead network, which `health` names.
        with model.register_forward_hook(lead), warnings.catch_warnings(action="ignore"):
            rows = geometry.input_gradients(model, probes=x, at=self.at, batch_size=BATCH // 4)
        return rows.cpu().view(len(x), *self.embedded(model, x[:1]).shape[1:])

    def pooled(self, x: Tensor, values: Tensor) -> Tensor:
        """For texts `x`, the mean of the values at their real positions."""
        if not self.at or values.ndim != 3:
            return values
        is_real = (x != self.data.padding)[..., None]
        return (values * is_real).sum(1) / is_real.sum(1).clamp_min(1)

    def both(self, measure: Callable[[nn.Module], Mapping]) -> xr.Dataset:
        return stack("network", {name: measure(model) for name, model in self.networks.items()})

    def named(self, values: Tensor) -> list[str]:
        """Classes by their names, or else the first of each example's targets."""
        if self.data.targets:
            return [f"{value:.4g}" for value in values.reshape(len(values), -1)[:, 0].tolist()]
        names = [*self.data.classes, "another label"]
        return [names[value] for value in values.tolist()]

    def among_classes(self, outputs: Tensor) -> Tensor:
        """The predictions, if it could name no label but those of the data."""
        return outputs if self.data.targets else outputs[:, : len(self.data.classes)].argmax(1)

    def spelt(self, tokens: list[int]) -> str:
        vocabulary = self.data.vocabulary or []
        words = [vocabulary[token] for token in tokens if token != self.data.padding]
        words = [word for word in words if word not in ("[CLS]", "[SEP]", "<s>", "</s>")]
        if any(word.startswith(("Ġ", "▁")) for word in words):
            return "".join(words).replace("Ġ", " ").replace("▁", " ").strip()
        return " ".join(words).replace(" ##", "")


def once(work: Callable[[Subject, Any], T]) -> Callable[[Subject, Any], T]:
    """For what several readings need. The subject keeps it."""

    @wraps(work)
    def kept(subject: Subject, argument: Any) -> T:
        if (key := (work.__name__, argument)) not in subject.kept:
            subject.kept[key] = work(subject, argument)
        return subject.kept[key]

    return kept


@dataclass(frozen=True)
class _Masking:
    """A forward pre-hook that gives a model of texts its mask, own padding and token types."""

    padding: int
    filler: int
    types: dict[int, int]  # In a single text, only special tokens can have a type other than 0.

    def __call__(
        self, model: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        is_real = args[0] != self.padding
        tokens = args[0].where(is_real, self.filler)
        added: dict[str, Any] = {"attention_mask": is_real.long()}
        if self.types:
            added["token_type_ids"] = sum(
                torch.where(tokens == token, kind, 0) for token, kind in self.types.items()
            )
        return (tokens, *args[1:]), added | kwargs


def hook_texts(model: nn.Module, data: Data, tokenizer: Tokenizer | None, is_given: bool) -> bool:
    """Returns whether the model takes a mask. Tokens that are not `is_given` must be its own."""
    rows, vocabulary = n_tokens(model), data.vocabulary or []
    are_our_words = vocabulary[:2] == ["<padding>", "<unknown>"]
    if are_our_words and not is_given and rows and rows != len(vocabulary):
        raise ValueError(
            f"The model knows {rows:,} tokens, and the words of {data.name} make "
            f"{len(vocabulary):,}. Give its tokenizer, or the text_length that it was trained with."
        )
    vars(model)["padding_token"] = data.padding
    if "attention_mask" not in probing.arguments(model):
        return False
    config = getattr(model, "config", None)
    if (filler := getattr(config, "pad_token_id", None)) is None:
        filler = _ending_no_text(data) if 0 < rows <= data.padding else data.padding
        if config is not None:
            config.pad_token_id = filler  # A decoder finds the end of a text by it.
    encoded = tokenizer("a") if tokenizer else {}
    pairs = zip(encoded.get("input_ids", []), encoded.get("token_type_ids", []), strict=False)
    takes_types = "token_type_ids" in probing.arguments(model)  # To GPT-2, zeros are not none.
    types = {token: kind for token, kind in pairs if kind or takes_types}
    model.register_forward_pre_hook(_Masking(data.padding, filler, types), with_kwargs=True)
    return True


def _ending_no_text(data: Data) -> int:
    ends = set()
    for x in (data.train.x, data.test.x):
        last = (x != data.padding).cumsum(1).argmax(1, keepdim=True)
        ends |= {*x.gather(1, last).flatten().tolist()}
    return next(token for token in count() if token not in ends)


def small(images: Tensor, side: int) -> Tensor:
    """Grey or RGB, and no larger than this."""
    images = images if images.shape[1] == 3 else images.mean(1, keepdim=True)
    if (scale := side / max(images.shape[2:])) >= 1:
        return images
    rows, columns = (max(1, round(scale * n)) for n in images.shape[2:])
    return nn.functional.adaptive_avg_pool2d(images, (rows, columns))
