import copy
from functools import partial

import pytest
import torch
from numpy.testing import assert_allclose
from torch import optim
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from analysis import gradients, models

X, Y = torch.linspace(0, 500, 100).sin().reshape(25, 4).double(), torch.arange(25) % 3
TRAIN, TEST = (X[:15], Y[:15]), (X[15:], Y[15:])


def trained(make_optimizer):
    model = models.build("mlp", (4,), 3, width=5, depth=1, device="cpu").double()
    optimizer = make_optimizer(model.parameters())
    for _ in range(3):
        step(model, optimizer, *TRAIN)
    return model, optimizer


def step(model, optimizer, x, y):
    before = parameters_to_vector(model.parameters())
    optimizer.zero_grad()
    cross_entropy(model(x), y).backward()
    optimizer.step()
    return (before - parameters_to_vector(model.parameters())).detach()


def gradient(model, x, y):
    return parameters_to_vector(torch.autograd.grad(cross_entropy(model(x), y), model.parameters()))


def uddrs(model, directions, part=slice(None)):
    a, b = gradient(model, *TRAIN)[part], gradient(model, *TEST)[part]
    return [(b @ u[part] / (a @ u[part]).abs()).item() for u in directions]


@pytest.mark.parametrize(
    "make_optimizer",
    [
        partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
        partial(optim.Adam, lr=0.01, fused=True),
        partial(optim.AdamW, lr=0.01, weight_decay=0.3),
        partial(optim.RMSprop, lr=0.01),
        partial(optim.Adafactor, lr=0.01),
    ],
)
def test_an_optimisers_step_is_the_one_it_would_take_and_leaves_it_as_it_was(make_optimizer):
    model, optimizer = trained(make_optimizer)
    optim.lr_scheduler.StepLR(optimizer, 5)  # It wraps the optimiser's step.
    taken = [step(*copy.deepcopy((model, optimizer)), *data) for data in (TRAIN, (X, Y))]

    def state():
        return model.state_dict(), optimizer.state_dict()["state"], model.head.weight.grad

    before = copy.deepcopy(state())
    result = gradients.step_bias(model, cross_entropy, TRAIN, TEST, rule=optimizer, test_share=0.4)
    along_train, along_all = uddrs(model, taken)
    assert_allclose([result.uddr_train, result.gap], [along_train, along_all - along_train])
    assert_allclose(result.layer_uddr_all.sel(layer="dense1"), uddrs(model, taken, slice(25))[1])
    assert_close(state(), before, rtol=0, atol=0)


def test_a_tiny_float32_step_keeps_its_direction():
    model = trained(optim.Adam)[0].float()
    plain = gradients.gradient_bias(model, cross_entropy, TRAIN, TEST)
    for rule in (None, optim.SGD(model.parameters(), lr=1e-8)):
        stepped = gradients.step_bias(model, cross_entropy, TRAIN, TEST, rule=rule)
        assert_allclose(stepped.layer_gap, plain.layer_gap, rtol=1e-4)


def test_a_rule_on_minibatches_is_scored_on_all_the_data():
    model, few = trained(optim.Adam)[0], ((X[:3], Y[:3]), (X[15:17], Y[15:17]))
    rows = [0, 1, 2, 15, 16]
    signs = [gradient(model, *few[0]).sign(), gradient(model, X[rows], Y[rows]).sign()]
    options = {"rule": lambda g: {name: g[name].sign() for name in g}, "test_share": 0.4}
    result = gradients.step_bias(model, cross_entropy, TRAIN, TEST, batches=few, **options)
    assert_allclose([result.uddr_train, result.uddr_all], uddrs(model, signs))


def test_adams_diagonal_is_the_scale_of_its_last_step():
    model, adam = trained(partial(optim.Adam, lr=0.5, betas=(0.0, 0.9)))
    slope = gradient(model, *TRAIN)
    taken = step(model, adam, *TRAIN)
    assert_close(
        taken, 0.5 * slope * parameters_to_vector(gradients.adam_diagonal(model, adam).values())
    )


def test_an_unusable_optimiser_is_refused():
    (model, sgd), (_, strange) = trained(optim.SGD), trained(optim.Adam)
    with pytest.raises(ValueError, match="needs an Adam"):
        gradients.adam_diagonal(model, sgd)
    for rule, message in [
        (strange, "none of this model's"),
        (optim.LBFGS(model.parameters()), "BFGS"),
    ]:
        with pytest.raises(ValueError, match=message):
            gradients.step_bias(model, cross_entropy, TRAIN, TEST, rule=rule)
