"""Pin the smoke presets anew, after a deliberate change of protocol.

python -m tests.references [NOTEBOOK ...]
"""

import os
import subprocess
import sys
import tempfile

import analysis
from analysis.catalogue import STUDIES
from tests.references.pinning import pin

# The libraries' own switches stand in for other processors.
ARITHMETICS = [
    "OMP_NUM_THREADS=1",
    "OMP_NUM_THREADS=2",
    "OMP_NUM_THREADS=1 ATEN_CPU_CAPABILITY=avx2 MKL_CBWR=COMPATIBLE ONEDNN_MAX_CPU_ISA=AVX2",
    "OMP_NUM_THREADS=1 ATEN_CPU_CAPABILITY=default MKL_CBWR=SSE4_2 ONEDNN_MAX_CPU_ISA=SSE41",
]


def smoke(name, arithmetic):
    settings = dict(setting.split("=") for setting in arithmetic.split())
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "analysis", "run", name, "--preset", "smoke", "--out", out]
        subprocess.run(command, env=os.environ | settings, check=True)
        return analysis.load(f"{out}/{name}.nc")


for name in sys.argv[1:] or STUDIES:
    first, *others = (smoke(name, arithmetic) for arithmetic in ARITHMETICS)
    pin(name, first, others)
