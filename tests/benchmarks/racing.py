"""How often `analysis.compare` finds the best of eight candidates, and at what cost.

python -m tests.benchmarks.racing IMAGES [--seed 2] [--sets 20] [--steps 400]

Each set has five ordinary architectures from a pool of thirty, and a deep, a thin and a blind one.
The truth comes from other seeds: each is trained in full at every rate, and three more times at
its best. It also tells how `forecast.rank_architectures` orders the pool.
"""

import argparse
import random
import time
import warnings

import numpy as np
import pandas as pd

import analysis
from analysis import data, forecast, runtime, training
from analysis.comparison.racing import RATES
from tests.benchmarks.candidates import pool


def in_full(make, train, test, steps):
    def accuracy(rate, seed, examples):
        with runtime.seeded(seed), warnings.catch_warnings(action="ignore"):
            model = make()
            training.train(model, fitted, steps=steps, lr=rate, schedule="trapezoid", seed=seed)
        return np.nan_to_num(training.evaluate(model, examples)["accuracy"])

    validation, fitted = train[: len(train) // 5], train[len(train) // 5 :]
    started = time.process_time()
    best = max(RATES, key=lambda rate: accuracy(rate, 100, validation))
    score = np.mean([accuracy(best, seed, test) for seed in (101, 102, 103)])
    return {"truth": score, "seconds": (time.process_time() - started) / (len(RATES) + 3)}


def raced(factories, examples, steps, seed, known):
    """Its cost is in full runs of every candidate, by steps and by time."""
    started = time.process_time()
    found = analysis.compare(factories, examples, steps=steps, seed=seed, device="cpu")
    seconds, own = time.process_time() - started, known.loc[[*factories]]
    return {
        "behind": own.truth.max() - own.truth[found.choice],
        "steps": found.steps_taken / (steps * len(factories)),
        "time": seconds / own.seconds.sum(),
        "certainty": found.certainty,
    } | {
        name.rstrip("0123"): found.cause.sel(architecture=name).item() for name in [*factories][5:]
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--sets", type=int, default=20)
    parser.add_argument("--steps", type=int, default=400)
    asked = parser.parse_args()
    images = data.load(asked.images).standardised()
    examples = images.train.sample(6000, asked.seed), images.test
    candidates, draw = pool(images.shape, images.outputs, asked.seed), random.Random(asked.seed)
    known = pd.DataFrame({n: in_full(f, *examples, asked.steps) for n, f in candidates.items()}).T
    ranked = forecast.rank_architectures(candidates, images.train, device="cpu").to_pandas()
    print(ranked[["score", "parameters", "operations"]].corrwith(known.truth, method="spearman"))

    races, names = [], [*candidates]
    for seed in range(asked.sets):
        chosen = draw.sample(names[:18], 5) + [draw.choice(names[18 + i :: 3]) for i in range(3)]
        races.append(raced({n: candidates[n] for n in chosen}, examples, asked.steps, seed, known))
    found = pd.DataFrame(races)
    print(found.round(3).to_string())
    print(f"Within a point of the best: {(found.behind <= 0.01).sum()} of {len(found)}.")
    runs = len(RATES) + 2
    print(f"The cost, where training all takes {runs}:\n{found[['steps', 'time']].mean().round(2)}")
