"""Two public datasets whose examples have two labels, read from their own layouts."""

from pathlib import Path

import numpy as np
import pandas as pd

from analysis.data import folders, images, words
from analysis.data.arrays import from_arrays
from analysis.data.splits import Data

MOST_REVIEWS = 100_000  # From each file. That of the books has nine million.


def is_nico(path: Path) -> bool:
    """NICO++ has context/class/image. Folders named train and test are splits, not contexts."""
    contexts = images.folders_in(path)
    if any(
        c.name.lower() in (*folders.TRAIN, *folders.TEST) or images.files_in(c) for c in contexts
    ):
        return False
    return any(images.files_in(kind) for context in contexts for kind in images.folders_in(context))


def read_nico(folder: Path, image_size: int | str) -> Data:
    """Labelled (class, context)."""
    kinds = [kind for context in images.folders_in(folder) for kind in images.folders_in(context)]
    files = [file for kind in kinds for file in images.files_in(kind)]
    labels = [[np.array([file.parts[level] for file in files])] for level in (-2, -3)]
    return from_arrays(str(folder), [images.as_array(files, image_size)], labels)


def review_files(path: Path) -> list[Path]:
    found = sorted(file for file in path.glob("[!.]*") if file.name.endswith((".json", ".json.gz")))
    return [] if len(images.folders_in(path)) > 1 else found  # Then they describe class folders.


def read_reviews(folder: Path, reading: words.Reading) -> Data:
    """Amazon's reviews, a file for each category, labelled (category, rating).

    Those without text, or with more than `text_length` words, are left out.
    """
    rows, text_length = [], reading.length
    for file in review_files(folder):
        category = file.name.partition(".json")[0].removeprefix("reviews_").removesuffix("_5")
        try:
            table = pd.read_json(file, lines=True, nrows=MOST_REVIEWS, dtype=False)
            reviews = table[["reviewText", "overall"]].dropna().itertuples(index=False)
        except (ValueError, KeyError, OSError, EOFError) as error:
            raise ValueError(
                f"{file} is not a whole file of reviews ({error}). Each line must be a JSON object "
                "with reviewText and overall."
            ) from None
        rows += [
            (text, category, rating)
            for text, rating in reviews
            if 0 < len(words.words_of(text)) <= text_length
        ]
    if not rows:
        raise ValueError(f"{folder} has no review of at most {text_length} words.")
    texts, *labels = zip(*rows, strict=True)
    return words.from_texts(str(folder), [texts], [[np.array(y)] for y in labels], reading)
