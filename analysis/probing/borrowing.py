"""Borrow a model for a measurement and give it back unchanged, also after an error."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from analysis.probing.calling import placement
from analysis.runtime import random_state_kept


def unwrap(model: nn.Module, *, keep_distributed: bool = False) -> nn.Module:
    """The model inside compiled and data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    parallel = nn.DataParallel if keep_distributed else (nn.DataParallel, DistributedDataParallel)
    inner = model.module if isinstance(model, parallel) else model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner, keep_distributed=keep_distributed)


@contextmanager
def borrowed(
    model: nn.Module,
    *,
    grad: bool = False,
    precision: torch.dtype | None = torch.float32,
    device: torch.device | None = None,
    batch_statistics: bool = False,
) -> Iterator[nn.Module]:
    """Yield the unwrapped model in evaluation mode, with gradients on or off as `grad` says.

    Tensors coarser than `precision`, or away from `device`, are stood in for by converted copies,
    and autocast and TF32 are off. With `precision=None` the arithmetic stays as the caller has it.
    With `batch_statistics`, batch norm alone runs in training mode.
    """
    model = unwrap(model)
    refuse_opaque(model)
    _refuse_unsteady(model, batch_statistics)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(eager())
        for module in model.modules():
            # Not .eval(): some modules override it to change their weights.
            _set(stack, module, "training", batch_statistics and isinstance(module, _BatchNorm))
        _swap_in_stand_ins(stack, model, precision, device)
        device = placement(model)[0]
        stack.enter_context(random_state_kept(device))
        if precision is not None and torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if precision is not None and device.type == "cuda":
            cudnn: Any = torch.backends.cudnn
            for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
                _set(stack, backend, "fp32_precision", "ieee")
        if grad and any(isinstance(module, nn.RNNBase) for module in model.modules()):
            _set(stack, torch.backends.cudnn, "enabled", False)  # It has no backward in eval mode.
        yield model


@contextmanager
def eager() -> Iterator[None]:
    """Run compiled parts and fused attention step by step, so that hooks see them."""
    compiling = "torch._dynamo" in sys.modules  # Importing it takes seconds.
    stance: AbstractContextManager[Any] = (
        torch.compiler.set_stance("force_eager") if compiling else nullcontext()
    )
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with stance:
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def _set(stack: ExitStack, holder: object, name: str, value: object) -> None:
    if (before := getattr(holder, name)) != value:
        stack.callback(setattr, holder, name, before)
        setattr(holder, name, value)


def _swap_in_stand_ins(
    stack: ExitStack, model: nn.Module, precision: torch.dtype | None, device: torch.device | None
) -> None:
    """Replace what a forward pass may write to. Copying back would break a pending backward."""
    writable = {id(buffer) for buffer in model.buffers()}
    writable |= {
        id(m.weight) for m in model.modules() if getattr(m, "max_norm", None) and _embeds(m)
    }
    stand_ins: dict[int, Tensor] = {}  # By identity, so that tied tensors stay tied.
    for module in model.modules():
        tables: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
        for table in tables:
            for name, tensor in table.items():
                if tensor is None:
                    continue
                if id(tensor) not in stand_ins:
                    copy = id(tensor) in writable
                    stand_ins[id(tensor)] = _converted(tensor, precision, device, copy)
                if stand_ins[id(tensor)] is not tensor:
                    stack.callback(table.__setitem__, name, tensor)
                    table[name] = stand_ins[id(tensor)]


def _embeds(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _converted(
    tensor: Tensor, precision: torch.dtype | None, device: torch.device | None, copy: bool
) -> Tensor:
    promote = precision is not None and tensor.is_floating_point()
    dtype = torch.promote_types(tensor.dtype, precision) if precision and promote else tensor.dtype
    converted = tensor.to(device or tensor.device).to(dtype, copy=copy)
    if converted is tensor:
        return tensor
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(converted.detach(), tensor.requires_grad)
    return converted.detach()


def refuse_opaque(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) or _is_exported(module):
            raise ValueError(
                f"{_subject(name)} is scripted, traced or exported, which hides its layers and "
                "fixes its mode. Pass the original Python module."
            )


def _refuse_unsteady(model: nn.Module, batch_statistics: bool) -> None:
    for name, module in model.named_modules():
        if any(
            map(nn.parameter.is_lazy, [*module._parameters.values(), *module._buffers.values()])
        ):
            raise ValueError(
                f"{_subject(name)} is lazy and has no weights yet. Run a batch through it first."
            )
        if isinstance(module, _BatchNorm) and module.running_mean is None and not batch_statistics:
            raise ValueError(
                f"{_subject(name)} keeps no running statistics, so an example's output depends on "
                "its batch. Build it with track_running_stats=True."
            )


def _subject(name: str) -> str:
    return f"Layer {name!r}" if name else "The model"


def _is_exported(module: nn.Module) -> bool:
    return isinstance(module, torch.fx.GraphModule) and any(
        isinstance(node.target, torch._ops.OpOverload) for node in module.graph.nodes
    )
