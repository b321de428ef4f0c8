"""`p`: a notebook's parameters at one moment, with the networks that it builds from them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from analysis import checks, models, probing, training
from analysis.cache.steps import Shared
from analysis.data import Data, Split
from analysis.models import building
from analysis.models.normalisation import RAW, Normalisation, Scales
from analysis.notebook import estimates
from analysis.notebook.estimates import Work
from analysis.notebook.parameters import Sources, layer_classes
from analysis.runtime import (
    CPU,
    derive_seed,
    random_state_kept,
    require_memory,
    resolve_device,
    seeded,
)

_SMALL = {"width": 1024, "depth": 32}  # Up to here, a zoo model is not worth weighing.
_SHORTEST = 0.2  # The share of the texts that may be left out, so that the others need no padding.


class Setting(Sources):
    """It adds the networks, and the data as they get it."""

    @property
    def seeds(self) -> list[int]:
        return [derive_seed(self.seed, "repeat", i) for i in range(self.repeats)]

    @property
    def first_seed(self) -> int:
        return derive_seed(self.seed, "repeat", 0)

    @cached_property
    def data(self) -> Data:
        """The dataset, or where there is a `layer`, that layer's outputs."""
        return _at_layer(self)[0] if self._starts_inside else self.loaded

    @cached_property
    def layer(self) -> str | None:
        """Where there is a parameter `at`, the layer whose outputs stand in for the inputs."""
        return _at_layer(self)[1] if self._starts_inside else None

    @property
    def score(self) -> str:
        """The name of the score that `training.evaluate` gives on the data."""
        return "r2" if self.data.targets else "accuracy"

    @property
    def is_fixed(self) -> bool:
        """Whether `model` is one given network, whose width, depth and so on cannot be changed."""
        return bool(models.is_own(self.model) or self.weights or self.layer)

    def build(
        self,
        name: str,
        shape: Any = None,
        outputs: Any = None,
        *,
        fresh: bool = False,
        untrained: bool = False,
        device: Any = None,
        **design: Any,
    ) -> Any:
        """A new network, by default for the data and on `device`.

        `model` starts from `weights` unless `fresh`. An `untrained` one does not have the weights
        that its factory loads either. Only zoo models take the `design`.
        """
        start = "untrained" if untrained else "fresh" if fresh else "given"
        if self.layer and name == self.model:
            network = _built(self, name, self.loaded, None, outputs, start, self._design)
            network = probing.FromLayer(network, self.layer, _at_layer(self)[2])
        else:
            network = _built(self, name, self.data, shape, outputs, start, design)
        target = resolve_device(self.device if device is None else device)
        return network if target == CPU else network.to(target)

    def rescaled(
        self, network: Any, name: str, outputs: Any, less: float | None = None, shape: Any = None
    ) -> Any:
        """A network built elsewhere, on the scale that it wants. It is fed the standardised data,
        or else raw values `less` this. `shape` is that of its inputs, if not the data's."""
        fed = None if less is None else Normalisation((less,), (1.0,))
        return _rescaled(self, network, name, shape or self.loaded.shape, outputs, fed)

    def check_model(self, name: str, shape: Any = None, outputs: Any = None, **design: Any) -> None:
        """Refuse a model that cannot take the data, and note what is changed so that it can.

        The other arguments are as for `build`, where a notebook makes its own task of the data.
        """
        given = self.loaded if name == self.model else self.data
        shape, outputs = shape or given.shape, outputs or given.outputs
        size = len(given.vocabulary or []) or None
        if models.is_own(name):
            recipe = building.recipe(
                name, shape, checks.shape("outputs", outputs), size, given.padding
            )
            is_trained = recipe.is_pretrained or (name == self.model and self.weights)
            if size and is_trained and not self.tokenizer:
                _require_same_words(name, recipe, size)
            for note in recipe.notes:
                self.note(f"For {name}, {note}.")
        else:
            models.check(name, shape, size)
            keys = self._values.keys() & _SMALL if name == self.model else ()
            _require_room(name, shape, outputs, size, design or self.pick(*keys))
        if name == self.model and self.is_fixed:
            network = _plain(self, name, given, shape, outputs, "given", design or self._design)
            layer_classes[name] = {*map(type, network.modules())}
            everything = network.state_dict()
            if self.weights and models.load_weights(network, self.weights, resized=everything):
                self.note(f"The last layer in {self.weights} has another size, so it starts fresh.")
            elif shape == given.shape:
                _check_scale(self, network.to(self.device), outputs)

    def work(
        self, name: str, size: int, steps: float, once: str | None = None, **design: Any
    ) -> Work:
        """For a `cost`: this many training steps of the named model, on batches of `size`."""
        make_model = partial(self.build, name, fresh=True, device=CPU, **design)
        return Work(make_model, self.data.shape, size, steps, bool(self.data.vocabulary), once)

    def estimated(self, works: list[Work | float]) -> str:
        held = [s.x.nbytes for s in (self.data.train, self.data.test) if isinstance(s, Split)]
        return estimates.summary(works, torch.device(self.device), 3 * sum(held))

    @property
    def _starts_inside(self) -> bool:
        return "at" in self._values and bool(self.at or self.loaded.vocabulary)

    @property
    def _design(self) -> dict[str, Any]:
        keys = ("width", "depth", "normalised", "activation", "pooling")
        return {} if models.is_own(self.model) else self.pick(*self._values.keys() & keys)


