"""Give a name to a model that is a class or a function, so that it passes as any other name."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from torch import nn

from analysis import checks
from analysis.models import factories
from analysis.notebook.parameters import ParameterError


def named(
    values: Mapping[str, Any], takes_models: Collection[str], namespace: Mapping[str, Any]
) -> dict[str, Any]:
    """The values, with "notebook:Net" in the place of `Net`. `factories.find` then knows it."""
    others = {k: v for k, v in namespace.items() if k not in values and not k.startswith("_")}
    found: dict[str, Any] = {}

    def name_of(parameter: str, model: Any) -> Any:
        if isinstance(model, nn.Module):
            raise ParameterError(
                f"{parameter} must build a new network each time, so give the class or a function "
                f"without calling it: {parameter} = {type(model).__name__}."
            )
        if isinstance(model, list | tuple):
            return [name_of(parameter, each) for each in model]
        if isinstance(model, str):
            found.update(_mentioned(model, namespace))
        if not callable(model):
            return model
        model = _latest(model, others)
        name = factories.IN_NOTEBOOK[0] + _label(model, others, parameter)
        if found.setdefault(name, model) is not model:
            raise ParameterError(f"Two models are called {name}. Assign each to its own variable.")
        return name

    result = {k: name_of(k, v) if k in takes_models else v for k, v in values.items()}
    factories.in_notebook.update(found)
    return result


def _mentioned(text: str, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The models of the notebook that a control or `-p` names, alone or in a list."""
    found = {}
    for name in (word.strip(" []'\"") for word in text.split(",")):
        variable = name.partition(":")[2]
        if name.startswith(factories.IN_NOTEBOOK) and variable in namespace:
            found[name] = namespace[variable]
        elif name.startswith(factories.IN_NOTEBOOK) and name not in factories.in_notebook:
            known = [k for k, v in namespace.items() if callable(v) and not k.startswith("_")]
            raise ParameterError(f"{checks.unknown('model', variable, known)} Run its cell first.")
    return found


def _latest(model: Any, variables: Mapping[str, Any]) -> Any:
    """After its cell is edited and run, `model = Net` means the new class."""
    if isinstance(model, partial) and (latest := _latest(model.func, variables)) is not model.func:
        return partial(latest, *model.args, **model.keywords)
    other = variables.get(getattr(model, "__qualname__", ""))
    is_namesake = all(
        getattr(other, name, None) == getattr(model, name, "")
        for name in ("__module__", "__qualname__")
    )
    return other if is_namesake else model


def _label(model: Any, variables: Mapping[str, Any], parameter: str) -> str:
    own = getattr(model, "__name__", "")
    if holders := [name for name, value in variables.items() if value is model]:
        return own if own in holders else holders[0]
    if isinstance(model, partial):
        given = [*map(str, model.args), *(f"{k}={v}" for k, v in model.keywords.items())]
        return f"{_label(model.func, variables, parameter)}({' '.join(given)})"
    return own if own.isidentifier() else parameter
