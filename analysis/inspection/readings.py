"""The readings of a trained model. Most stand beside those of its control, along `network`."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import torch
import xarray as xr
from scipy.stats import binomtest
from torch import Tensor, nn

from analysis import features, forecast, gradients, guidance, partition, probing, training
from analysis.features.components import component_scores
from analysis.geometry.average import class_means
from analysis.guidance.taps import Taps
from analysis.inspection import gallery
from analysis.inspection.duplicates import duplicates
from analysis.inspection.findings import DEAD
from analysis.inspection.groups import groups
from analysis.inspection.labels import labels
from analysis.inspection.scanning import scan
from analysis.inspection.shortcuts import shortcuts
from analysis.inspection.subject import BATCH, CONTROLS, FOR_A_READING, Examples, Subject, small
from analysis.models.normalisation import standardising
from analysis.partition import nonlinearities
from analysis.results import stack
from analysis.runtime import to_numpy

_SHOWN = 4  # Directions, and features.
_MOST_DIRECTIONS, _MOST_LAYERS = 10, 24
_MOST_FEATURES = 10_000  # Test examples behind the principal components.
_TEXTS = 2048  # Behind the class means, which need only the embedding.


def performance(subject: Subject) -> xr.Dataset:
    """The `test_accuracy` or `test_r2`, that of the controls together, and the same by class.

    The model chooses among all its outputs. With outputs that stand for no class, the
    `matched_accuracy` is that of a choice among the others.
    """
    data, output, y = subject.data, scan(subject, "test").outputs, subject.test.y
    if not output.isfinite().all():
        raise ValueError("The model's output is NaN or infinite. Check its weights and the inputs.")
    few = subject.test[: subject.size]
    shares = zip(
        torch.arange(len(few), device="cpu").chunk(CONTROLS), subject.controls(), strict=False
    )
    fresh = torch.cat([subject.predict(few[rows.tolist()], control) for rows, control in shares])
    found = _scored(subject, "test", output, y)
    found[f"control_{subject.score_name}"] = subject.score(fresh, few.y)
    found["n_control"] = len(few)
    n_available = len(data.test) + subject.n_unread
    found.attrs = {"n_available": n_available, "notes": " ".join(subject.notes)}
    if data.targets:
        pairs = {"target": y.reshape(len(y), -1), "prediction": output, "control": fresh}
        return found.assign({k: ("example", v[: len(few), 0].numpy()) for k, v in pairs.items()})
    n, width = len(data.classes), output.shape[1]
    if width > n:
        found["matched_accuracy"] = subject.score(output[:, :n], y)
    confusion, by_chance = (
        (width * truth + logits.argmax(1)).bincount(minlength=n * width).reshape(n, width)
        for logits, truth in [(output, y), (fresh, few.y)]
    )
    rates = torch.stack([counts.diagonal() / counts.sum(1) for counts in (confusion, by_chance)])
    found["class_accuracy"] = ("network", "label"), rates.numpy()
    found["confusion"] = ("label", "predicted"), confusion.numpy()
    predicted = [*data.classes, "another label"][:width]
    return found.assign_coords(network=[*subject.networks], label=data.classes, predicted=predicted)


def _scored(subject: Subject, name: str, output: Tensor, y: Tensor) -> xr.Dataset:
    """The score, and for an accuracy Clopper and Pearson's 95% interval from `low` to `high`."""
    score = subject.score(output, y)
    found = xr.Dataset({f"{name}_{subject.score_name}": score, "n_examples": len(y)})
    if not subject.data.targets:
        found["low"], found["high"] = binomtest(round(score * len(y)), len(y)).proportion_ci()
    return found


def health(subject: Subject) -> xr.Dataset:
    """Dead units and other input scales, on training examples. `findings` judges them."""
    own = _dead_shares(subject, subject.model)
    is_dead = bool((own >= DEAD).any())  # Only then does a finding rest on the control.
    controls = subject.controls() if is_dead else [subject.networks["control"]]
    fresh = xr.concat([_dead_shares(subject, model) for model in controls], "copy")
    shares = {"trained": {"dead_share": own}, "control": {"dead_share": fresh.mean("copy")}}
    found = _findable(subject, stack("network", shares))
    if not subject.data.vocabulary:
        found.update(_on_other_scales(subject))
    n_examples, n_classes = len(subject.train_points), len(subject.data.classes)
    return found.assign_attrs(n_examples=n_examples, n_classes=n_classes)


