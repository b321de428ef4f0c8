"""One pass of the model over a split, and what the checks keep of each example."""

from dataclasses import dataclass
from functools import lru_cache

import pandas as pd
import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize

from analysis import guidance, probing
from analysis.inspection.subject import Examples, Subject, once, small
from analysis.probing.batches import sampled_rows
from analysis.progress import progress
from analysis.runtime import gaussian, generator

_MOST_TRAINING = 100_000  # Examples, unless `n_train` asks for more.
_MOST_VOTES = 20_000_000  # Of those examples, times the classes.
_WIDEST, _WIDEST_LAST = 256, 2048  # A layer of more units is projected at random.
_SIDE = 32  # Pixels.


@dataclass(frozen=True, eq=False)
class Scan:
    """The examples of a split in a random order, and a row of each tensor for each of them.

    `layers` are an early, a middle and the last hidden one. That is what the last linear layer
    receives, if the model `ends_linearly`. `inputs` are as fed, but images are small and grey.
    """

    split: str
    examples: Examples
    origins: pd.Series
    inputs: Tensor
    layers: list[Tensor]
    outputs: Tensor
    ends_linearly: bool

    def numbers(self, subject: Subject) -> Tensor:
        """A row for each input, near to those of inputs like it. A text's sums its words."""
        if not (words := subject.data.vocabulary):
            grey = small(self.inputs[:, None], _SIDE // 2) if subject.is_of_images else self.inputs
            return grey.flatten(1).float()
        table = _projection(max(len(words), subject.data.padding + 1), 2 * _WIDEST)
        tokens = self.inputs.long().sort(1).values
        padding = subject.data.padding
        tokens[:, 1:][tokens.diff() == 0] = padding  # Or common words would outweigh the rest.
        return normalize(embedding_bag(tokens, table, mode="sum", padding_idx=padding))

    def table(self, **columns: object) -> xr.Dataset:
        """Along `example`, which is the row in the split, with the file or line as `source`."""
        found = xr.Dataset({name: ("example", values) for name, values in columns.items()})
        found["source"] = "example", self.origins.to_numpy(str)
        return found.assign_coords(example=self.origins.index.to_numpy())


def scan(subject: Subject, split: str) -> Scan:
    """Of "test" or of "train", for which the test examples stand in if there are no others."""
    return _scanned(subject, split if subject.has_train else "test")


@once
def _scanned(subject: Subject, split: str) -> Scan:
    whole = getattr(subject.data, split)
    most = subject.n_test or len(whole)
    if split == "train":
        most = subject.n_train or min(_MOST_TRAINING, _MOST_VOTES // subject.data.outputs)
    chosen = sampled_rows(len(whole), most, subject.seed)
    examples, rows, parts = subject.test if split == "test" else whole[chosen.tolist()], [], []
    try:
        tapped = guidance.tapped_layers(subject.model, subject.fed(examples[:4]).x)[:-1]
    except ValueError:  # It has none of the usual layers, or calls others for each batch.
        tapped = []
    watched = [tapped[i] for i in sorted({0, len(tapped) // 2}) if tapped]
    with probing.borrowed(subject.model) as model:
        for some, x in progress(subject.batches(examples), f"{split} examples"):
            rows.append(some)
            parts.append(_read(subject, model, x, watched))
    order = torch.cat(rows).argsort()
    names = [name for name in parts[0] if all(name in part for part in parts)]
    found = {name: torch.cat([part.pop(name) for part in parts])[order] for name in names}
    outputs, ends_linearly = found.pop("outputs"), "last" in found
    inputs = found.pop("inputs") if subject.is_of_images else subject.feed(examples)
    origins = subject.data.origins[split].iloc[chosen.numpy()]
    if origins.dtype.kind == "i":
        origins = origins.map("row {}".format)
    layers = [*found.values()] if ends_linearly else [*found.values(), outputs.float()]
    return Scan(split, examples, origins, inputs, layers, outputs, ends_linearly)


def _read(subject: Subject, model: nn.Module, x: Tensor, watched: list[str]) -> dict[str, Tensor]:
    found = {}

    def see(label: str, output: Tensor) -> None:
        if label in watched and len(output) == len(x):
            layer = model.get_submodule(label.partition("#")[0])
            found[f"layer {label}"] = _narrowed(_by_unit(layer, output.float()), _WIDEST)

    with probing.watching_layers(model, {label.partition("#")[0] for label in watched}, see):
        output, origin = probing.traced(model, x)
    if origin.received is not None and origin.received.shape[:-1] == (len(x),):
        found["last"] = _narrowed(origin.received.float(), _WIDEST_LAST)
    if subject.is_of_images:
        found["inputs"] = small(x.float(), _SIDE).mean(1).cpu()
    return found | {"outputs": output.cpu()}


def _by_unit(layer: nn.Module, output: Tensor) -> Tensor:
    """Each unit's mean and spread over the positions, if there are any."""
    if output.ndim < 3:
        return output.reshape(len(output), -1)
    is_channels_first = isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.AdaptiveAvgPool2d)
    values = (output if is_channels_first else output.movedim(-1, 1)).flatten(2)
    mean = values.mean(2, keepdim=True)  # `std_mean` would add a quarter to a ResNet's pass.
    return torch.cat([(values - mean).square_().mean(2).sqrt(), mean[..., 0]], 1)


def _narrowed(rows: Tensor, width: int) -> Tensor:
    if rows.shape[1] <= width:
        return rows.to("cpu", copy=True)
    return rows.cpu() @ _projection(rows.shape[1], width)


@lru_cache(4)
def _projection(before: int, after: int) -> Tensor:
    return gaussian(generator(0, "projection"), before, after) / after**0.5
