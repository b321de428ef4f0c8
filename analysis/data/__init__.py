"""One loader for the embedded data, the standard datasets and your own files."""

from analysis.data.containers import Data, Split
from analysis.data.loading import load
from analysis.data.texts import Corpus, load_text

__all__ = ["Corpus", "Data", "Split", "load", "load_text"]
