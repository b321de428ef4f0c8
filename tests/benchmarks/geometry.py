"""The floor of G includes building the models, as any method must that cannot replay them."""

from functools import partial
from itertools import chain, count, pairwise

import torch
from torch import nn
from torch.func import functional_call, grad, jacrev

from analysis import geometry, models
from tests.benchmarks.timing import SHAPE, Case, build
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


def summed(make_model, shape, n_models, n_probes, device, together):
    """Each model's gradients, and their products `together` or model by model."""
    total, rows = 0, []
    for _ in range(n_models):
        probes = (1e-3 * torch.randn(n_probes, *shape, device=device)).requires_grad_()
        output = make_model().to(device).eval()(probes)[:, 0].sum()
        rows.append(torch.autograd.grad(output, probes)[0].flatten(1))
        if not together:
            total = rows[0].T @ rows.pop() + total
    if together:
        total = (g := torch.cat(rows)).T @ g
    return total.to("cpu" if device.type == "mps" else device).double()


def one_by_one(*arguments, **options):
    torch.linalg.eigh(summed(*arguments, **options))


def dense_g(name, make_model, shape, n_models, n_probes, device):
    options = {"n_models": n_models, "n_probes": n_probes, "device": device}
    loop = partial(one_by_one, make_model, shape, n_models, device=device)
    return Case(
        f"G, {name}, {n_models:,} models",
        partial(geometry.average_geometry, make_model, shape, replay=True, **options),
        partial(loop, n_probes, together=True),
        "The authors' recipe",
        [partial(loop, 128, together=False)],
    )


def at_equal_error(n_models, output, device):
    """LeNet's G to about 10% of its closed form, against the authors' time to the same error.

    That would take minutes. A squared error falls as 1 / time, so a shorter run of theirs gives it.
    """
    shape, exact, found = (1, 32, 32), lenet_geometry(), {}

    def ours():
        options = {"n_models": n_models, "output": output, "device": device}
        found["ours"] = geometry.average_geometry(lenet, shape, replay=True, **options).G

    def theirs():
        found["theirs"] = summed(lenet, shape, 500, 128, device, together=False).cpu() / (500 * 128)

    def scale():
        return (relative_error(found["theirs"], exact) / relative_error(found["ours"], exact)) ** 2

    label = f"G at equal error, LeNet at 1×32×32, {n_models:,} models, `output={output}`"
    return Case(label, ours, None, "The authors' recipe", [theirs], scale)


def evolution(n_models, device):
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
        settings = {"n_models": n_models, "n_probes": 1, "sigma": 0, "device": device}
        return geometry.geometry_evolution(numbered(small_cnn), x, **settings).delta

    return ours, explicit


def cases(device):
    for name, usual in [("mlp", 200), ("cnn", 200), ("resnet18", 2)]:
        for n_models in (usual, 10 * usual):
            yield dense_g(name, partial(build, name), SHAPE, n_models, 8, device)
    yield at_equal_error(12_000, 0, device)
    yield at_equal_error(6000, (0, 1), device)
    assert relative_error(*(function() for function in evolution(9, device))) < 1e-3
    ours, explicit = evolution(128, device)
    yield Case("Δ, cnn at 1×16×16, 128 models", ours, None, "Explicit mixed Hessian", [explicit])
    top = partial(geometry.top_directions, five_stage_cnn, (3, 224, 224), 30, device=device)
    yield Case("Top 30 directions, a CNN at 3×224×224, 300 models", partial(top, n_models=300))
