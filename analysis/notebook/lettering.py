"""A renderer for one figure after another, which mostly have the same words in the same places."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg

_KEPT = 500  # Texts.


class Renderer(RendererAgg):
    """Letters take a third of a figure's time, so a text on an unchanged background is copied."""

    def __init__(self, width: float, height: float, dpi: float) -> None:
        super().__init__(width, height, dpi)
        self._written: dict[int, np.ndarray] = {}

    def draw_text(self, gc: Any, *text: Any, ismath: Any = False, mtext: Any = None) -> None:
        """`text` is its place, words, font and angle. A text of several lines has no `mtext`."""
        write: Any = partial(super().draw_text, gc, *text)
        if mtext is None or gc.get_clip_rectangle():
            write(ismath=ismath, mtext=mtext)
            return
        margin = self.points_to_pixels(mtext.get_fontsize()) / 2
        box = mtext.get_window_extent(self).padded(margin)
        left, bottom, right, top = map(int, box.extents.clip(0))
        pixels = np.asarray(self.buffer_rgba())[::-1][bottom:top, left:right]
        key = hash((*text, ismath, gc.get_rgb(), pixels.tobytes()))
        if key not in self._written:
            write(ismath=ismath, mtext=mtext)
            if len(self._written) == _KEPT:
                self._written.clear()
            self._written[key] = pixels.copy()
        pixels[:] = self._written[key]
