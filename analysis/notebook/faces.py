"""The live face of a standing output. While its kernel runs, it hides the copy that is saved."""

from collections.abc import Callable
from functools import partial

import ipywidgets
from IPython.display import display

from analysis.notebook import tables
from analysis.notebook.experiments import View
from analysis.notebook.live import LiveStudy, in_batch
from analysis.notebook.outputs import DIMMED, Standing
from analysis.notebook.setting import Setting
from analysis.notebook.sheets import Sheet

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


class Live(ipywidgets.VBox):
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


def face_of(standing: Standing) -> Face:
    face = Face()

    def show() -> None:
        face.show(standing.sheet, standing.notice, bool(standing.outdated))

    show()
    standing.watchers.append(show)
    return face


def show_words(
    study: LiveStudy, sheet: Sheet, remake: Callable[[Setting], Sheet] | None, advice: str
) -> None:
    _show(Standing(study, sheet, remake, advice), with_picture=False)


def show_view(view: View) -> None:
    remake = partial(Sheet.of_view, view)
    advice = "It is drawn again when its experiments have run."
    _show(Standing(view.study, remake(view.study.now()), remake, advice), with_picture=True)


def _show(standing: Standing, *, with_picture: bool) -> None:
    standing.keep(with_picture=with_picture)
    if not in_batch():
        display(Live(face_of(standing)))
