"""Print api.md from the docstrings. Run it with `make api`."""

import inspect
from importlib import import_module
from typing import Any

from analysis.notebook.claims import Claim
from analysis.notebook.definitions import Replication
from analysis.notebook.experiments import Experiment
from analysis.notebook.setting import Setting

MODULES = ["", "data", "models", "training", "forecast", "geometry", "partition", "guidance"]
MODULES += ["features", "gradients", "tracking", "probing"]
IN_FULL = ["notebook", "notebook.claims", "plotting"]  # No other page describes these.
CHOSEN = {
    "training": "train evaluate predict checkpoints",
    "probing": "borrowed batches run from_layer layer_output watching_layers sample Task "
    "infer_task real_positions",
    "notebook": "Replication begin require skipping shipped Playground",
    "notebook.claims": "pair greater less within exact computed",
    "plotting": "panels curves dots ranked groups use_style for_a_column",
}
BY_NAME = {  # Parts of the protocols, which the notebooks show in use.
    "models": "LSTM Recurrent ResidualBlock Transformer check is_own stated_normalisation",
    "geometry": "accumulated_delta cosine_basis donut flip gaussian_inputs gradient_correlation "
    "input_gradients labelled_along require_dense_fits sample_scores unseen_directions "
    "with_coordinates",
    "partition": "boundary_points boundary_ratio count_regions random_frame",
    "guidance": "AuxiliaryLosses align_on_noise dimension_penalty effective_rank "
    "intrinsic_dimension spread_pairs",
    "features": "read_out simulate_feature_model simulate_spectrum_model spectrum_model "
    "zipf_model zipf_spectrum",
    "gradients": "Decomposed ShiftedData TwoFactorImages TwoFactorText TwoLabelData "
    "diagonal_split from_vectors seen_pairs",
}
METHODS = {  # Under the names that they have in a notebook.
    "notebook": [
        ("study", Replication, "parameter answer begin"),
        ("study", Replication, "experiment shared view requires check browse verdicts save"),
        ("experiment", Experiment, "finish claims figure show run of"),
        ("p", Setting, "build but pick work note naming doubt excuse"),
    ],
    "notebook.claims": [("claim", Claim, "given between paper reviewer identity")],
}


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
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def entry(name: str, thing: Any, in_full: bool) -> str:
    text = inspect.cleandoc(thing.__doc__ or "")
    text = " ".join((text if in_full else text.partition("\n\n")[0]).split())
    return f"- `{name}{signature(thing)}`" + f"\\\n  {text}" * bool(text)


print("# API reference\n")
print("`help(function)` has its arguments and results in full. Each instrument also has a `plots`")
print("module, which draws its results without running a model.")
for part in MODULES + IN_FULL:
    module = import_module(f"analysis.{part}".rstrip("."))
    print(f"\n## {module.__name__}\n\n{inspect.getdoc(module)}\n")
    named = BY_NAME.get(part, "").split()
    for name in CHOSEN[part].split() if part in CHOSEN else module.__all__:
        thing = getattr(module, name)
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        is_callable = inspect.isfunction(thing) or (inspect.isclass(thing) and not is_error)
        if is_callable and name not in named:
            print(entry(name, thing, part in IN_FULL))
    if named:
        print("\nFor the notebooks' protocols: " + ", ".join(f"`{name}`" for name in named) + ".")
    if part == "notebook":
        print(f"- `Experiment`\\\n  {' '.join(str(Experiment.__doc__).split())}")
    for owner, kind, names in METHODS.get(part, []):
        for name in names.split():
            print(entry(f"{owner}.{name}", getattr(kind, name), in_full=True))
