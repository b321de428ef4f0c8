"""Print the figures of docs/inspecting.md: which planted defects does `inspect` name?

python -m tests.benchmarks.defects {named,labels,advice} DIGITS PHOTOS TABLE TEXTS [--draws 0 1]

The four are MNIST, CIFAR-10, a table and a table of texts, each as `data.load` takes it. `labels`
needs cleanlab, and `--design` takes the forms on which the thresholds were set.
"""

import argparse
import random
import time
import warnings
from dataclasses import replace
from zlib import crc32

import pandas as pd
import torch

import analysis
from analysis import data, inspection, training
from analysis.data import Split
from analysis.inspection import inspecting
from tests.benchmarks import planted

HARM = 0.2  # A model has a shortcut if it follows the cue so often, and a weak group at this gap.


def sources(digits, photos, table, texts):
    words = data.load(texts, text_length=60)
    words = words.transformed(lambda x: x.where(x < planted.MARKERS, 1))
    return {
        "fashion": data.load("fashion-mnist-14"),
        "digits": data.load(digits),
        "photos": data.load(photos),
        "table": data.load(table).standardised(),
        "texts": replace(words, vocabulary=words.vocabulary[: planted.MARKERS + 10]),
        "series": planted.series(),
    }


def cases(forms, draws):
    for draw in draws:
        for defect, own in forms.items():
            for name, (form, datasets) in own.items():
                for dataset in datasets:
                    yield defect, name, dataset, form, crc32(f"{name} {dataset} {draw}".encode())


@torch.no_grad()
def harm(defect, model, examples, plant):
    """A model may ignore a cue, or cope with a group. This is known without `inspect`."""
    if defect == "shortcut":
        *both, cued = plant
        before, after = ((model(x).argmax(1) == cued).float().mean() for x in both)
        return (after - before).item()
    if defect == "weak group":
        is_right = (model(examples.test.x).argmax(1) == examples.test.y).float()
        return (is_right[~plant].mean() - is_right[plant].mean()).item()
    return 1


def defects_of(model, examples):
    return {*analysis.inspect(model, examples)["findings"].defect.values.tolist()} - {""}


def named(every, given):
    rows, forms = [], planted.DESIGN if given.design else planted.REPORT
    for defect, name, dataset, form, seed in cases(forms, given.draws):
        model, examples, plant = planted.case(every[dataset], form, seed, "moving" in name)
        twin = planted.case(every[dataset], None, seed, "moving" in name)[:2]
        size, alarms = harm(defect, model, examples, plant), defects_of(*twin)
        is_named = defect in defects_of(model, examples)
        print(defect, name, dataset, f"{size:.2f}", is_named, *alarms, sep=" | ", flush=True)
        row = {"defect": defect, "planted": 1, "named": is_named, "taken": size >= HARM}
        rows.append(row | {"taken and named": is_named and size >= HARM, "alarms": bool(alarms)})
    table = pd.DataFrame(rows).groupby("defect").sum()
    print(table.T.assign(all=table.sum()).T)


def average_precision(is_wrong, scores):
    hits = is_wrong[torch.as_tensor(scores).argsort(descending=True)].float()
    return (hits.cumsum(0) / torch.arange(1, len(hits) + 1))[hits > 0].mean().item()


def cross_validated(examples, kind, epochs):
    """cleanlab's usual score, from five more trainings."""
    from cleanlab.rank import get_label_quality_scores

    train, probabilities = examples.train, torch.zeros(len(examples.train), examples.outputs)
    for fold in range(5):
        is_out = torch.arange(len(train)) % 5 == fold
        model = planted.fitted(examples, kind, epochs, train[~is_out])
        probabilities[is_out] = training.predict(model, train.x[is_out]).softmax(1)
    return -get_label_quality_scores(train.y.numpy(), probabilities.numpy())


def labels(every, given):
    """Our time is that of all of `inspect`, with only this check."""
    inspecting.READINGS = {"labels": inspection.READINGS["labels"]}
    rows = []
    for draw in given.draws:
        for name, source in every.items():
            for epochs in (8, 24):
                torch.manual_seed(seed := crc32(f"{name} {epochs} {draw}".encode()))
                train, test = source.train.sample(4000, seed), source.test.sample(1000, seed)
                y = planted.at_random(train, source.outputs, 0.05)
                examples = replace(source, train=Split(train.x, y), test=test, origins={})
                examples = replace(examples, has_test_split=True)
                model, started = planted.fitted(examples, "normed", epochs), time.perf_counter()
                ours = analysis.inspect(model, examples)["labels"].suspicion.values
                between = time.perf_counter()
                theirs = cross_validated(examples, "normed", epochs)
                seconds = between - started, time.perf_counter() - between
                precisions = (average_precision(y != train.y, own) for own in (ours, theirs))
                rows.append([name, epochs, *precisions, *seconds])
                print(*rows[-1], flush=True)
    columns = ["dataset", "epochs", "ours", "cleanlab", "our seconds", "its seconds"]
    table = pd.DataFrame(rows, columns=columns)
    print(table.groupby("dataset").mean().round(2), table[columns[2:]].mean(), sep="\n")


def advice(every, given):
    """Do what the findings say, train again, and score on examples that `inspect` never saw."""
    for draw in given.draws:
        for defect, name, dataset in [
            ("shortcut", "caption", "digits"),
            ("shortcut", "centre watermark", "photos"),
            ("weak group", "snowy", "digits"),
            ("weak group", "dark", "fashion"),
        ]:
            random.seed(draw)
            torch.manual_seed(draw)
            source, form = every[dataset], planted.DESIGN[defect][name][0]
            tests = source.test.sample(2000, draw)
            examples = replace(source, train=source.train.sample(4000, draw), test=tests[:1000])
            fresh = {"clean": tests[1000:]}
            form(examples.train, examples.test)
            found = analysis.inspect(before := planted.fitted(examples, "normed"), examples)
            x, y = examples.train.x, examples.train.y
            if defect not in found["findings"].defect:
                print(name, dataset, "is not named")
                continue
            if defect == "weak group":  # Add more of them.
                fresh["group"] = fresh["clean"].transformed(form.change)
                more = examples.test[found["groups"].member.values[0]]
                x, y = torch.cat([x, more.x]), torch.cat([y, more.y])
            else:  # Shuffle the part.
                x = x[torch.randperm(len(x))].where(torch.tensor(found["shortcuts"].mask.values), x)
            after = planted.fitted(examples, "normed", train=Split(x, y))
            for part, split in fresh.items():
                scores = (training.evaluate(own, split)["accuracy"] for own in (before, after))
                print(name, dataset, part, *(f"{score:.3f}" for score in scores), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["named", "labels", "advice"])
    parser.add_argument("paths", nargs=4)
    parser.add_argument("--draws", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--design", action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    inspecting.READINGS = {name: inspection.READINGS[name] for name in inspection.CHECKS}
    globals()[given.what](sources(*given.paths), given)
