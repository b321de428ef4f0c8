"""The model under inspection, its control, and the examples as the model takes them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from analysis import models, probing, training
from analysis.data import Data, Split
from analysis.progress import progress
from analysis.results import stack
from analysis.runtime import derive_seed, seeded
from analysis.tracking.copying import frozen_copy

# Operations in one pass over the examples, which keep a ResNet or a BERT to minutes on a laptop.
_FOR_A_SCORE, _FOR_A_READING = 1.5e13, 2e11
_THUMBNAIL = 64  # Pixels.
BATCH = 32


@dataclass(frozen=True, eq=False)
class Subject:
    """`model` is our own copy, and gives a logit for each of the data's classes, or its targets.

    `feed` turns a part of a split into the model's inputs. `notes` say how that was settled.
    """

    model: nn.Module
    data: Data
    feed: Callable[[Any], Tensor]
    seed: int = 0
    n_points: int | None = None
    n_test: int | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def score_name(self) -> str:
        return "r2" if self.data.targets else "accuracy"

    @property
    def at(self) -> str | None:
        return probing.first_embedding(self.model) if self.data.vocabulary else None

    @property
    def is_of_images(self) -> bool:
        return len(self.data.shape) == 3

    @cached_property
    def networks(self) -> dict[str, nn.Module]:
        with seeded(derive_seed(self.seed, "control")):
            fresh = models.reinitialise(frozen_copy(self.model).cpu())
        return {"trained": self.model, "control": fresh.to(probing.placement(self.model)[0])}

    @cached_property
    def operations(self) -> float:
        """Of a forward pass of one example."""
        x = torch.cat([self.fed(self.data.test[[0]]).x] * 2)
        if self.data.vocabulary:
            length = (self.data.test.x != self.data.padding).sum(1).float().mean().ceil()
            x = x[:, :1].expand(2, int(length))
        with probing.borrowed(self.model) as model, FlopCounterMode(display=False) as counter:
            probing.run(model, x)
        return max(counter.get_total_flops() / 2, 1)

    @cached_property
    def size(self) -> int:
        """The examples behind a reading."""
        fitting = min(
            _FOR_A_READING / self.operations, 2**24 / math.prod(self.fed(self.data.test[[0]]).shape)
        )
        return self.n_points or int(np.clip(fitting, 32, 512))

    @cached_property
    def test(self) -> Any:
        """All test examples, or as many as can be afforded, in a random order."""
        n = self.n_test or max(500, min(10**5, int(_FOR_A_SCORE / self.operations)))
        return self.data.test.sample(n, self.seed)

    @cached_property
    def test_points(self) -> Split:
        return self.fed(self.test[: self.size])

    @cached_property
    def train_points(self) -> Split:
        return self.fed(self.data.train.sample(self.size, self.seed))

    @cached_property
    def outputs(self) -> tuple[Tensor, Tensor | None]:
        """On all of `test`: the outputs, and what any last linear layer receives."""
        found, rows = list[tuple[Tensor, Tensor | None]](), []
        with probing.borrowed(self.model) as model:
            for some, x in progress(self.batches(self.test), "test examples"):
                output, origin = probing.traced(model, x)
                is_by_example = origin.received is not None and origin.received.shape[:-1] == (
                    len(x),
                )
                found.append((output.cpu(), origin.received.cpu() if is_by_example else None))  # type: ignore[union-attr]
                rows.append(some)
        order, (outputs, received) = torch.cat(rows).argsort(), zip(*found, strict=True)
        has_head = all(part is not None for part in received)
        return torch.cat(outputs)[order], torch.cat(received)[order] if has_head else None

    def fed(self, split: Any) -> Split:
        x = self.feed(split)
        if self.data.vocabulary:
            x = x[:, : max(1, int((x != self.data.padding).any(0).cumsum(0).argmax()) + 1)]
        return Split(x, split.y)

    def batches(self, split: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows and inputs of each. Texts go by length, which spares most of the padding."""
        order = torch.arange(len(split), device="cpu")
        if self.data.vocabulary:
            order = (split.x != self.data.padding).sum(1).argsort(stable=True)
        for rows in order.split(BATCH if self.operations > 1e7 else 16 * BATCH):
            yield rows, self.fed(split[rows.tolist()]).x

    def scores(self, model: nn.Module, split: Split) -> dict[str, float]:
        task = "regression" if self.data.targets else "classes"
        return training.evaluate(model, split, task=task, batch_size=BATCH)

    def both(self, measure: Callable[[nn.Module], Any]) -> xr.Dataset:
        return stack("network", {name: measure(model) for name, model in self.networks.items()})

    def shown(self, rows: Tensor, *dimensions: str) -> xr.Dataset:
        """These test examples for a reader: each one's `label`, and its `picture` or `text`."""
        data, split = self.data, self.test[rows.flatten().tolist()]
        y = split.y.reshape(len(split), -1)[:, 0].tolist()
        labels = [f"{value:.3g}" if data.targets else data.classes[value] for value in y]
        found = xr.Dataset({"label": (dimensions, np.reshape(labels, rows.shape))})
        if data.vocabulary:
            texts = [
                spelt([data.vocabulary[t] for t in x if t != data.padding])
                for x in split.x.tolist()
            ]
            return found.assign(text=(dimensions, np.reshape(texts, rows.shape)))
        if not self.is_of_images:
            return found
        x = small(split.x.float(), _THUMBNAIL)
        x = (x - x.min()) / (x.max() - x.min()).clamp_min(1e-12)
        pixels = (255 * x).byte().movedim(1, -1).unflatten(0, rows.shape).numpy()
        return found.assign(picture=((*dimensions, "row", "column", "channel"), pixels))


def small(images: Tensor, side: int) -> Tensor:
    """Grey or RGB, and no larger than this."""
    images = images if images.shape[1] == 3 else images.mean(1, keepdim=True)
    if (scale := side / max(images.shape[2:])) >= 1:
        return images
    rows, columns = (max(1, round(scale * n)) for n in images.shape[2:])
    return nn.functional.adaptive_avg_pool2d(images, (rows, columns))


def spelt(tokens: list[str]) -> str:
    words = [token for token in tokens if token not in ("[CLS]", "[SEP]", "<s>", "</s>")]
    if any(token.startswith(("Ġ", "▁")) for token in words):
        return "".join(words).replace("Ġ", " ").replace("▁", " ").strip()
    return " ".join(words).replace(" ##", "")
