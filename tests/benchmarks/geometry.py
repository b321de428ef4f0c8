"""Speed of the geometry instruments, each as a ratio to a plain baseline in the same run.

python -m tests.benchmarks.geometry [THREADS]
"""

import warnings
from itertools import chain, count, pairwise

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev

from analysis import geometry, models
from tests.benchmarks.timing import peak_gigabytes, set_up, timed
from tests.geometry.closed_forms import lenet, lenet_geometry, relative_error


def numbered(make_model):
    """A factory whose nth model is always the same, so that both sides measure equal models."""
    seeds = count()

    def make():
        torch.default_generator.manual_seed(next(seeds))
        return make_model()

    return make


def small_cnn():
    return models.build("cnn", (1, 16, 16), 2, device="cpu")


def five_stage_cnn():
    stages = [
        (nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2))
        for before, after in pairwise([3, 6, 16, 16, 32, 32])
    ]
    return nn.Sequential(*chain(*stages), nn.Flatten(), nn.Linear(32 * 7 * 7, 2))


def top_directions_at_image_net_size(n_models=1500):
    result, seconds = timed(
        lambda: geometry.top_directions(
            five_stage_cnn, (3, 224, 224), 30, n_models=n_models, device="cpu"
        )
    )
    print(
        f"Top 30 at 3x224x224, {n_models} models: {seconds:.1f} s, peak {peak_gigabytes():.2f} GB, "
        f"{result.captured:.1%} of held-out energy"
    )


def dense_g(n_models=4096):
    def recipe():
        """128 probes and one D × D update for each model."""
        make, total = numbered(lenet), torch.zeros(1024, 1024)
        for _ in range(n_models):
            probes = (1e-3 * torch.randn(128, 1, 32, 32)).requires_grad_()
            g = torch.autograd.grad(make().eval()(probes)[:, 0].sum(), probes)[0].flatten(1)
            total.addmm_(g.T, g)
        torch.linalg.eigh(total.double())  # Ours includes the spectrum too.
        return total.numpy() / (128 * n_models)

    def ours():
        return geometry.average_geometry(
            numbered(lenet), (1, 32, 32), n_models=n_models, device="cpu"
        ).G

    (theirs, slow), (g, fast) = timed(recipe), timed(ours, 3)
    errors = [relative_error(estimate, lenet_geometry()) for estimate in (theirs, g)]
    handicap = max(1, (errors[1] / errors[0]) ** 2)  # Squared error falls as 1 / n_models.
    floor = timed(lambda: all(lenet() for _ in range(n_models)))[1]
    print(
        f"G of LeNet, {n_models} models: recipe {slow:.1f} s (error {errors[0]:.3f}), "
        f"ours {fast:.2f} s (error {errors[1]:.3f}), "
        f"{slow / fast / handicap:.1f} times as fast at equal error; "
        f"building the models alone takes {floor:.2f} s"
    )


def evolution(n_models=256):
    x, probe = torch.randn(32, 1, 16, 16), torch.zeros(1, 1, 16, 16)

    def explicit():
        """Form ∂²f/∂x∂θ in full, then multiply it by θ̇."""
        make, total = numbered(small_cnn), torch.zeros(256, 256)
        for _ in range(n_models):
            model = make()
            weights = {name: p.detach() for name, p in model.named_parameters()}

            def f(weights, inputs, model=model):
                return functional_call(model, weights, inputs)[:, 0]

            def input_gradient(weights, f=f):
                return grad(lambda point: f(weights, point).sum())(probe).flatten()

            slopes = grad(lambda weights, f=f: f(weights, x).square().sum() / 2)(weights)
            mixed = jacrev(input_gradient)(weights)
            g_dot = -sum(mixed[name].flatten(1) @ slopes[name].flatten() for name in weights)
            total += g_dot.outer(input_gradient(weights))
        return (total + total.T).numpy() / n_models

    def ours():
        settings = {"n_models": n_models, "n_probes": 1, "sigma": 0, "device": "cpu"}
        warnings.filterwarnings("ignore", "Δ is mostly noise")  # Both sides share that noise.
        return geometry.geometry_evolution(numbered(small_cnn), x, **settings).delta

    (theirs, slow), (delta, fast) = timed(explicit, 2), timed(ours, 3)
    np.testing.assert_array_less(relative_error(delta, theirs), 1e-3)
    print(
        f"Δ of the small CNN, {n_models} models: explicit mixed Hessian {slow:.1f} s, "
        f"ours {fast:.2f} s, {slow / fast:.1f} times as fast"
    )


if __name__ == "__main__":
    set_up()
    top_directions_at_image_net_size()  # First, so that the process's peak memory is its own.
    dense_g()
    evolution()