def _dead_shares(subject: Subject, model: nn.Module) -> xr.DataArray:
    """Of a nonlinearity's inputs, those never above its bend; 1 for a layer of fixed output."""
    shares: dict[str, float] = {}
    highest: dict[str, Tensor] = {}
    tapped, points = Taps(model, None).modules, subject.train_points

    def see(found: nonlinearities.Nonlinearity) -> None:
        if found.bends and found.call.function != "abs":
            top = found.input.amax(0) - found.bends[0]
            highest[found.label] = top.maximum(highest.get(found.label, top))
            shares[found.label] = (highest[found.label] <= 0).float().mean().item()

    def see_layer(label: str, output: Tensor) -> None:
        if len(output) == len(x):
            shares[label] = min(shares.get(label, 1), float((output == output[:1]).all()))

    with probing.borrowed(model) as model:
        for x in points.x.tensor_split(math.ceil(len(points) / subject.batch_size(points.x))):
            watching_layers = probing.watching_layers(model, tapped, see_layer)
            with nonlinearities.watching(model, see), watching_layers:
                probing.run(model, x)
    return xr.DataArray([*shares.values()], {"layer": [*shares]})


def _findable(subject: Subject, found: xr.Dataset) -> xr.Dataset:
    """With names for a reader beside the layers' own, since a number alone tells nobody much."""

    def name(label: str) -> str:
        path, mark, call = label.partition("#")
        if not path.rpartition(".")[2].isdecimal():
            return label
        kind = type(subject.model.get_submodule(path)).__name__
        return f"{f'model[{path}]' if path.isdecimal() else path}{mark}{call} ({kind})"

    axes = found.sizes.keys() & {"layer", "layer_a", "layer_b", "weights"}
    names = {f"{axis}_name": (axis, [*map(name, found[axis].values.tolist())]) for axis in axes}
    return found.assign_coords(names)


def _on_other_scales(subject: Subject) -> dict[str, xr.DataArray]:
    points = subject.train_points
    low, high, size = points.x.min(), points.x.max(), subject.batch_size(points.x)
    changes: dict[str, Callable[[Tensor], Tensor]] = {
        "as fed": lambda x: x,
        "times 255": lambda x: x * 255,
        "over 255": lambda x: x / 255,
        "standardised": standardising(points.x).apply,
        "from 0 to 1": lambda x: (x - low) / (high - low),
        "from −1 to 1": lambda x: 2 * (x - low) / (high - low) - 1,
    }
    if not subject.is_of_images:
        changes["as in the file"] = lambda x: subject.data.train.sample(len(x), subject.seed).x
    found = [
        training.evaluate(subject.model, changed, task=subject.task, batch_size=size)
        for changed in map(points.transformed, changes.values())
    ]
    return {
        f"train_{name}": xr.DataArray([own[name] for own in found], {"scale": [*changes]})
        for name in (subject.score_name, "loss")
    }


