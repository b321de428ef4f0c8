"""A full disk loses nothing, and exported text stays text."""

import csv
import io
import subprocess
import sys

import pandas as pd
import pytest

from analysis import files
from analysis.notebook import claims

ON_A_FULL_DISK = """
import pathlib, resource, signal, numpy, pytest, xarray, analysis
from analysis import catalogue

old, new = xarray.Dataset({"v": 1}), xarray.Dataset({"v": ("x", numpy.random.rand(100_000))})
analysis.save(old, "r.nc")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
room = resource.getrlimit(resource.RLIMIT_FSIZE)
for limit in (0, 1000, 20_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, room[1]))
    with pytest.raises(OSError, match="r.nc"):
        analysis.save(new, "r.nc")
    with pytest.raises(OSError):
        catalogue.copy_to(pathlib.Path("copies"))
    resource.setrlimit(resource.RLIMIT_FSIZE, room)
    assert analysis.load("r.nc").identical(old)
    assert [file.name for file in pathlib.Path().rglob("*.*")] == ["r.nc"]
analysis.save(new, "r.nc")
assert analysis.load("r.nc").identical(new)
assert catalogue.copy_to(pathlib.Path("copies"))
"""


def test_a_full_disk_leaves_the_old_file_and_the_next_write_works(tmp_path):
    pytest.importorskip("resource")
    done = subprocess.run([sys.executable, "-c", ON_A_FULL_DISK], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("text", ["=1+1", "+cat", "-dog", "@SUM(A1)", "\t=1"])
def test_text_in_a_csv_is_no_formula_and_numbers_stay_numbers(text):
    made = claims.to_dataset([("a-b", claims.greater(text, [-2, -2, -2], 0, text))])
    (row,) = csv.DictReader(io.StringIO(claims.csv(made.expand_dims(model=[text], shift=[-1]))))
    assert row["claim"] == row["control"] == row["model"] == f"'{text}"
    assert (row["experiment"], row["shift"], float(row["effect"])) == ("a-b", "-1", -2)


def test_a_signed_number_stays_a_number_and_a_sum_is_made_text():
    table = pd.DataFrame({"lead": ["+0.014", "-2", "-2+3", "+A1", "=1"]})
    assert files.as_csv(table).split()[1:] == ["+0.014", "-2", "'-2+3", "'+A1", "'=1"]
