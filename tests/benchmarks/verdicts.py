"""How many default verdicts differ between three seeds.

python -m tests.benchmarks.verdicts NOTEBOOK [SEED SEED SEED]
"""

import sys

import pandas as pd

from analysis import catalogue
from analysis.notebook import claims, definitions

notebook, tables = catalogue.find(sys.argv[1]), {}
for seed in sys.argv[2:] or [0, 1, 2]:
    given = {"seed": int(seed), "output_dir": "build/evidence", "device": "cpu"}
    study = definitions.load(notebook, catalogue.cells(notebook), given)
    p = study.now()
    found = {name: study.outcome(name, p, compute=True) for name in study.asked(p)}
    made = claims.to_dataset((name, c) for name, outcome in found.items() for c in outcome.claims)
    tables[seed] = claims.table(made, in_full=True).set_index(["origin", "experiment", "claim"])
    print(f"Seed {seed}", tables[seed].drop(columns="control").to_csv(), sep="\n", flush=True)
verdicts = pd.DataFrame({seed: table.verdict for seed, table in tables.items()})
verdicts = verdicts.drop("identity", errors="ignore")
differing = verdicts[verdicts.nunique(axis=1) > 1]
print(differing.to_csv(), f"{len(differing)} of {len(verdicts)} differ, without the identities.")
