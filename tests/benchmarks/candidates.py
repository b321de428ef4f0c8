"""A pool of architectures for images: ordinary ones, and some that are deep, thin or blind."""

import random
from functools import partial

from torch import nn

from analysis import models


def blurred(side, shape, outputs):
    """It sees only the means of `side` × `side` squares."""
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(side), models.build("mlp", (shape[0], side, side), outputs)
    )


def pool(shape, outputs, seed):
    draw, build = random.Random(seed), partial(models.build, input_shape=shape, outputs=outputs)
    found = models.family(shape, outputs, 18, sizes=(4000, 15_000), seed=seed)
    for i in range(4):
        depth, is_normalised = draw.randint(12, 30), i % 2 == 1
        found[f"deep{i}"] = partial(build, "mlp", depth=depth, width=48, normalised=is_normalised)
        found[f"thin{i}"] = partial(build, "mlp", depth=draw.randint(1, 3), width=2 + 2 * i)
        found[f"blind{i}"] = partial(blurred, 1 + i, shape, outputs)
    return found
