"""One loader for the embedded data, the standard datasets and your own files."""

from analysis.data.loading import load
from analysis.data.splits import Data, Split

__all__ = ["Data", "Split", "load"]
