"""How well `forecast.estimate_accuracy` does from one model, under natural shifts.

python -m tests.benchmarks.shifts FOLDER... [--out cases.csv]

Each folder holds one task, with a file for each domain: images as .npz, or a CSV file whose last
column is the `label`, numbered from 0. Its other columns are numbers, or else one `text`.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment

from analysis import data, forecast, models, runtime, training
from analysis.models.normalisation import standardising


def domains(files, source):
    """Each file's examples, in the source's words if they are texts; and how many words."""
    if source.suffix == ".csv" and "text" not in pd.read_csv(source, nrows=1):
        tables = {file: torch.tensor(pd.read_csv(file).to_numpy("float32")) for file in files}
        return {f: data.Split(rows[:, :-1], rows[:, -1].long()) for f, rows in tables.items()}, None
    known = data.load(source, text_length=64)
    return {f: data.load(f, like=known).test for f in files}, len(known.vocabulary or []) or None


def cases(folder):
    """A model from each of the first three domains, on each other domain."""
    files = sorted(folder.iterdir())
    for seed, source in enumerate(files[:3]):
        splits, n_words = domains(files, source)
        n_classes = 1 + max(int(split.y.max()) for split in splits.values())
        examples = splits.pop(source).sample(6000, seed)
        held = min(len(examples) // 3, 1500)
        labelled, train = examples[:held], examples[held:]
        scale = torch.clone if n_words else standardising(train.x).apply
        name = "cnn" if len(train.shape) == 3 and seed % 2 else "mlp"
        with runtime.seeded(seed):
            model = models.build(name, train.shape, n_classes, vocabulary=n_words, device="cpu")
        budget = {"steps": 600, "lr": 0.01 if n_words else 0.003, "schedule": "trapezoid"}
        training.train(model, train.transformed(scale), **budget, seed=seed)
        for target, split in splits.items():
            new = split.sample(2000, seed).transformed(scale)
            found = estimates(model, labelled.transformed(scale), new)
            yield {"task": folder.name, "shift": f"{source.stem} to {target.stem}"} | found


def transported(probabilities, y):
    """Each example's probability of the class that it gets, when all get the labels' shares."""
    seats = y.sort().values[torch.linspace(0, len(y) - 1, len(probabilities)).round().long()]
    offers = probabilities[:, seats]
    return offers[linear_sum_assignment(offers, maximize=True)]


def estimates(model, labelled, new):
    """Ours; ATC with negative entropy (Garg et al. 2022); and COTT (Lu et al. 2023)."""
    known, other = (training.predict(model, split).double() for split in (labelled, new))
    accuracy = (known.argmax(1) == labelled.y).double().mean().item()
    best = min(
        torch.logspace(-1, 1.5, 51), key=lambda t: training.cross_entropy(known / t, labelled.y)
    )

    def share_above(score):
        before, after = (score((logits / best).softmax(1)) for logits in (known, other))
        return (after >= before.quantile(1 - accuracy)).double().mean().item()

    ours = forecast.estimate_accuracy(model, labelled, new.x)
    return {
        "truth": (other.argmax(1) == new.y).double().mean().item(),
        "ours": ours.accuracy.item(),
        "ATC": share_above(lambda probabilities: -torch.special.entr(probabilities).sum(1)),
        "COTT": share_above(lambda probabilities: transported(probabilities, labelled.y)),
        "no change": accuracy,
    } | {name: ours[name].item() for name in ("low", "high", "trusted")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--out", help="a CSV file for the cases")
    asked = parser.parse_args()
    found = pd.DataFrame([case for folder in asked.folders for case in cases(folder)])
    if asked.out:
        found.to_csv(asked.out)
    errors = 100 * found[["ours", "ATC", "COTT", "no change"]].sub(found.truth, axis=0).abs()
    shown = errors.assign(
        held=found.truth.between(found.low, found.high),
        width=100 * (found.high - found.low),
        trusted=found.trusted,
    )
    print(shown.groupby(found.task).mean().round(2))
    print(f"\nAll {len(found)} shifts:\n{shown.mean().round(2).to_string()}")
    print("The worst trusted errors:", errors.ours[found.trusted].nlargest(3).round(1).tolist())
