"""The tensor's floor is each model's pass, covariance, eigenvectors and scores, and one product."""

from functools import partial

import torch

from analysis import features, models
from tests.benchmarks.timing import Case, build, examples


def by_covariance(h, k):
    h = h - h.mean(0)
    gram = h @ h.T if (wide := len(h) < h.shape[1]) else h.T @ h
    axes = torch.linalg.eigh(gram.cpu()).eigenvectors[:, -k:].to(h.device)
    return axes if wide else h @ axes


def by_svd(h, k):
    return torch.linalg.svd(h - h.mean(0), full_matrices=False).U[:, :k]


def tensor(name, members, x, k):
    @torch.no_grad()
    def correlations(scores_of):
        hidden = (torch.cat([m[:-1](batch) for batch in x.split(1024)]) for m in members)
        scores = torch.cat([scores_of(h, k) for h in hidden], dim=1)
        return scores.T @ scores

    return Case(
        f"Interaction tensor, {len(members)} × {name}, {len(x):,} examples",
        partial(features.tensor_of_models, members, x, k=k, corr_percentile=90),
        partial(correlations, by_covariance),
        "An SVD for each, up to the correlations",
        [partial(correlations, by_svd)],
    )


def ensemble(width, device):
    members = [models.build("mlp", (196,), 10, width=width, device=device) for _ in range(20)]
    data = torch.randn(40_000, 196), torch.randint(10, (40_000,))
    train = partial(features.train_ensemble, members, data, steps=100, optimizer="sgd", lr=0.01)
    label = f"Training 20 MLPs of width {width}, 100 steps"
    return Case(label, train, None, "One by one", [partial(train, stacked=False)])


def cases(device):
    for name, count, usual, k in [
        ("mlp", 20, 2000, 50),
        ("cnn", 20, 1000, 20),
        ("resnet18", 2, 64, 20),
    ]:
        members = [build(name, device).eval() for _ in range(count)]
        for n in (usual, 10 * usual):
            yield tensor(name, members, examples(n, device)[0], k)
    yield from (ensemble(width, device) for width in (32, 128))
