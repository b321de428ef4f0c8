"""Two layouts whose examples have two labels: folders of contexts, and Amazon's reviews."""

from pathlib import Path

import numpy as np
import pandas as pd

from analysis.data import folders, images, labels, words
from analysis.data.request import Request, listed
from analysis.data.splits import Data

MOST_REVIEWS = 100_000  # From each file. That of the books has nine million.

_LEVELS = {"class": -1, "context": -2}  # In context/class.
_NICO = {"autumn", "dim", "grass", "outdoor", "rock", "water"}


def has_contexts(request: Request, path: Path) -> bool:
    """Whether it holds context/class/image, and is asked for so or has the contexts of NICO++."""
    outer = images.folders_in(path)
    names = [folder.name for folder in outer]
    if folders.split_names(names) or any(map(images.files_in, outer)):
        return False
    inner = [{k.name for k in images.folders_in(c) if images.files_in(k)} for c in outer]
    if not any(inner):
        return False
    if request.labels:
        if {*request.labels} <= {*_LEVELS}:
            return True
        raise ValueError(f"{path} can have the labels {listed(_LEVELS)}. Give those, or none.")
    shared = sorted(set.intersection(*inner))
    if {*names} <= _NICO and shared:
        return True
    if len(shared) > 1:
        raise ValueError(
            f"the classes may be {listed(names)}, or their subfolders {listed(shared)}. Pass "
            "label='context' for the former, label='class' for the latter, or a list of both."
        )
    return False


def read_contexts(request: Request, folder: Path) -> Data:
    kinds = [kind for context in images.folders_in(folder) for kind in images.folders_in(context)]
    files = {file: kind for kind in kinds for file in folders.files(kind) if images.is_image(file)}
    levels = [_LEVELS[name] for name in request.labels or _LEVELS]
    names = [np.array([kind.parts[at] for kind in files.values()]) for at in levels]
    return folders.of_images(request, [*files], labels.of_arrays(request, names))


def review_files(path: Path) -> list[Path]:
    found = sorted(file for file in path.glob("[!.]*") if file.name.endswith((".json", ".json.gz")))
    describe_images = len(images.folders_in(path)) > 1 or images.files_in(path)
    return [] if describe_images else found


def read_reviews(request: Request, folder: Path) -> Data:
    """Amazon's reviews, a file for each category, labelled (category, rating).

    Those without text, or with more than `text_length` words, are left out.
    """
    rows, text_length = [], request.text_length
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
    request.note(
        f"Of each file's first {MOST_REVIEWS:,}, reviews of 1 to {text_length} words are kept."
    )
    texts, *columns = zip(*rows, strict=True)
    return words.labelled(request, texts, labels.of_arrays(request, [*map(np.array, columns)]))
