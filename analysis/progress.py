"""Progress bars for work that turns out to be long."""

import os
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")

PATIENCE = 1.0  # Seconds without a bar. A notebook pays for every widget, shown or not.


def progress(items: Iterable[T], description: str) -> Iterator[T]:
    """Yield the items, with a bar in a notebook or terminal. ANALYSIS_PROGRESS=0 turns it off."""
    wanted = os.environ.get("ANALYSIS_PROGRESS") != "0"
    total = len(items) if isinstance(items, Sized) else None
    started, remaining = time.monotonic(), iter(items)
    for done, item in enumerate(remaining, 1):
        yield item
        if wanted and done != total and time.monotonic() - started > PATIENCE:
            from tqdm.auto import tqdm

            yield from tqdm(remaining, description, total, initial=done, leave=False)
