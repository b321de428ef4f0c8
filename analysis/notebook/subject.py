"""The data and the model that a notebook was pointed at."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from analysis import data, models, probing
from analysis.models import adapting
from analysis.runtime import CPU, derive_seed, require_memory, seeded


class Subject:
    """`takes` lists which of "streamed images", "texts" and "several labels" can be used."""

    def __init__(self, given: Mapping[str, Any], takes: Collection[str]) -> None:
        self.model, self.weights, self._given = given["model"], given.get("weights"), given
        self._streams = "streamed images" in takes
        self.data = self.load(given["dataset"])
        self.loaded = self.data
        keys = ("width", "depth", "normalised", "activation", "pooling")
        self.design = {key: given[key] for key in keys if key in given}
        self._filler: torch.Tensor | None = None
        self.at: str | None = None
        traits = {"texts": self.data.vocabulary, "several labels": self.data.train.y.ndim > 1}
        if refused := [
            trait for trait, present in traits.items() if present and trait not in takes
        ]:
            raise ValueError(
                f"{self.data.name} has {' with '.join(refused)}, which this notebook cannot use. "
                "Give it images or a table with one label."
            )

    def load(self, path: str, words: list[str] | None = None) -> data.Data:
        given = self._given
        sizes = {name: given[name] for name in ("image_size", "text_length") if name in given}
        tokens = given.get("tokenizer") or words
        return data.load(
            path, label=given.get("labels"), tokens=tokens, stream=self._streams, **sizes
        )

    def build(
        self, name: str, shape: Any, outputs: Any, device: Any, fresh: bool, **design: Any
    ) -> Any:
        from_layer = self.at is not None and name == self.model
        source = self.loaded if from_layer else self.data
        options: dict[str, Any] = {
            "vocabulary": len(source.vocabulary or []) or None,
            "padding": source.padding,
        }
        options |= {} if models.is_own(name) else self.design if from_layer else design
        shape = source.shape if shape is None or from_layer else shape
        weights = None if fresh or name != self.model else self.weights
        network = models.build(
            name, shape, outputs or self.n_classes, weights=weights, device=CPU, **options
        )
        if from_layer:
            network = probing.FromLayer(network, str(self.at), self._filler)
        return network if device == CPU else network.to(device)

    @property
    def n_classes(self) -> int:
        return len(self.data.classes)

    def check(self, name: str) -> list[str]:
        """Refuse a model that cannot take the data, and say what is changed so that it can."""
        if self.at is not None and name == self.model:
            return []
        shape, size = self.data.shape, len(self.data.vocabulary or []) or None
        if not models.is_own(name):
            models.check(name, shape, size)
            return []
        recipe = adapting.recipe(name, shape, (self.n_classes,), size, self.data.padding)
        return [f"For {name}, {note}." for note in recipe.notes]

    def move_to_layer(self, at: str | None, device: torch.device) -> str | None:
        """Replace each example by the layer's output in one fixed network. Texts always need it."""
        if at is None and not self.data.vocabulary:
            return None
        with seeded(derive_seed(self._given["seed"], "layer")):
            network: nn.Module = self.build(self.model, None, None, CPU, fresh=False, **self.design)
        self.at = at = at or probing.first_embedding(network)
        if at is None:
            raise ValueError(
                f"{self.model} has no embedding. Set `at` to the layer that reads tokens."
            )
        self._filler = probing.from_layer(network, at, self.data.shape).filler
        each = probing.layer_output(network, self.data.train.x[:1], at).nbytes
        n_bytes = 3 * each * (len(self.data.train) + len(self.data.test))
        require_memory(n_bytes, CPU, f"Holding the outputs of {at!r}", "Lower text_length.")
        network.to(device)
        moved = self.data.transformed(lambda x: probing.layer_output(network, x, at).cpu())
        self.data = replace(moved, vocabulary=None)
        return (
            f"The inputs are the outputs {self.data.shape} of layer {at!r} in one fixed network. "
            "The layers up to there are not trained, and padding counts as input."
        )