def directions(subject: Subject) -> xr.Dataset:
    """The top directions of G at test examples, and the `class_share` that lies in them.

    For texts they are directions of the embedding, averaged over a text.
    """
    data, train = subject.data, subject.train_points
    if subject.at:
        train = subject.fed(data.train.sample(_TEXTS, subject.seed))
    batches = train.x.split(4 * BATCH)
    inputs = torch.cat([subject.pooled(x, subject.embedded(subject.model, x)) for x in batches])
    y = train.y
    if data.targets:  # Five equal groups by the first target stand in for classes.
        y = y.reshape(len(y), -1)[:, 0].argsort().argsort() * 5 // len(y)
    first, second = class_means(inputs.flatten(1).double(), y)
    k = max(1, min(_MOST_DIRECTIONS, inputs[0].numel() // 4, len(subject.test_points) // 2))

    def measure(model: nn.Module) -> xr.Dataset:
        batches = subject.test_points.x.split(BATCH)
        rows = torch.cat([subject.pooled(x, subject.slopes(model, x)) for x in batches]).flatten(1)
        values, vectors = torch.linalg.eigh(rows @ rows.T)
        top = nn.functional.normalize(vectors.flip(1).T[: max(k, _SHOWN)] @ rows)
        inside = ((first @ top[:k].T) * (second @ top[:k].T)).sum() / (first * second).sum()
        shown = top[: min(_SHOWN, rows.shape[1])].float().unflatten(1, inputs.shape[1:])
        return _described(subject, model, shown).assign(
            class_share=inside.item() if (first * second).sum() > 0 else np.nan,
            participation_ratio=(values.sum() ** 2 / values.square().sum()).item(),
        )

    means = "the means at low and high targets" if data.targets else "the classes' means"
    found = subject.both(measure).assign(chance=k / inputs[0].numel())
    return found.assign_attrs(k=k, groups=means)


def _described(subject: Subject, model: nn.Module, top: Tensor) -> xr.Dataset:
    """Directions as pictures, as a weight on each column, or by the words at their two ends."""
    data = subject.data
    if subject.is_of_images:
        pictures = small(top, 112).movedim(1, -1).numpy()
        return xr.Dataset({"picture": (("direction", "row", "column", "channel"), pictures)})
    if not data.vocabulary:
        weights, names = top.flatten(1).numpy(), data.columns or []
        names = names if len(names) == top[0].numel() else [*map(str, range(top[0].numel()))]
        return xr.Dataset({"weight": (("direction", "input"), weights)}, {"input": names})
    used = data.train.x[:2000].unique()
    used = used[used != data.padding]
    along = top @ model.get_parameter(f"{subject.at}.weight").detach().float().cpu()[used].T
    ends = [used[(sign * along).topk(min(5, len(used))).indices].tolist() for sign in (1, -1)]
    words = [[", ".join(subject.spelt([token]) for token in row) for row in end] for end in ends]
    return xr.Dataset({"words": (("end", "direction"), words)})


def nonlinearity(subject: Subject) -> xr.Dataset:
    """By layer, the share of units that switch near an example; and any cuts on a slice."""
    x, y, at = subject.test_points.x, subject.test_points.y, subject.at
    radius, few = partition.usual_radius(subject.model, x, at=at), x[: max(8, len(x) // 4)]
    # The slice goes through examples of the first, a middle and the last label, if there are three.
    y = y.reshape(len(x), -1)[:, 0]
    values = y.unique()
    firsts = [int((y == values[i]).byte().argmax()) for i in (0, (len(values) - 1) // 2, -1)]
    corners = torch.tensor([*dict.fromkeys([*firsts, 0, 1, 2])][:3], device="cpu")

    def measure(model: nn.Module) -> xr.Dataset:
        counted = partition.local_complexity(
            model, few, radius=radius, directions=1, seed=subject.seed, at=at
        )
        found = xr.Dataset({"share_switching": counted.crossings.mean("example") / counted.units})
        with suppress(ValueError):  # The three may span no plane, as where there is one input.
            found.update(_slice(subject, model, x[corners]))
        return found

    found = subject.both(measure).assign_attrs(radius=radius)
    return _findable(subject, found).assign(corner_label=("corner", subject.named(y[corners])))


def _slice(subject: Subject, model: nn.Module, corners: Tensor) -> xr.Dataset:
    """The `cuts` and the `prediction` on a plane that has examples at (0, 0), (1, 0) and (0, 1)."""
    if subject.at:
        texts = [tokens[tokens != subject.data.padding] for tokens in corners]
        length = min(12, *map(len, texts))
        if not length:
            raise ValueError("An empty text has no place on a plane.")
        corners = subject.embedded(model, torch.stack([text[:length] for text in texts]))
        model = probing.from_layer(model, subject.at, (length,))
    affordable = FOR_A_READING / (5 * subject.operations)  # A pixel takes five passes.
    side = int(np.clip(math.sqrt(min(affordable, 6 * subject.size)), 6, 48))
    u, v = corners[1:] - corners[0]
    centre = corners[0] + (u + v) / 2
    counted = partition.complexity_map(model, centre, 0.75 * u, 0.75 * v, resolution=side)
    cuts = counted.crossings.sum("layer") / counted.units.sum()
    ticks = 0.5 + 0.75 * counted.s.values
    row = corners[0] + torch.tensordot(u.new_tensor(ticks), u, dims=0)
    output = training.predict(model, (row + t * v for t in ticks.tolist()))
    prediction = to_numpy(output[:, 0] if subject.data.targets else output.argmax(1))
    maps = {"cuts": cuts.transpose("t", "s").values, "prediction": prediction.reshape(side, side)}
    return xr.Dataset({k: (("t", "s"), own) for k, own in maps.items()}, {"t": ticks, "s": ticks})


def layers(subject: Subject, first: nn.Module | None = None) -> xr.Dataset:
    """The CKA between the model's layers, and with the control's.

    Given the `first` checkpoint, `moved` is each matrix's distance from it, over the larger norm.
    """
    x = subject.test_points.x[: np.clip(subject.size // 2, BATCH, 128)]
    names = guidance.tapped_layers(subject.model, x[:4])
    spaced = np.linspace(0, len(names) - 1, _MOST_LAYERS).round().astype(int)
    names = [names[i] for i in np.unique(spaced)]
    with warnings.catch_warnings(action="ignore"):  # Of constant layers, which `health` names.
        found = subject.both(
            lambda model: guidance.compare_layers(
                subject.model, model, x, layers_a=names, layers_b=names, batch_size=BATCH
            )
        )
    moved = {}
    for name, parameter in subject.model.named_parameters():
        if first is not None and parameter.ndim > 1:
            now, then = (w.detach().cpu().double() for w in (parameter, first.get_parameter(name)))
            share = (now - then).norm() / now.norm().maximum(then.norm()).clamp_min(1e-300)
            moved[name.removesuffix(".weight")] = share.item()
    if any(moved.values()):  # A model that is its own first checkpoint has nothing to compare.
        found["moved"] = xr.DataArray([*moved.values()], {"weights": [*moved]})
    return _findable(subject, found)


def top_features(subject: Subject) -> xr.Dataset:
    """The principal components of what the last layer receives, and the examples at their ends.

    `explained` is the share of a component's variance that the labels account for.
    """
    if not (test := scan(subject, "test")).ends_linearly:
        raise ValueError("The model does not end in a linear layer, so it has no such features.")
    received = test.layers[-1][:_MOST_FEATURES]
    points, control = subject.test_points, subject.networks["control"]
    size = subject.batch_size(points.x)
    fresh, _ = features.read_out(control, points.x, batch_size=size, task="regression")
    found = (component_scores(h.cpu(), _SHOWN, at_most=True) for h in (received, fresh))
    scores, by_chance = (nn.functional.pad(z, (0, _SHOWN - z.shape[1])) for z in found)
    n = min(5, len(scores) // 2)
    order = scores.argsort(0, descending=True).T
    ends = torch.stack([order[:, :n], order[:, -n:].flip(1)], dim=1)
    examples = test.examples[ends.flatten().tolist()]
    flat = gallery.depicted(subject, subject.feed(examples))
    flat["label"] = "shown", subject.named(examples.y)
    shown = xr.Dataset()
    for name, own in flat.items():
        axes = "feature", "end", "example", *own.dims[1:]
        shown["text" if name == "words" else name] = (
            axes,
            own.values.reshape(*ends.shape, *own.shape[1:]),
        )
    explained = [_explained(z[: len(points)], points.y) for z in (scores, by_chance)]
    return shown.assign(explained=(("network", "feature"), explained)).assign_coords(
        network=[*subject.networks], feature=range(1, _SHOWN + 1), end=["highest", "lowest"]
    )


def _explained(scores: Tensor, y: Tensor) -> np.ndarray:
    """Adjusted R² of each column, from the classes or the real targets."""
    given = y.reshape(len(y), -1) if y.is_floating_point() else y[:, None] == y.unique()
    given, z = (values.double() - values.double().mean(0) for values in (given, scores))
    left = (z - given @ (torch.linalg.pinv(given) @ z)).square().sum(0) / z.square().sum(0)
    freedom = max(1, len(z) - 1 - int(torch.linalg.matrix_rank(given)))
    return (1 - left * (len(z) - 1) / freedom).numpy()


def shift(subject: Subject, shifted: Examples) -> xr.Dataset:
    """The gradient `gap` between test and shifted examples, its `floor`, and the score there."""
    if (shifted.y == probing.UNSCORED).all():
        raise ValueError("The shifted examples have no labels, which a score and a gradient need.")
    own, task = subject.test_points, subject.task
    n = min(len(own) // 2, len(shifted))
    other = subject.fed(shifted.sample(n, subject.seed))

    def measure(model: nn.Module) -> xr.Dataset:
        found = gradients.gradient_bias(
            model, None, own[:n], other, control=own[n : 2 * n], batch_size=BATCH // 4, task=task
        )
        return found[["gap", "floor"]]

    scored = shifted.sample(subject.n_test or len(shifted), subject.seed)
    score = _scored(subject, "shifted", subject.predict(scored), scored.y)
    return subject.both(measure).assign(score)


def estimate(subject: Subject, members: Sequence[nn.Module], new: Examples | None) -> xr.Dataset:
    """`forecast.estimate_accuracy` on the `new` examples, or else on one half of the test set."""
    if subject.data.targets:
        raise ValueError("It needs classes, and this is a regression.")
    n, test, seed = 4 * subject.size, subject.test, subject.seed
    known, new = (test[1::2], test[::2]) if new is None else (test, new.sample(n, seed))
    labelled, unlabelled = subject.fed(known[:n]), subject.fed(new[:n]).x
    return forecast.estimate_accuracy(members, labelled, unlabelled, batch_size=BATCH, seed=seed)


# Those that need nothing but the subject.
READINGS: dict[str, Callable[[Subject], xr.Dataset]] = {
    "performance": performance,
    "shortcuts": shortcuts,
    "duplicates": duplicates,
    "labels": labels,
    "groups": groups,
    "health": health,
    "directions": directions,
    "nonlinearity": nonlinearity,
    "layers": layers,
    "features": top_features,
}
