"""One loader for the embedded data, the standard datasets and your own files."""

# ruff: noqa: F401
from analysis.data.containers import Data, Split
from analysis.data.loading import load
from analysis.data.texts import Corpus, load_text
