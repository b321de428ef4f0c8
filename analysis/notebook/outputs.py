"""Outputs that stay in the saved notebook, and that follow its parameters and its code.

After each cell and each run of a button, one that no longer matches is drawn again if its work is
finished, and is otherwise dimmed, under a sentence that says why.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass

import ipywidgets
from IPython import get_ipython
from IPython.display import DisplayHandle, display
from PIL import Image

from analysis.cache import watching
from analysis.notebook import tables
from analysis.notebook.parameters import listed
from analysis.notebook.setting import Setting
from analysis.notebook.sheets import Sheet
from analysis.notebook.study import Study, in_batch
from analysis.notebook.turns import turns

DIMMED = 0.3  # The opacity of what is out of date.
# JupyterLab puts an error in the place of a widget whose kernel has gone.
_HUSH = """<style>
.jp-OutputArea:has(.lab-static):not(:has(.lab-live)) .jupyter-widgets { display: none }
</style>"""
# Only a widget that is alive brings these rules onto the page.
_COVER = f"""<style>
.jp-OutputArea:has(.lab-live) > .jp-OutputArea-child:has(.lab-static),
.jp-OutputArea:has(.lab-live) > .jp-OutputArea-child:has(+ * .lab-under-picture) {{ display: none }}
.lab-live .widget-html-content {{ line-height: normal; overflow-x: auto }}
.lab-live .lab-control .widget-html-content {{ line-height: 28px; overflow: hidden }}
.lab-live td, .lab-live th {{ border-bottom: 1px solid #8883 }}
.lab-live .jupyter-widget-Collapse-header {{ border: none; background: none; font-weight: normal }}
.lab-live .jupyter-widget-Collapse-contents {{ border: none; padding: 0 }}
.lab-outdated {{ opacity: {DIMMED} }}
</style>"""


class Standing:
    """A sheet of the notebook's own values.

    `remake(p)` makes it anew, and computes nothing. `advice` follows the reason for dimming it.
    """

    def __init__(
        self,
        board: "Board",
        sheet: Sheet,
        remake: Callable[[Setting], Sheet] | None,
        advice: str,
        title: str = "",
    ) -> None:
        self.board, self.study, self.sheet, self.title = board, board.study, sheet, title
        self._remake, self._advice = remake, advice
        self.outdated = ""  # Why it is, if it is.
        self.watchers: list[Callable[[], None]] = []
        board.add(self)

    @property
    def notice(self) -> str:
        adopted = self.study.about_adopted(self.sheet.basis.reads)
        return tables.remarks([self.outdated] if self.outdated else adopted)

    def keep(self, *, with_picture: bool) -> None:
        """Put it among the cell's outputs, where it is saved, and read without a kernel."""
        outputs = Outputs()

        def put() -> None:
            sheet, is_dimmed = self.sheet, bool(self.outdated)
            head = self.title + self.notice + _dimmed(sheet.opening, is_dimmed)
            words = _dimmed(sheet.html() + self._values(), is_dimmed)
            text = "\n".join(filter(None, [self.outdated, sheet.text]))
            if with_picture:
                pictures = [*sheet.pictures, *(each.first_picture for each in sheet.explorers)]
                outputs.put_around(head, Picture(pictures, is_dimmed), words, text)
            else:
                outputs.put_words(head + words, text)

        put()
        self.watchers.append(put)

    def show(self, *, with_picture: bool) -> None:
        """Keep it, and show its live face."""
        self.keep(with_picture=with_picture)
        if not in_batch():
            display(Live(self.face()))

    def face(self) -> "Face":
        face = Face()

        def show() -> None:
            face.show(self.sheet, self.notice, bool(self.outdated))

        show()
        self.watchers.append(show)
        return face

    def follow(self, p: Setting) -> None:
        basis = self.sheet.basis
        reasons = basis.changes(p)
        if arrived := basis.arrivals(p):
            reasons.append(f"{', '.join(arrived)} has been run")
        if reasons and self._remake and basis.is_finished(p):
            self.redraw(p)
        elif reasons:
            self.mark(f"Out of date, since {' and '.join(reasons)}. {self._advice}")
        else:
            self.mark("")

    def redraw(self, p: Setting) -> None:
        if self._remake:
            self.sheet = self._remake(p)
            self.mark("")

    def mark(self, outdated: str) -> None:
        self.outdated = outdated
        for watcher in self.watchers:
            watcher()

    def as_html(self) -> str:
        """In one piece, whose pictures only a trusted notebook shows."""
        body = _dimmed(self.sheet.whole() + self._values(), bool(self.outdated))
        return self.title + self.notice + body

    def _values(self) -> str:
        """They stand in for the controls, and stay true when no kernel can reach the output."""
        reads = self.sheet.basis.reads
        values = {name: reads[name] for name in self.study.in_view if name in reads}
        if not (self.sheet.has_result and values):
            return ""
        return tables.paragraphs([f"Computed with {listed(values)}."], tables.QUIET)


class Board:
    """All of a study's standing outputs, by the cell that shows them."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self._of_cells: dict[str, list[Standing]] = {}
        self._new: list[Standing] = []
        if get_ipython():
            turns().after_cell.append(self._after)

    def add(self, standing: Standing) -> None:
        self._new.append(standing)

    def follow(self) -> None:
        everything = [each for cell in [*self._of_cells.values(), self._new] for each in cell]
        try:
            watching.refresh()
            p = self.study.unchecked()
        except ValueError as error:
            for standing in everything:
                standing.mark(f"This may be out of date. {error}")
            return
        for standing in everything:
            try:
                standing.follow(p)
            except Exception as error:  # A figure's code may be in the middle of an edit.
                standing.mark(f"Out of date, and drawing it again fails with {error!r}.")

    def _after(self, cell: str) -> None:
        """A cell that runs again has lost its earlier outputs."""
        self._of_cells[cell], self._new = self._new, []
        self.follow()


class Live(ipywidgets.VBox):
    """While its kernel runs, it hides the copy of its cell's output that is saved."""

    def __init__(self, *children: ipywidgets.Widget) -> None:
        super().__init__([ipywidgets.HTML(_COVER, layout={"display": "none"}), *children])
        self.add_class("lab-live")

    def __repr__(self) -> str:
        return ""  # Without a kernel, the saved copy says it all.


class Face(ipywidgets.VBox):
    """Shows a sheet under a notice."""

    def __init__(self) -> None:
        self.notice, self.words = ipywidgets.HTML(), ipywidgets.HTML()
        self.body = ipywidgets.VBox([self.words])
        self._shown: tuple[Sheet, Sheet | None] | None = None
        super().__init__([self.notice, self.body])

    def show(self, sheet: Sheet, notice: str, is_dimmed: bool, own: Sheet | None = None) -> None:
        """The verdicts of `own` stand beside those of the sheet."""
        self.notice.value = tables.block(notice)
        if is_dimmed:
            self.body.add_class("lab-outdated")
        else:
            self.body.remove_class("lab-outdated")
        if self._shown != (sheet, own):
            self._shown = sheet, own
            beside = {"The notebook's own": own.claims} if own else {}
            self.words.value = tables.block(sheet.whole(beside))
            # An explorer stands above its caption, and below any figure.
            parts = [*sheet.explorers, self.words]
            self.body.children = [self.words, *sheet.explorers] if sheet.pictures else parts


@dataclass(repr=False)
class Picture:
    """Several, one below the other, since a cell's outputs can be replaced but not added to."""

    parts: list[bytes]
    is_dimmed: bool = False

    def _repr_png_(self) -> bytes:
        if len(self.parts) == 1 and not self.is_dimmed:
            return self.parts[0]
        images = [Image.open(io.BytesIO(part)) for part in self.parts]
        size = max(image.width for image in images), sum(image.height for image in images)
        blank = Image.new("RGB", size, "white")
        whole, top = blank.copy(), 0
        for image in images:
            whole.paste(image, (0, top))
            top += image.height
        if self.is_dimmed:
            whole = Image.blend(blank, whole, DIMMED)
        whole.save(file := io.BytesIO(), "png")
        return file.getvalue()

    def __repr__(self) -> str:
        return "<Figure>"


class Outputs:
    """Outputs of a cell, which later calls replace. A live widget in that cell hides them."""

    def __init__(self) -> None:
        self._shown: list[Picture | tables.Shown] = []
        self._handles: list[DisplayHandle | None] = []

    def put_words(self, html: str, text: str = "") -> None:
        self._put([_static(html + _HUSH, text)])

    def put_around(self, head: str, picture: Picture, words: str, text: str = "") -> None:
        if picture.parts:
            self._put([_static(head), picture, _static(words + _HUSH, text, "lab-under-picture")])
        else:
            self._put([_static(head), _static(""), _static(words + _HUSH, text)])

    def _put(self, parts: list[Picture | tables.Shown]) -> None:
        if not self._handles:
            self._handles = [display(part, display_id=True) for part in parts]
        for handle, old, new in zip(self._handles, self._shown, parts, strict=False):
            if handle and new != old:  # Without a shell there is no handle.
                handle.update(new)
        self._shown = parts


def _static(html: str, text: str = "", kind: str = "") -> tables.Shown:
    return tables.Shown(tables.block(html, f"lab-static {kind}"), text)


def _dimmed(html: str, is_dimmed: bool) -> str:
    return f'<div style="opacity:{DIMMED}">{html}</div>' if is_dimmed else html
