"""Outputs that stay in the saved notebook, and that follow its parameters and its code.

After each cell and each run of a button, one that no longer matches is drawn again if its work is
finished, and is otherwise dimmed, under a sentence that says why.
"""

from collections.abc import Callable

import ipywidgets
from IPython import get_ipython
from IPython.display import display

from analysis.cache import watching
from analysis.notebook import tables
from analysis.notebook.parameters import listed
from analysis.notebook.setting import Setting
from analysis.notebook.sheets import Sheet
from analysis.notebook.study import Study
from analysis.notebook.turns import in_batch, turns
from analysis.notebook.widgets import DIMMED, Live, Outputs, Picture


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
        self.outputs = Outputs()
        board.cell_of[self] = None

    @property
    def notice(self) -> str:
        adopted = self.study.about_adopted(self.sheet.basis.reads)
        return tables.remarks([self.outdated] if self.outdated else adopted)

    def keep(self, *, with_picture: bool) -> None:
        """Put it among the cell's outputs, where it is saved, and read without a kernel."""

        def put() -> None:
            sheet, is_dimmed = self.sheet, bool(self.outdated)
            head = self.title + self.notice + _dimmed(sheet.opening, is_dimmed)
            words = _dimmed(sheet.html() + self._values(), is_dimmed)
            text = "\n".join(filter(None, [self.outdated, sheet.text]))
            if with_picture:
                pictures = [*sheet.pictures, *(each.first_picture for each in sheet.explorers)]
                self.outputs.put_around(head, Picture(pictures, is_dimmed), words, text)
            else:
                self.outputs.put_words(head + words, text)

        put()
        self.watchers.append(put)

    def show(self, *, with_picture: bool) -> None:
        """Keep it, and show its live face."""
        self.keep(with_picture=with_picture)
        if not in_batch():
            display(Live(self.face(), self.outputs))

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
        self.cell_of: dict[Standing, str | None] = {}  # None until that cell has ended.
        if get_ipython():
            turns().after_cell.append(self._after)

    def follow(self) -> None:
        everything = [*self.cell_of]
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
        """A cell that runs again has lost its earlier outputs, unless that was a twin of it."""
        for standing, own in [*self.cell_of.items()]:
            if own is None:
                self.cell_of[standing] = cell
            elif own == cell:
                del self.cell_of[standing]
                standing.mark("This may be out of date, since the same code has run again.")
        self.follow()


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


def _dimmed(html: str, is_dimmed: bool) -> str:
    return f'<div style="opacity:{DIMMED}">{html}</div>' if is_dimmed else html
