"""Copy a model that is in the middle of its work."""

import copy

from torch import nn

from analysis import probing


def frozen_copy(model: nn.Module) -> nn.Module:
    """A deep copy. Torch refuses one if a layer holds a normalised weight or a past activation."""
    kept = probing.tensors_in([[*vars(module).values()] for module in model.modules()])
    return copy.deepcopy(model, {id(t): t.detach().clone() for t in kept if not t.is_leaf})
