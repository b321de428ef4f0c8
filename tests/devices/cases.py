"""Every instrument, as a function of a device, on small models of each kind."""

from functools import partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from analysis import (
    features,
    forecast,
    geometry,
    gradients,
    guidance,
    models,
    partition,
    probing,
    tracking,
    training,
)
from analysis.runtime import seeded

_SOURCE = torch.Generator().manual_seed(0)
IMAGES = torch.rand(24, 1, 6, 6, generator=_SOURCE)
TOKENS = torch.randint(1, 9, (24, 5), generator=_SOURCE)
Y = torch.arange(24) % 3
MODELS = ["mlp", "resnet", "small_vit", "lstm", "transformer"]


class Subject:
    """The data stays on the CPU, as a user's does."""

    def __init__(self, name, device):
        self.device, reads = device, name in models.READERS
        self.x, self.at = (
            (TOKENS, "embedding") if reads else (IMAGES + 0.2 * Y[:, None, None, None], None)
        )
        self.shape, self.data = self.x.shape[1:], (self.x, Y)
        self.halves = (self.x[:12], Y[:12]), (self.x[12:], Y[12:])
        size = {"width": 8} if name != "resnet" else {}
        self.factory = partial(
            models.build, name, self.shape, 3, vocabulary=9 * reads, device="cpu", **size
        )
        self.population = {
            "n_models": 10,
            "sigma": 1.0,
            "n_probes": 2,
            "device": device,
            "at": self.at,
        }
        self.model, self.other = self.built(0), self.built(1)

    def built(self, seed):
        with seeded(seed):
            return self.factory().to(self.device)

    def fitted(self, **options):
        training.train(self.model, self.data, steps=3, optimizer="sgd", lr=0.01, **options)
        return training.predict(self.model, self.x).cpu()


def guided(metric):
    return lambda s: s.fitted(guided=guidance.Guidance(s.model, s.other, metric=metric))


def wrapped(s, wrapper):
    training.train(wrapper, s.data, steps=2, optimizer="sgd", lr=0.01, loss=wrapper.loss)
    return training.predict(s.model, s.x).cpu()


def ensemble(s):
    features.train_ensemble([s.model, s.other], s.data, steps=10, optimizer="sgd", lr=0.01)
    return training.predict(s.other, s.x).cpu()


def adam_step(s):
    adam = torch.optim.Adam(s.model.parameters(), eps=1e-3)
    cross_entropy(probing.run(s.model, s.x), Y.to(s.device)).backward()
    adam.step()
    diagonal = gradients.adam_diagonal(s.model, adam)
    scaled = gradients.gradient_bias(s.model, cross_entropy, *s.halves, preconditioner=diagonal)
    return [gradients.step_bias(s.model, cross_entropy, *s.halves, rule=adam).gap, scaled.gap]


def tracked(s):
    chosen = [name for name in tracking.INSTRUMENTS if name != "partition" or not s.at]
    tracker = tracking.Tracker(s.model, s.data, chosen, steps=1, test=s.halves[1])
    s.fitted()
    tracker.step()
    return tracker.result["geometry"].eigenvalue


FOR_ALL = {
    "average_geometry": lambda s: geometry.average_geometry(s.factory, s.shape, **s.population).G,
    "top_directions": lambda s: (
        geometry.top_directions(s.factory, s.shape, 1, **s.population).eigenvalue
    ),
    "geometry_evolution": lambda s: (
        geometry.geometry_evolution(s.factory, s.x, **s.population).delta
    ),
    "geometry_at": lambda s: geometry.geometry_at(s.model, s.shape, at=s.at).G,
    "compare_layers": lambda s: guidance.compare_layers(s.model, s.other, s.x).similarity,
    **{f"guidance by {metric}": guided(metric) for metric in guidance.METRICS},
    "distillation": lambda s: wrapped(s, guidance.Distillation(s.model, s.other)),
    "layer_dimensions": lambda s: guidance.layer_dimensions(s.model, s.x).effective_rank,
    "tensor_of_models": lambda s: (
        features.tensor_of_models([s.model, s.other], s.data, k=2, corr_threshold=0.5).soft_overlap
    ),
    "train_ensemble": ensemble,
    "gradient_bias": lambda s: gradients.gradient_bias(s.model, cross_entropy, *s.halves).products,
    "step_bias": adam_step,
    "tracker": tracked,
    "rank_architectures": lambda s: (
        forecast.rank_architectures({"": s.factory}, s.data, device=s.device).score
    ),
}
# These count, so rounding may move a few.
COUNTING = {
    "estimate_accuracy": lambda s: (
        1 + forecast.estimate_accuracy([s.model, s.other], s.data, s.x).labelled_accuracy
    ),
    "local_complexity": lambda s: partition.local_complexity(
        s.model, s.x, radius=1, at=s.at
    ).crossings.sum("example"),
    "deformation": lambda s: partition.deformation(s.model, s.x, radius=1, at=s.at).diameter,
}
FOR_IMAGES = {
    "class_visibility": lambda s: (
        geometry.class_visibility(s.factory, *s.data, k=2, n_models=8, device=s.device).response
    ),
    "complexity_map": lambda s: partition.complexity_map(
        s.model, *s.x[:3], resolution=4
    ).crossings.sum(),
    "linear_probes": lambda s: guidance.linear_probes(s.model, s.data, s.data).accuracy,
    "pgd_accuracy": lambda s: (
        1 + partition.pgd_accuracy(s.model, s.data, epsilon=1e-3, steps=2, bounds=None).accuracy
    ),
    "align_on_noise": lambda s: (
        guidance.align_on_noise(guidance.Guidance(s.model, s.other), s.x, steps=1).similarity
    ),
}
FOR_MLP = {
    "slice_partition": lambda s: np.sort(
        partition.slice_partition(s.model, *s.x[:3], predictions=True, maps=True).area
    ),
    "count_regions": lambda s: partition.count_regions(s.model, s.x, radius=1).regions,
    "boundary_points": lambda s: partition.boundary_points(s.model, 90 * (s.x - s.x.mean(0))).cpu(),
}
INSTRUMENTS = FOR_ALL | COUNTING | FOR_IMAGES | FOR_MLP
CASES = [(instrument, name) for instrument in FOR_ALL for name in MODELS]
CASES += [(instrument, name) for instrument in COUNTING for name in MODELS if name != "lstm"]
CASES += [(instrument, name) for instrument in FOR_IMAGES for name in MODELS[:3]]
CASES += [(instrument, "mlp") for instrument in FOR_MLP]


def measured(instrument, name, device):
    return np.asarray(INSTRUMENTS[instrument](Subject(name, torch.device(device))), float)
