"""Print api.md from the docstrings. Run it with `make api`."""

import inspect
from importlib import import_module
from typing import Any

MODULES = ["", "data", "models", "training", "geometry", "partition", "guidance", "features"]
MODULES += ["gradients", "tracking", "probing"]
CHOSEN = {
    "training": ["train", "evaluate", "predict", "checkpoints"],
    "probing": ["borrowed", "batches", "run", "from_layer", "layer_output", "watching_layers"],
}
CHOSEN["probing"] += ["sample", "Task", "infer_task", "real_positions"]


class Named(str):
    def __repr__(self) -> str:
        return str(self)


def signature(thing: Any) -> str:
    parameters = [
        p.replace(
            annotation=p.empty,
            default=Named(p.default.__name__) if inspect.isfunction(p.default) else p.default,
        )
        for p in inspect.signature(thing).parameters.values()
    ]
    return str(inspect.Signature(parameters))


print("# API reference\n\nMade by `make api`. Each instrument also has a `plots` module.")
for part in MODULES:
    module = import_module(f"analysis.{part}".rstrip("."))
    print(f"\n## {module.__name__}\n\n{inspect.getdoc(module)}")
    for name in CHOSEN.get(part) or module.__all__:
        thing = getattr(module, name)
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        if inspect.isfunction(thing) or (inspect.isclass(thing) and not is_error):
            text = f"{name}{signature(thing)}\n\n{inspect.cleandoc(thing.__doc__ or '')}".strip()
            print(f"\n### {name}\n\n```text\n{text}\n```")
