"""The floors are the models' passes and one Gram matrix for each layer, with its gradient."""

import copy
import io
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from importlib.util import find_spec
from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from analysis import guidance, models
from analysis.guidance import similarity
from tests.benchmarks.timing import Case, build, examples


def eight_stages():
    """Sixteen layers to read: eight convolutions and their ReLUs."""
    stages = [
        (nn.Conv2d(before, after, 3, 1 + (before != after), padding=1), nn.ReLU())
        for before, after in pairwise([3, 16, 16, 16, 32, 32, 32, 64, 64])
    ]
    for convolution, _ in stages:  # Under torch's own initialisation the peer rounds to NaN.
        nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(*(layer for stage in stages for layer in stage))


def hsic(x, y):
    centring = torch.eye(len(x), device=x.device) - 1 / len(x)
    return (centring @ (x @ x.T) @ centring * (centring @ (y @ y.T) @ centring)).sum()


def textbook_cka(x, y):
    return hsic(x, y) / (hsic(x, x) * hsic(y, y)).sqrt()


@contextmanager
def outputs_of(model, layers):
    found = {}
    hooks = [
        model.get_submodule(name).register_forward_hook(
            lambda module, args, output, name=name: found.update({name: output.flatten(1)})
        )
        for name in {*layers}
    ]
    yield found
    for hook in hooks:
        hook.remove()


def layer_matrix(name, a, b, x, batch_size, layers=None):
    layers = layers or guidance.tapped_layers(a, x[:5])

    @torch.no_grad()
    def floor():
        for batch in x.split(batch_size):
            grams = []
            for model in (a.eval(), b.eval()):
                with outputs_of(model, layers) as found:
                    model(batch)
                grams.append(torch.stack([rows @ rows.T for rows in found.values()]).flatten(1))
            grams[0] @ grams[1].T

    @torch.no_grad()
    def peer():
        from torch_cka import CKA

        twins = copy.deepcopy([a, b])  # It leaves its hooks in its models.
        with redirect_stderr(io.StringIO()):
            loader = DataLoader(TensorDataset(x), batch_size)
            with suppress(AssertionError):  # Having done the work, it may find a NaN of its own.
                CKA(*twins, "a", "b", layers, layers, x.device).compare(loader)

    ours = partial(
        guidance.compare_layers, a, b, x, layers_a=layers, layers_b=layers, batch_size=batch_size
    )
    label = f"Layer matrix, {name}, {len(x):,} examples by {batch_size}"
    return Case(label, ours, floor, "torch-cka", [peer] if find_spec("torch_cka") else [])


def loss(n, p, q, n_pairs, device):
    targets = [torch.randn(n, p, requires_grad=True, device=device) for _ in range(n_pairs)]
    guides = [torch.randn(n, q, device=device) for _ in range(n_pairs)]
    cka = similarity.as_metric("cka")

    def ours():
        theirs = [cka.reduce(rows) for rows in guides]
        values = cka.compare([cka.hold(rows) for rows in targets], theirs)
        return torch.autograd.grad((1 - values).sum(), targets)

    def textbook():
        penalty = sum(1 - textbook_cka(x, y) for x, y in zip(targets, guides, strict=True))
        return torch.autograd.grad(penalty, targets)

    torch.testing.assert_close(ours(), textbook(), rtol=1e-3, atol=1e-7)
    label = f"CKA and its gradient, {n_pairs} pairs of {n} × {p:,} and {n} × {q:,}"
    return Case(label, ours, None, "Textbook CKA", [textbook])


def step(name, target, guide, x, y):
    optimizer = torch.optim.Adam(target.parameters(), fused=True)
    guided = guidance.Guidance(target, guide.eval(), safeguard=False)
    pairs = guidance.layer_pairs(target, guide, x)

    def update(forward):
        output, penalty = forward(x)
        optimizer.zero_grad()
        (cross_entropy(output, y) + penalty).backward()
        optimizer.step()

    def by_hand(similarity, x):
        with torch.no_grad(), outputs_of(guide, [g for g, _ in pairs]) as theirs:
            guide(x)
        with outputs_of(target, [t for _, t in pairs]) as ours:
            output = target(x)
        return output, -sum(similarity(ours[t], theirs[g]) for g, t in pairs)

    def bare(ours, theirs):
        """One product for each side, and one in the backward pass."""
        return 1e-12 * ((ours @ ours.detach().T) * (theirs @ theirs.T)).sum()

    floor, textbook = (partial(update, partial(by_hand, f)) for f in (bare, textbook_cka))
    label = f"Guided step, {name}, batch of {len(x)}"
    return Case(label, partial(update, guided), floor, "Textbook CKA", [textbook])


def cases(device):
    for name, usual, batch_size in [("mlp", 1024, 256), ("cnn", 512, 256), ("resnet18", 32, 32)]:
        for n in (usual, 10 * usual):
            twins = build(name, device), build(name, device)
            yield layer_matrix(name, *twins, examples(n, device)[0], batch_size)
    x, layers = torch.randn(512, 3, 32, 32, device=device), [*map(str, range(16))]
    for batch_size in (64, 256):
        twins = eight_stages().to(device), eight_stages().to(device)
        yield layer_matrix("16 layers at 3×32×32", *twins, x, batch_size, layers)
    yield loss(64, 64, 1024, 10, device)
    yield loss(256, 1024, 8192, 4, device)
    for name, usual in [("mlp", 64), ("cnn", 64), ("resnet18", 8)]:
        for n in (usual, 10 * usual):
            yield step(name, build(name, device), build(name, device), *examples(n, device))
    pair = (models.build(name, (3, 16, 16), 10, device=device) for name in ("deep_fcn", "resnet"))
    yield step("deep_fcn under resnet", *pair, *examples(64, device))
