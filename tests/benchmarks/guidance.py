"""Speed of the guidance instruments, against a peer or a plain baseline in the same run.

python -m tests.benchmarks.guidance [THREADS]

The layer matrix is compared with torch-cka if that is installed: pip install torch-cka
"""

import contextlib
import io
import warnings
from functools import partial
from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from analysis import guidance, models
from analysis.guidance import metrics
from analysis.runtime import seeded
from tests.benchmarks.timing import race, set_up


def eight_stages():
    """Sixteen layers to read: eight convolutions and their ReLUs."""
    stages = [
        (nn.Conv2d(before, after, 3, 1 + (before != after), padding=1), nn.ReLU())
        for before, after in pairwise([3, 16, 16, 16, 32, 32, 32, 64, 64])
    ]
    for convolution, _ in stages:  # Under torch's own initialisation the peer rounds to NaN.
        nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(*(layer for stage in stages for layer in stage))


def layer_matrix(batch_size):
    try:
        from torch_cka import CKA
    except ImportError:
        print("Layer matrix: skipped, since torch-cka is not installed")
        return
    names, x = [str(i) for i in range(16)], torch.randn(512, 3, 32, 32)
    loader = DataLoader(TensorDataset(x), batch_size)
    a, b, their_a, their_b = (eight_stages() for _ in range(4))
    for ours, theirs in [(a, their_a), (b, their_b)]:  # The peer leaves its hooks in its models.
        theirs.load_state_dict(ours.state_dict())
    peer = CKA(their_a, their_b, "a", "b", names, names)

    @torch.no_grad()
    def theirs():
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            peer.compare(loader)

    layers = {"layers_a": names, "layers_b": names}
    ours = partial(guidance.compare_layers, a, b, loader, **layers, batch_size=batch_size)
    times = race({"ours": ours, "theirs": theirs}, rounds=5)
    found = ours().similarity
    rounded = abs(found - peer.export()["CKA"].numpy()).max().item()
    # The peer does not centre its features, so it needs float64 to serve as a reference.
    loader = DataLoader(TensorDataset(x.double()), batch_size)
    their_a.double(), their_b.double()
    torch.set_default_dtype(torch.float64)
    theirs()
    torch.set_default_dtype(torch.float32)
    exact = abs(found - peer.export()["CKA"].numpy()).max().item()
    print(
        f"16 x 16 layers, 512 images in batches of {batch_size}: torch-cka "
        f"{times['theirs']:.3f} s, ours {times['ours']:.3f} s, "
        f"{times['theirs'] / times['ours']:.1f} times as fast; values within {exact:.0e} of its "
        f"float64 ones, and {rounded:.0e} of its float32 ones"
    )


def hsic(x, y):
    centring = torch.eye(len(x)) - 1 / len(x)
    return (centring @ (x @ x.T) @ centring * (centring @ (y @ y.T) @ centring)).sum()


def textbook_cka(x, y):
    return hsic(x, y) / (hsic(x, x) * hsic(y, y)).sqrt()


def thrifty_cka(x, y):
    """Centring matrices still, but each Gram matrix formed once."""
    centring = torch.eye(len(x)) - 1 / len(x)
    k, m = (centring @ (side @ side.T) @ centring for side in (x, y))
    return (k * m).sum() / (k.norm() * m.norm())


def loss(n, p, q, n_pairs):
    targets = [torch.randn(n, p, requires_grad=True) for _ in range(n_pairs)]
    guides = [torch.randn(n, q) for _ in range(n_pairs)]
    cka = metrics.resolve("cka")

    def ours():
        theirs = cka.gather([cka.reduce(rows) for rows in guides])
        values = cka.compare([cka.hold(rows) for rows in targets], theirs)
        return torch.autograd.grad((1 - values).sum(), targets)

    def by(formula):
        penalty = sum(1 - formula(x, y) for x, y in zip(targets, guides, strict=True))
        return torch.autograd.grad(penalty, targets)

    torch.testing.assert_close(ours(), by(textbook_cka), rtol=1e-3, atol=1e-7)
    rivals = {"textbook": partial(by, textbook_cka), "thrifty": partial(by, thrifty_cka)}
    times = race({"ours": ours, **rivals}, rounds=20)
    print(
        f"Loss and gradient, {n_pairs} pairs of {n} x {p} and {n} x {q}: textbook "
        f"{1e3 * times['textbook']:.1f} ms, ours {1e3 * times['ours']:.1f} ms, "
        f"{times['textbook'] / times['ours']:.1f} times as fast, and "
        f"{times['thrifty'] / times['ours']:.1f} against Gram matrices formed once"
    )


def step(target_name, guide_name, shape, rounds, fused=False):
    target, guide = (
        models.build(m, shape[1:], 10, device="cpu") for m in (target_name, guide_name)
    )
    guide.eval()
    x, y = torch.randn(shape), torch.randint(10, shape[:1])
    optimizer = torch.optim.Adam(target.parameters(), fused=fused or None)

    def update(forward):
        output, penalty = forward(x)
        optimizer.zero_grad()
        (cross_entropy(output, y) + penalty).backward()
        optimizer.step()

    def unguided():
        update(lambda x: (target(x), 0))

    def floor():
        with torch.no_grad():
            guide(x)
        unguided()

    guided, cached = (guidance.Guidance(target, guide, cache=cache) for cache in (False, True))
    rivals = {"guided": partial(update, guided), "cached": partial(update, cached)}
    ms = {
        k: 1e3 * t for k, t in race({"plain": unguided, "floor": floor, **rivals}, rounds).items()
    }
    print(
        f"Step of {target_name} under {guide_name}, batch {shape}, {'fused ' * fused}Adam: "
        f"unguided {ms['plain']:.1f} ms, "
        f"with the guide's forward pass {ms['floor']:.1f} ms, guided {ms['guided']:.1f} ms "
        f"({ms['guided'] / ms['floor']:.2f} times that), cached {ms['cached']:.1f} ms"
    )


if __name__ == "__main__":
    set_up()
    with seeded(0):
        layer_matrix(64)
        layer_matrix(256)
        loss(64, 64, 1024, 10)
        loss(256, 1024, 8192, 4)
        for fused in (False, True):
            step("deep_fcn", "resnet", (64, 1, 14, 14), rounds=60, fused=fused)
            step("plain_cnn", "resnet", (64, 1, 14, 14), rounds=60, fused=fused)
        step("imagenet_plain50", "imagenet_resnet50", (32, 3, 64, 64), rounds=3)
