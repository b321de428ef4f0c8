"""Each file here holds an article's sentences against the numbers that they describe.

The default runs are kept beside the tests. tests/test_evidence.py checks that they are of today's
protocols and defaults, and `make notebooks` renews them.
"""

from pathlib import Path

import pytest
import torch

import analysis
from analysis import catalogue
from analysis.plotting import collected
from analysis.runtime import seeded


class Article:
    def __init__(self, name):
        self.name = name
        cells = catalogue.cells(catalogue.find(name))
        prose = " ".join(cell["source"] for cell in cells if cell["cell_type"] == "markdown")
        self.code = [cell["source"] for cell in cells if cell["cell_type"] == "code"]
        self.prose = " ".join(prose.split())

    def run(self, first, last):
        """The names that its code cells bind, from the one with the `first` words to the `last`."""
        start = next(i for i, source in enumerate(self.code) if first in source)
        end = next(i for i, source in enumerate(self.code) if last in source)
        names = {"torch": torch}
        with seeded(0), collected():
            exec("\n".join(self.code[start : end + 1]), names)
        return names

    def says(self, words):
        return words in self.prose

    def result(self, experiment):
        """Of the default run."""
        return analysis.load(Path(__file__).with_name(f"{self.name}.nc"))[experiment].to_dataset()

    def verdicts(self, experiment):
        """Of the default run, by claim."""
        claims = self.result("claims")
        return claims.verdict[claims.experiment == experiment].to_series().to_dict()


@pytest.fixture
def article(request):
    """The one that the test's file is named after."""
    return Article(request.path.stem.removeprefix("test_"))
