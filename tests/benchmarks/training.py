"""The floor of a training step is its matrix products: one forward and two back for each layer."""

from functools import partial
from itertools import cycle, islice

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from analysis import lockstep, models, probing, training
from tests.benchmarks.timing import Case


def products(model, x):
    """Each weighted layer's own product on what it receives, and the two of its gradients."""
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    calls = []

    def note(layer, args, output):
        given, weight, slope = (t.detach().clone() for t in (args[0], layer.weight, output))
        if isinstance(layer, nn.Linear):
            calls.extend([partial(torch.mm, given, weight.T), partial(torch.mm, slope.T, given)])
            calls.extend([partial(torch.mm, slope, weight)] * args[0].requires_grad)
            return
        given, slope = (t.clone(memory_format=torch.channels_last) for t in (given, slope))
        shape = layer.stride, layer.padding, layer.dilation, False, (0, 0), 1
        wanted = args[0].requires_grad, True, False
        calls.append(partial(torch.convolution, given, weight, None, *shape))
        backward = torch.ops.aten.convolution_backward
        calls.append(partial(backward, slope, given, weight, None, *shape, wanted))

    hooks = [layer.register_forward_hook(note) for layer in layers.values()]
    probing.run(model, x)
    for hook in hooks:
        hook.remove()
    return calls


def case(name, steps, size, device, **design):
    model = models.build(name, (1, 14, 14), 10, device=device, **design)
    x, y = torch.randn(1000, 1, 14, 14, device=device), torch.randint(10, (1000,), device=device)
    calls = products(model, x[:size])

    def floor():
        for call in islice(cycle(calls), steps * len(calls)):
            call()

    def plain():
        optimizer = torch.optim.Adam(model.parameters(), 1e-5)
        for rows in torch.randint(len(x), (steps, size), device=device):
            optimizer.zero_grad()
            cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()

    ours = partial(training.train, model, (x, y), steps=steps, batch_size=size, lr=1e-5)
    label = f"Training, {name} at 1×14×14, {steps} steps of {size}"
    return Case(label, ours, floor, "A plain loop", [plain])


def repeats(name, count, steps, size, device, **design):
    """The floor is one batched product for all repeats, where a single network has one."""
    members = [models.build(name, (1, 14, 14), 10, device=device, **design) for _ in range(count)]
    x, y = torch.randn(1000, 1, 14, 14, device=device), torch.randint(10, (1000,), device=device)
    calls = [
        partial(torch.bmm, *(torch.stack([matrix] * count) for matrix in call.args))
        for call in products(members[0], x[:size])
    ]
    budget = {"steps": steps, "batch_size": size, "lr": 1e-5}
    tasks = [partial(training.train, m, (x, y), seed=i, **budget) for i, m in enumerate(members)]

    def floor():
        for call in islice(cycle(calls), steps * len(calls)):
            call()

    def one_by_one():
        for task in tasks:
            task()

    label = f"Training {count} repeats of {name} as a stack, {steps} steps of {size}"
    return Case(label, partial(lockstep.run, tasks, device), floor, "One by one", [one_by_one])


def cases(device):
    yield repeats("mlp", 5, 500, 100, device, width=64, depth=4)
    yield repeats("deep_fcn", 5, 50, 64, device)
    yield case("mlp", 500, 100, device, width=64, depth=4)
    yield case("deep_fcn", 50, 64, device)
    yield case("cnn", 100, 64, device)
    yield case("resnet", 30, 64, device)
