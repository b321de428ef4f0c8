"""Progress bars for work that turns out to be long."""

import os
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

PATIENCE = 1.0  # Seconds without a bar. A notebook pays for every widget, shown or not.

Follower = Callable[[str, int, int | None], None]  # Gets the description, items done, and total.

_follower: ContextVar[Follower | None] = ContextVar("follower", default=None)


@contextmanager
def followed_by(follower: Follower) -> Iterator[None]:
    """Call it before each item, in place of showing bars. It may raise, to stop the work."""
    token = _follower.set(follower)
    try:
        yield
    finally:
        _follower.reset(token)


def report(description: str, done: int, total: int) -> None:
    """Tell the follower, if there is one, of work that is going on elsewhere."""
    if follower := _follower.get():
        follower(description, done, total)


def tell(news: str, since: float) -> None:
    """Print an early result of work that has been long `since` that monotonic time."""
    if os.environ.get("ANALYSIS_PROGRESS") != "0" and time.monotonic() - since > PATIENCE:
        print(news, file=sys.stderr, flush=True)


def progress(items: Iterable[T], description: str) -> Generator[T, None, None]:
    """Yield the items, with a bar in a notebook or terminal. ANALYSIS_PROGRESS=0 turns it off."""
    follower = _follower.get()
    wanted = follower is None and os.environ.get("ANALYSIS_PROGRESS") != "0"
    total = len(items) if isinstance(items, Sized) else None
    started, remaining = time.monotonic(), iter(items)
    for done, item in enumerate(remaining, 1):
        if follower:
            follower(description, done - 1, total)
        yield item
        if wanted and done != total and time.monotonic() - started > PATIENCE:
            from tqdm.auto import tqdm

            yield from tqdm(remaining, description, total, initial=done, leave=False)
