"""The private names of torch that the package needs. No other module uses one.

Each has a test in tests/probing/test_torch_internals.py, which tells if a new torch has moved it.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree, checkpoint
from torch.utils.data import DataLoader

BatchNorm = nn.modules.batchnorm._BatchNorm
BatchOrInstanceNorm = nn.modules.batchnorm._NormBase
Convolution = nn.modules.conv._ConvNd
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
COMPILED_PREFIX = "_orig_mod."  # In the state dict of a compiled model.


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees each operation of torch's kernels, without importing the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def may_be_compiled() -> bool:
    return "torch._dynamo" in sys.modules  # Importing it to find out would take seconds.


def is_exported(module: nn.Module) -> bool:
    return isinstance(module, torch.fx.GraphModule) and any(
        isinstance(node.target, torch._ops.OpOverload) for node in module.graph.nodes
    )


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper of `torch.compile` or of Lightning Fabric."""
    return module._modules.get("_orig_mod", module._modules.get("_original_module"))


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, this lists a layer that is used twice under both of its names."""
    return module._modules


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold its own parameters and its own buffers. An entry may be None."""
    return module._parameters, module._buffers


def has_hooks(module: nn.Module) -> bool:
    """On either pass through the module, or on the gradients of its own weights."""
    weights = filter(torch.is_tensor, module._parameters.values())
    on_weights = any(w._backward_hooks or w._post_accumulate_grad_hooks for w in weights)
    backward = module._backward_hooks or module._backward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or backward or on_weights)


def forward_hooks(module: nn.Module) -> Collection[Callable[..., Any]]:
    return module._forward_hooks.values()


def resetter(module: nn.Module) -> Callable[[], None] | None:
    """The method that draws its weights anew. That of an attention layer is private."""
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


@contextmanager
def without_checkpointing() -> Iterator[None]:
    """Run checkpointed layers as plain ones. torch has no switch for it."""
    with (
        patch.object(checkpoint, "_checkpoint_hook", lambda *_, **__: nullcontext()),
        patch.object(checkpoint.CheckpointFunction, "apply", lambda run, _, *args: run(*args)),
    ):
        yield


@contextmanager
def with_new_workers(loader: DataLoader[Any]) -> Iterator[None]:
    """Set aside the loader's persistent workers, which would keep the seeds of another pass."""
    with patch.object(loader, "_iterator", None):
        yield
