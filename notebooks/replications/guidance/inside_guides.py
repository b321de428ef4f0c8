"""What the guides' own layers hold."""

from collections.abc import Iterable, Iterator

import numpy as np
import xarray as xr

from analysis import guidance, plotting
from analysis.guidance import plots
from analysis.notebook import Setting, claims, scores
from analysis.notebook.claims import Claim, pair
from replications.guidance.arms import GUIDES, RawInput, hidden_layers
from replications.guidance.base import study
from replications.guidance.costs import cost_of
from replications.guidance.images import MAIN, image_examples, standardised, usable
from replications.guidance.judging import halves
from replications.guidance.layers import every_nth
from replications.guidance.other_guides import UNDER_VIT
from replications.guidance.tasks import guide_of


@study.experiment(guide=GUIDES, cost=lambda p: [*cost_of(p, MAIN, []), 3])
def probes(p: Setting, seed: int, guide: str) -> xr.Dataset:
    """Do the layers of an untrained guide already hold useful features?

    Its predictions are at chance, but that need not be true of its layers. A probe is a linear
    model that is fitted to predict the labels from one layer. The authors find that a probe reads
    little from an untrained guide. Their data is ImageNet, whose pixels tell a probe little too, so
    we also give the probe's score on our raw input.
    """
    network = guide_of(p, seed, MAIN, share=1 if guide == "trained" else 0)
    train = standardised(p).train.sample(min(p.n_examples, 4000), seed)
    test = image_examples(p, seed).test[:1000]
    hidden = hidden_layers(network, test[:5].in_memory().x)
    some = every_nth(hidden, max(1, len(hidden) // 4))
    found = guidance.linear_probes(network, train, test, layers=some)
    if p.data.vocabulary:
        return found.assign(from_input=np.nan)
    direct = guidance.linear_probes(RawInput().to(p.device), train, test, layers=["input"])
    return found.assign(from_input=scores.of(direct).item())


@probes.finish
def probes_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    if p.top > 1:
        p.note("A probe is scored on its first prediction, whatever top is.")
    return result.assign_attrs(chance=1 / len(p.data.classes) if p.data.classes else 0)


@probes.claims
def probes_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    learnt, innate = pair(scores.of(result).isel(layer=-1), guide=GUIDES)
    chance, statement = result.chance, "A probe on an untrained guide beats chance"
    made = claims.greater(statement, innate, chance, "last hidden layer")
    yield made.paper("Fig. 16", "up to 0.8%, where chance is 0.1%")
    made = claims.less(
        "A probe reads little from an untrained guide: under half of a trained one's lead",
        innate - chance,
        (learnt - chance) / 2,
        f"{scores.word(result)} above chance at the last hidden layer, "
        "against half the trained guide's",
    ).paper("Fig. 16", "never above 0.8%; the half is ours")
    reason = "The probe reads nothing from either guide. Raise guide_steps."
    yield made.given(np.maximum(learnt, innate) > chance, reason)


@probes.figure
def probes_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """The test score of a linear probe on some of the guide's layers, from its input to its last
    hidden layer."""
    ax = plotting.dots(scores.of(result), "layer", "guide", ax=plotting.wide_panel(8))
    ax.set(xlabel="layer of the guide", ylabel=f"{scores.word(result)} of the probe")
    ax.axhline(result.attrs.get("chance", np.nan), label="chance", **plotting.REFERENCE)
    if "from_input" in result and result.from_input.notnull().all():
        direct = result.from_input.mean().item()
        ax.axhline(direct, label="on the raw input", color="0.35", linestyle="--", gid="reference")
        yield f"On the raw input the probe scores {direct:.3f}."


@study.experiment(
    needs=lambda p: usable(p, p.vit_model, images=True),
    cost=lambda p: [*cost_of(p, MAIN, []), *cost_of(p, UNDER_VIT, []), 1],
)
def guide_similarity(p: Setting, seed: int) -> xr.Dataset:
    """Where do a ResNet and a vision transformer resemble each other?

    The paper finds that their layers are more alike near the input than near the output. Both are
    trained, and their layers are paired as for guidance.
    """
    usual, vit = guide_of(p, seed, MAIN, 1), guide_of(p, seed, UNDER_VIT, 1)
    with p.naming(a="the guide", b="the ViT"):
        matrix = guidance.compare_layers(usual, vit, image_examples(p, seed).test[:1000]).similarity
    hidden = [matrix[side].values[:-1].tolist() for side in matrix.dims]
    pairs = guidance.spread_pairs(*hidden)
    by_depth = xr.DataArray(
        [matrix.loc[at].item() for at in pairs], {"layer": [a for a, _ in pairs]}
    )
    return xr.Dataset({"similarity": matrix, "by_depth": by_depth}, attrs={"other": "ViT"})


@guide_similarity.claims
def guide_similarity_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield claims.greater(
        "A ResNet and a ViT are more alike early than late",
        *halves(result.by_depth, "layer"),
        "debiased CKA of paired layers, first against second half",
    ).paper("Fig. 10")


@guide_similarity.figure
def guide_similarity_figure(result: xr.Dataset, p: Setting) -> None:
    """Debiased CKA between all layers of the two guides, and between those that are paired."""
    left, right = plotting.panels(2, size=(10, 4.2))
    plots.plot_similarity(result.similarity.mean("repeat"), ax=left)
    left.set(xlabel="trained guide", ylabel=result.attrs.get("other", "untrained guide"))
    plotting.curves(result.by_depth, "layer", ax=right).set_ylabel("CKA with its paired layer")
    right.tick_params("x", labelrotation=90, labelsize=8)
