"""On which scale a notebook's model gets its inputs, and whether its weights prefer another."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from analysis import checks, models, training
from analysis.cache.steps import Shared
from analysis.data import Split
from analysis.models import adapting, normalisation
from analysis.models.normalisation import RAW, Normalisation, Rescale

if TYPE_CHECKING:
    from analysis.notebook.setting import Setting

_SAMPLE = 256
_MUCH_BETTER = 0.1  # In accuracy or R².


def rescaled(
    p: "Setting", network: nn.Module, name: str, shape: Any, outputs: Any, fed: Any = None
) -> nn.Module:
    """The network, with hooks that take its inputs from how they are `fed` to what it wants."""
    data = p.loaded
    if fed is None and (len(shape), shape[0]) != (len(data.shape), data.shape[0]):
        return network  # It learns a task of its own.
    if "input_scale" in p._values and (wanted := _wanted(p, name, shape)):
        _hook(p, network, fed or _as_fed(p), wanted, outputs)
    return network


def check(p: "Setting", network: nn.Module, outputs: Any) -> None:
    """Say how `model`, given without hooks, is fed, and refuse a scale that its weights deny."""
    data, name = p.loaded, p.model
    if "input_scale" not in p._values or data.vocabulary:
        return
    used = _wanted(p, name, data.shape) or _as_fed(p)
    if used not in (RAW, _standardising(p)[0]):
        p.note(f"{name} gets its inputs normalised with mean {used[0]} and deviation {used[1]}.")
    if not (p.weights or (models.is_own(name) and _recipe(p, name, data.shape).is_pretrained)):
        return
    has_several_labels = data.train.y.ndim > 1 and not data.targets
    if p.input_scale != "auto" or outputs != data.outputs or has_several_labels:
        return
    sample = data.with_standard_targets().train.sample(_SAMPLE, 0).in_memory()

    def score(wanted: Normalisation) -> float:
        hooks = _hook(p, network, RAW, wanted, outputs)
        found = training.evaluate(network, sample, batch_size=32)
        for hook in hooks:
            hook.remove()
        return found.get("accuracy", found.get("r2", 0))

    scores = {word: score(other) for word, other in _usual(p).items()}
    own, best = score(used), max(scores, key=scores.__getitem__)
    if scores[best] > max(own, 0) + _MUCH_BETTER:
        raise ValueError(
            f"The weights of {name} score {own:.3f} as they would be fed here, and "
            f"{scores[best]:.3f} with input_scale {best}. Set input_scale as in their training."
        )


def _hook(p: "Setting", network: nn.Module, given: Any, wanted: Any, outputs: Any) -> list[Any]:
    hooks = []
    if given != wanted:
        hook = Rescale(given, wanted).of_inputs
        hooks.append(network.register_forward_pre_hook(hook, prepend=True))
    inputs, targets = _standardising(p)
    # Weights that were not trained on standardised inputs predict the targets as in the file.
    if targets and wanted != inputs and outputs == p.loaded.outputs:
        hooks.append(network.register_forward_hook(Rescale(RAW, targets).of_output))
    return hooks


def _wanted(p: "Setting", name: str, shape: Sequence[int]) -> Normalisation | None:
    """None leaves the inputs as the notebook has them."""
    choice = p.input_scale if p.input_scale != "auto" and name == p.model else "auto"
    if choice == "auto":
        if not models.is_own(name) or len(p.loaded.shape) != 3:
            return None
        is_fresh = name.rpartition(":")[0] in ("", "torchvision") and not (
            p.weights and name == p.model
        )
        found = None if is_fresh else _recipe(p, name, shape).normalisation
    elif p.loaded.vocabulary:
        raise ValueError("Texts have no scale. Set input_scale to auto.")
    elif isinstance(choice, str):
        return _usual(p)[checks.one_of("input_scale", choice, _usual(p))]
    else:
        found = tuple(choice[: len(choice) // 2]), tuple(choice[len(choice) // 2 :])
    if not found:
        return None
    is_rgb = models.is_own(name) and _recipe(p, name, shape).feed.rgb
    return _for_channels(name, found, 3 if is_rgb else shape[0], is_stated=choice == "auto")


def _for_channels(name: str, found: Normalisation, channels: int, is_stated: bool) -> Normalisation:
    if len(found[0]) in (1, channels):
        return found
    if is_stated:
        return normalisation.for_channels(found, channels)
    raise ValueError(
        f"input_scale has {len(found[0])} means, and {name} takes {channels} channels. Give a "
        "mean for each, and then a deviation for each."
    )


def _as_fed(p: "Setting") -> Normalisation:
    """Notebooks standardise, but not before a layer `at`, nor images if `standardise` is off."""
    is_off = "standardise" in p._values and len(p.loaded.shape) == 3 and not p.standardise
    return RAW if is_off or p._starts_inside else _standardising(p)[0]


def _recipe(p: "Setting", name: str, shape: Sequence[int]) -> adapting.Recipe:
    return adapting.recipe(name, tuple(shape), (p.loaded.outputs,), None, p.loaded.padding)


def _standardising(p: "Setting") -> tuple[Normalisation, Normalisation | None]:
    """Of the inputs, and of a regression's targets."""
    targets = normalisation.of_values(p.loaded.train.y) if p.loaded.targets else None
    return _usual(p)["standardised"], targets


@Shared
def _usual(p: "Setting") -> dict[str, Normalisation]:
    train = p.loaded.train
    return normalisation.usual((train if isinstance(train, Split) else train.sample(1024, 0)).x)
