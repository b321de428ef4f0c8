"""Print api.md from the docstrings. Run it with `make api`."""

import inspect
from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules

import analysis
from analysis.notebook.claims import Claim
from analysis.notebook.definitions import Replication
from analysis.notebook.experiments import Experiment
from analysis.notebook.setting import Setting

INTRODUCTION = """\
This page lists the public names, with their required positional arguments. `help(name)` gives the
other arguments and the results. A summary such as similarity(layer_a, layer_b) names a variable of
the result and its dimensions. Each instrument also has a `plots` module, which draws results."""
INTERNAL = {"cache", "cli", "comparison", "inspection", "report"}
CHOSEN = {  # Any other folder of the package shows its `__all__`.
    "": "compare inspect load reopen save",
    "training": "train evaluate predict checkpoints",
    "probing": "borrowed batches run from_layer layer_output watching_layers sample Task "
    "infer_task real_positions",
    "notebook": "Replication begin require skipping shipped Playground",
    "notebook.claims": "pair greater less within exact computed",
    "plotting": "panels curves dots ranked groups use_style for_a_column",
}
BY_NAME = {  # Parts of the experiments, which the notebooks show in use.
    "models": "LSTM Recurrent ResidualBlock Transformer check family is_own stated_normalisation",
    "geometry": "accumulated_delta cosine_basis donut flip gaussian_inputs gradient_correlation "
    "input_gradients labelled_along require_dense_fits sample_scores unseen_directions "
    "gradient_participation gsg_features remove_directions variance_shares with_coordinates",
    "partition": "band_ratio boundary_points boundary_ratio count_regions deformation random_frame",
    "guidance": "AuxiliaryLosses align_on_noise dimension_penalty effective_rank "
    "error_consistency intrinsic_dimension spread_pairs",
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


def entry(name: str, thing: Callable[..., object]) -> str:
    arguments = inspect.signature(thing).parameters.values()
    needed = [
        argument.name
        for argument in arguments
        if argument.default is argument.empty
        and argument.kind in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD)
        and argument.name != "self"
    ]
    call = f"{name}({', '.join(needed)})"
    summary = " ".join(inspect.cleandoc(thing.__doc__ or "").partition("\n\n")[0].split())
    return f"- `{call}`: {summary}" if summary else f"- `{call}`"


def is_shown(thing: object) -> bool:
    is_class = inspect.isclass(thing) and not issubclass(thing, Exception)
    return is_class or inspect.isfunction(thing)


folders = {module.name for module in iter_modules(analysis.__path__) if module.ispkg}
print("# API reference\n")
print(INTRODUCTION)
for part in sorted((folders - INTERNAL) | CHOSEN.keys()):
    module = import_module(f"analysis.{part}".rstrip("."))
    print(f"\n## {module.__name__}\n")
    named = BY_NAME.get(part, "").split()
    for name in CHOSEN[part].split() if part in CHOSEN else module.__all__:
        if name not in named and is_shown(getattr(module, name)):
            print(entry(name, getattr(module, name)))
    if part == "notebook":
        print(f"- `Experiment`: {inspect.getdoc(Experiment).splitlines()[0]}")
    for owner, kind, names in METHODS.get(part, []):
        for name in names.split():
            print(entry(f"{owner}.{name}", getattr(kind, name)))
    if named:
        print("\nThe experiments also use " + ", ".join(f"`{name}`" for name in named) + ".")
