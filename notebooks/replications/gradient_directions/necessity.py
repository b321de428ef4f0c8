"""What a model needs in order to generalise: a small gap, or parts that meet familiar inputs?"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import models, plotting, probing, training
from analysis.data import Split
from analysis.gradients import plots
from analysis.notebook import Setting, claims
from analysis.notebook.claims import Claim
from analysis.notebook.estimates import Work
from replications.gradient_directions.base import study
from replications.gradient_directions.figures import draw_angle, draw_grey_dots, draw_scores
from replications.gradient_directions.judging import (
    against_floor,
    each,
    if_fitted,
    last,
    late_ratio,
)
from replications.gradient_directions.networks import image_model, network_for, text_model
from replications.gradient_directions.runs import run, run_cost, snapshots, without_layers
from replications.gradient_directions.separate import diagonal, made_up, tower_costs
from replications.gradient_directions.tasks import seen_in, source

OTHER_ACTIVATIONS = nn.ReLU6, nn.PReLU, nn.ELU, nn.SELU, nn.Mish, nn.Hardswish, nn.Tanh, nn.Sigmoid


def model_and_task(p: Setting, task: str) -> tuple[str, str]:
    return (image_model(p), "framed") if task == "images" else (text_model(p), "noisy")


def tile_costs(p: Setting) -> list[Work]:
    images, text = model_and_task(p, "images"), model_and_task(p, "text")
    tiled = p.but(split="tile")
    return [run_cost(tiled, *images, 0), run_cost(tiled, *text, 0), run_cost(diagonal(p), *images)]


@study.experiment(task=["images", "text"], needs=made_up, cost=tile_costs)
def tile(p: Setting, seed: int, task: str) -> xr.Dataset:
    """Can a model generalise although its gap is not small?

    The tile split holds out one corner of the table of combinations, so the test set has only some
    values of each label. A decomposed model can still generalise, but its two gradients differ. If
    a small gap were needed to generalise, this model would have one.

    We take "small" in two senses: below its noise floor, and nearer to that floor than in a model
    that fails, which is the ordinary network on the diagonal split.
    """
    found = without_layers(run(p.but(split="tile"), seed, *model_and_task(p, task), leak=0))
    if task == "text":
        return found
    ordinary = run(diagonal(p), seed, *model_and_task(p, task))
    return found.assign(
        ordinary_gap=ordinary.gap.sel(step=0, drop=True),
        ordinary_ratio=late_ratio(ordinary),
        ordinary_shortfall=last(ordinary.train_accuracy - ordinary.test_accuracy),
    )


@tile.claims
def tile_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for name, part in each(result, "task"):
        generalises = claims.within(
            f"Tiles of {name}: the decomposed model generalises",
            last(part.test_accuracy),
            last(part.train_accuracy),
            "accuracy, unseen against seen",
            margin=0.05,
        )
        yield if_fitted(generalises, part)
    for name, part in each(result, "task"):
        statement = f"Tiles of {name}: the decomposed model's gap stays below its floor"
        yield if_fitted(against_floor(claims.less, statement, part), part).reviewer("Review 2")

    images = result.sel(task="images")
    starts = claims.less(
        "A decomposed model on tiles starts with a smaller gap than a model that fails",
        images.gap.sel(step=0),
        images.ordinary_gap,
        "gap at step 0, decomposed on tiles against ordinary on the diagonal",
        log=True,
    )
    ends = claims.less(
        "A decomposed model on tiles ends nearer its floor than a model that fails",
        late_ratio(images),
        images.ordinary_ratio,
        "late gap over floor, decomposed on tiles against ordinary on the diagonal",
        log=True,
    )
    reason = "The ordinary model does no worse on unseen pairs. Raise steps, or change model."
    for claim in (starts, if_fitted(ends, images).reviewer("Review 2")):
        yield claim.given(images.ordinary_shortfall > 0, reason)


@tile.figure
def tile_figure(result: xr.Dataset, p: Setting) -> None:
    """Decomposed models on the tile split: the accuracy, the angle, and the gap with its floor.
    Last, the one for images beside the ordinary network that fails on the diagonal split."""
    for name, part in each(result, "task"):
        score, angle, gap = plotting.panels(3, size=(11, 3.2))
        score.figure.suptitle(f"Tiles of {name}", fontsize=10.5)
        draw_scores(part, score)
        draw_angle(part, angle)
        plots.plot_gap(part, ax=gap)

    images = result.sel(task="images")
    measures = {
        "gap at step 0": (images.gap.sel(step=0), images.ordinary_gap),
        "late gap over its floor": (late_ratio(images), images.ordinary_ratio),
    }
    for ax, (name, (towers, ordinary)) in zip(plotting.panels(2), measures.items(), strict=True):
        both = {"decomposed, on tiles": towers, "ordinary, on the diagonal": ordinary}
        draw_grey_dots(both, "model", name, ax)
        ax.set_ylim(bottom=0)


def hidden_layers(network: nn.Module, examples: Split) -> list[str]:
    """Its activation modules, in the order in which they are called."""
    types = *models.ACTIVATIONS.values(), *OTHER_ACTIVATIONS
    names = [name for name, module in network.named_modules() if isinstance(module, types)]
    called: list[str] = []
    with probing.watching_layers(network, names, lambda label, _: called.append(label)):
        training.predict(network, examples)
    return called


@study.experiment(
    needs=made_up, cost=lambda p: [*tower_costs(p, image_model(p), "framed", [None]), 0.3]
)
def seen_inputs(p: Setting, seed: int) -> dict[str, xr.DataArray]:
    """Do the parts of a network meet inputs like those that they were trained on?

    The paper holds that a network can generalise only if each of its parts gets test inputs like
    its training inputs. We take the mean distance to the nearest training example, for unseen
    combinations over that for seen ones. This can agree with the requirement, but cannot test it.

    The parts are the picture and the frame, which are what a decomposed model's two networks get,
    then the whole image, and then each layer of the ordinary network. A layer is the output of one
    of its activation modules.
    """
    p, name = diagonal(p), image_model(p)
    examples, held_out, _ = source(p, "framed")
    seen = seen_in(p, "framed")
    network = network_for(p, seed, name, "framed")
    network.load_state_dict(snapshots(p, seed, name, "framed")[p.steps])
    known = examples.sample(seen, 5 * p.probe_size, seed)
    probes = held_out.probes(seen, p.probe_size, seed)[:2]
    picture, frame = examples.regions()
    views = {"picture": picture.mul, "frame": frame.mul, "whole image": nn.Identity()}
    for i, layer in enumerate(hidden_layers(network, known[:2]), 1):
        views[f"layer {i}"] = partial(probing.layer_output, network, at=layer)

    def ratio(view: Callable[[Tensor], Tensor]) -> float:
        stored, *others = (view(s.x).flatten(1).cpu().double() for s in (known, *probes))
        near, far = (torch.cdist(other, stored).amin(1).mean() for other in others)
        return (far / near).item()

    return {"ratio": xr.DataArray([ratio(view) for view in views.values()], {"part": list(views)})}


@seen_inputs.claims
def seen_inputs_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    parts = result.ratio.sel(part=["picture", "frame"])
    whole = result.ratio.sel(part="whole image")
    deepest = result.ratio.isel(part=-1)

    statement = "A tower's test inputs are as familiar as its training inputs"
    yield claims.exact(statement, parts, 1, "by construction", tolerance=1e-6)
    control = "distance ratio of the whole image, against 1"
    yield claims.greater("A whole test image is less familiar", whole, 1, control).identity()

    statement = "Test inputs are stranger at an ordinary model's last layer than at its input"
    stranger = claims.greater(statement, deepest, whole, "against the whole image")
    reason = "The network has no activation module, such as nn.ReLU. Raise depth, or change model."
    yield stranger.given(result.part.size > 3, reason)

    statement = "Generalising requires sub-networks whose test inputs were seen"
    needed = claims.greater(statement, deepest, 1, "the last layer's distance ratio, against 1")
    reason = "A few networks cannot show that no other kind generalises. No parameter decides it."
    yield needed.given(False, reason).paper("Section 4.2, as a review quotes it")


@seen_inputs.figure
def seen_inputs_figure(result: xr.Dataset, p: Setting) -> None:
    """How much farther from the training examples the unseen combinations lie, for each part."""
    ax = plotting.dots(result.ratio, "part", ax=plotting.wide_panel())
    ax.axhline(1, label="as familiar as the seen ones", **plotting.REFERENCE)
    ax.set_ylabel("distance, unseen over seen")
    if result.part.size > 6:
        ax.tick_params("x", labelrotation=90)