def _built(
    p: Setting, name: str, source: Data, shape: Any, outputs: Any, start: str, design: Any
) -> Any:
    sizes = source.shape if shape is None else shape, outputs or source.outputs
    return _rescaled(p, _plain(p, name, source, *sizes, start, design), name, *sizes)


def _plain(
    p: Setting, name: str, source: Data, shape: Any, outputs: Any, start: str, design: Any
) -> Any:
    p.watch_model(name)
    options: Any = {"vocabulary": len(source.vocabulary or []) or None, "padding": source.padding}
    options |= {} if models.is_own(name) else design
    if not models.is_own(name) and torch.get_default_device().type != "meta":
        _require_room(name, shape, outputs, options["vocabulary"], design)
    options["weights"] = p.weights if start == "given" and p.weights and name == p.model else None
    return models.build(name, shape, outputs, untrained=start == "untrained", device=CPU, **options)


def _rescaled(
    p: Setting, network: Any, name: str, shape: Any, outputs: Any, fed: Normalisation | None = None
) -> Any:
    """The network, with hooks that take its inputs from how they are `fed` to what it wants."""
    if fed is None and (len(shape), shape[0]) != (len(p.loaded.shape), p.loaded.shape[0]):
        return network  # It learns a task of its own.
    if "input_scale" in p._values and (wanted := _wanted_scale(p, name, shape)):
        _scales(p).hook(network, fed or _fed_scale(p), wanted, outputs == p.loaded.outputs)
    return network


def _check_scale(p: Setting, network: Any, outputs: Any) -> None:
    """Say how `model`, given without hooks, is fed, and refuse a scale that its weights deny."""
    given, name = p.loaded, p.model
    if "input_scale" not in p._values or given.vocabulary:
        return
    used = _wanted_scale(p, name, given.shape) or _fed_scale(p)
    if used not in (RAW, _scales(p).standard):
        p.note(f"{name} gets its inputs normalised with mean {used[0]} and deviation {used[1]}.")
    is_trained = p.weights or (models.is_own(name) and _recipe(p, name, given.shape).is_pretrained)
    has_score = outputs == given.outputs and (given.targets or given.train.y.ndim == 1)
    if is_trained and has_score and p.input_scale == "auto":
        sample = given.with_standard_targets().train.sample(256, 0).in_memory()
        evaluate = partial(training.evaluate, network, sample, batch_size=32)
        score = "r2" if given.targets else "accuracy"
        _scales(p).require_best(name, network, used, lambda: evaluate().get(score, 0))


def _wanted_scale(p: Setting, name: str, shape: Any) -> Normalisation | None:
    """None leaves the inputs as the notebook has them."""
    is_own = models.is_own(name)
    if p.input_scale != "auto" and name == p.model:
        if p.loaded.vocabulary:
            raise ValueError("Texts have no scale. Set input_scale to auto.")
        channels = 3 if is_own and _recipe(p, name, shape).feed.rgb else shape[0]
        return _scales(p).chosen(p.input_scale, channels)
    if not is_own or len(p.loaded.shape) != 3:
        return None
    if name.rpartition(":")[0] in ("", "torchvision") and not (p.weights and name == p.model):
        return None  # It is untrained, although its library states a scale.
    return _recipe(p, name, shape).normalisation


