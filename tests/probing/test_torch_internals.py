"""Each private name of torch still does what the package takes it to do."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import analysis
from analysis.probing import torch_internals


@pytest.mark.parametrize(
    ("base", "inside", "outside"),
    [
        (torch_internals.BatchNorm, [nn.BatchNorm1d, nn.SyncBatchNorm], nn.InstanceNorm2d),
        (torch_internals.BatchOrInstanceNorm, [nn.BatchNorm2d, nn.InstanceNorm2d], nn.LayerNorm),
        (torch_internals.Convolution, [nn.Conv1d, nn.ConvTranspose3d], nn.Linear),
    ],
)
def test_a_base_class_covers_its_kind_of_layer(base, inside, outside):
    assert all(issubclass(layer, base) for layer in inside)
    assert not issubclass(outside, base)


def test_trees_keep_their_form():
    tree = {"a": (1, [2]), "b": 3}
    assert torch_internals.tree_leaves(tree) == [1, 2, 3]
    assert torch_internals.tree_map(str, tree) == {"a": ("1", ["2"]), "b": "3"}


def test_a_dispatch_mode_sees_the_kernels_and_is_not_wrapped_for_the_compiler():
    seen = []

    class Listing(torch_internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Listing():
        torch.empty(2).uniform_()
    assert torch.ops.aten.uniform_.default in seen
    assert not hasattr(Listing.__torch_dispatch__, "__wrapped__")


def test_a_compiled_model_is_noticed_and_holds_the_original():
    model = nn.Sequential(nn.Linear(2, 2))
    compiled = torch.compile(model, backend="eager")
    assert torch_internals.wrapped_module(compiled) is model
    assert f"{torch_internals.COMPILED_PREFIX}0.weight" in compiled.state_dict()
    assert torch_internals.wrapped_module(model) is None
    assert torch_internals.may_be_compiled()


def test_an_exported_model_is_told_from_a_symbolic_trace():
    model = nn.Sequential(nn.Linear(2, 2))
    assert torch_internals.is_exported(torch.export.export(model, (torch.ones(1, 2),)).module())
    assert not torch_internals.is_exported(torch.fx.symbolic_trace(model))


def test_a_layer_that_is_used_twice_is_listed_twice():
    relu = nn.ReLU()
    assert torch_internals.children(nn.Sequential(relu, relu)) == {"0": relu, "1": relu}


def test_a_module_reads_its_tensors_from_the_tables():
    norm, stand_in = nn.BatchNorm1d(2), torch.ones(2)
    parameters, buffers = torch_internals.tensor_tables(norm)
    parameters["weight"] = buffers["running_mean"] = stand_in
    assert norm.weight is norm.running_mean is stand_in


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_forward_hook,
        lambda layer: layer.register_forward_pre_hook,
        lambda layer: layer.register_full_backward_hook,
        lambda layer: layer.register_full_backward_pre_hook,
        lambda layer: layer.weight.register_hook,
        lambda layer: layer.weight.register_post_accumulate_grad_hook,
    ],
)
def test_hooks_are_noticed(register):
    layer = nn.Linear(1, 1, bias=False)
    with register(layer)(print):
        assert torch_internals.has_hooks(layer)
    assert not torch_internals.has_hooks(layer)


def test_forward_hooks_are_listed_in_their_order():
    layer = nn.ReLU()
    with layer.register_forward_hook(print), layer.register_forward_hook(max):
        assert [*torch_internals.forward_hooks(layer)] == [print, max]


def test_an_attention_layer_can_be_reset():
    layer = nn.MultiheadAttention(4, 1)
    before = layer.in_proj_weight.clone()
    torch_internals.resetter(layer)()
    assert not torch.equal(layer.in_proj_weight, before)
    assert torch_internals.resetter(nn.ReLU()) is None


def test_a_view_leads_to_its_base():
    whole = torch.ones(2, 3)
    assert torch_internals.base_of(whole.T[0]) is torch_internals.base_of(whole) is whole


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_layer_runs_once_within_the_block_and_twice_after_it(reentrant):
    calls = []

    def layer(x):
        calls.append(x)
        return x.sin()

    x = torch.ones(2, requires_grad=True)
    with torch_internals.without_checkpointing():
        torch.autograd.grad(checkpoint(layer, x, use_reentrant=reentrant).sum(), x)
    assert len(calls) == 1
    checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    assert len(calls) == 3


def test_persistent_workers_are_set_aside_and_given_back():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    own = iter(loader)
    with torch_internals.with_new_workers(loader):
        assert iter(loader) is not own
    assert iter(loader) is own


def test_no_other_module_uses_a_private_name_of_torch():
    private = re.compile(
        r"\b(torch|nn)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]|_orig_mod"
        r"|(?<!self)\._(modules|parameters|buffers|base|forward_hooks|forward_pre_hooks)\b"
    )
    files = Path(analysis.__file__).parent.rglob("*.py")
    users = [file.name for file in files if private.search(file.read_text(encoding="utf-8"))]
    assert users == ["torch_internals.py"]