def _fed_scale(p: Setting) -> Normalisation:
    """Notebooks standardise, but not before a layer `at`, nor images if `standardise` is off."""
    is_off = "standardise" in p._values and len(p.loaded.shape) == 3 and not p.standardise
    return RAW if is_off or p._starts_inside else _scales(p).standard


@Shared
def _scales(p: Setting) -> Scales:
    train = p.loaded.train
    x = (train if isinstance(train, Split) else train.sample(1024, 0)).x
    return Scales(x, train.y if p.loaded.targets else None)


def _recipe(p: Setting, name: str, shape: Any) -> building.Recipe:
    return building.recipe(name, tuple(shape), (p.loaded.outputs,), None, p.loaded.padding)


def _require_same_words(name: str, recipe: building.Recipe, size: int) -> None:
    with random_state_kept():
        rows = building.n_tokens(recipe())
    if rows and rows != size:
        raise ValueError(
            f"{name} was trained on {rows:,} tokens, and the data numbers its own {size:,} words. "
            "Set `tokenizer` to the one that the model was trained with."
        )


def _require_room(
    name: str, shape: Any, outputs: Any, vocabulary: int | None, design: Mapping[str, Any]
) -> None:
    """Sizes that are each within their limit can still be too much together."""
    sizes = {key: design[key] for key in _SMALL if design.get(key)}
    if any(size > _SMALL[key] for key, size in sizes.items()):
        with random_state_kept(), torch.device("meta"):
            network = models.build(name, shape, outputs, vocabulary=vocabulary, device=CPU, **sizes)
        n_bytes = 2 * sum(weight.nbytes for weight in network.parameters())  # With gradients.
        request = f"{name} at {' and '.join(f'{key} {size}' for key, size in sizes.items())}"
        require_memory(n_bytes, CPU, request, "Make it smaller.")


@Shared
def _at_layer(p: Setting) -> tuple[Data, str, Any]:
    """The data as one fixed network's outputs at a layer; that layer; a filler for its inputs."""
    loaded = _without_padding(p, p.loaded) if p.loaded.vocabulary else p.loaded
    with seeded(derive_seed(p.seed, "layer")):
        network = _built(p, p.model, loaded, None, None, "given", p._design)
    if (at := p.at or probing.first_embedding(network)) is None:
        raise ValueError(f"{p.model} has no embedding. Set `at` to the layer that reads tokens.")
    filler = probing.from_layer(network, at, loaded.shape).filler
    each = probing.layer_output(network, loaded.train.x[:1], at).nbytes
    n_bytes = 2 * each * (len(loaded.train) + len(loaded.test))
    require_memory(n_bytes, CPU, f"Holding the outputs of {at!r}", "Lower text_length.")
    network.to(p.device)
    moved = loaded.transformed(lambda x: probing.layer_output(network, x, at).cpu())
    p.note(
        f"The inputs are the outputs {moved.shape} of layer {at!r} in one fixed network. "
        "The layers up to there are not trained."
    )
    return replace(moved, vocabulary=None), at, filler


def _without_padding(p: Setting, texts: Data) -> Data:
    """All texts of one length, since what stands in for inputs has no mask to go with it."""
    lengths = [(split.x != texts.padding).sum(1) for split in (texts.train, texts.test)]
    length = max(1, int(lengths[0].float().quantile(_SHORTEST, interpolation="lower")))

    def first_tokens(x: torch.Tensor) -> torch.Tensor:
        is_real = x != texts.padding
        return x[is_real & (is_real.cumsum(1) <= length)].reshape(-1, length)

    train, test = (
        split[own >= length].transformed(first_tokens)
        for split, own in zip([texts.train, texts.test], lengths, strict=True)
    )
    if short := len(texts.train) + len(texts.test) - len(train) - len(test):
        p.note(f"Padding is no input, so {short:,} texts of under {length} tokens are left out.")
    if length < texts.shape[0]:
        p.note(f"Texts are cut to {length} tokens, which {1 - _SHORTEST:.0%} of them have.")
    return replace(texts, train=train, test=test)
