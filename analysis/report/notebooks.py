"""An executed notebook as a page that needs no server, no network and no script."""

from pathlib import Path

import jinja2
import nbformat

from analysis import files
from analysis.batch.jobs import page_of

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("analysis.report", "."), autoescape=True)


def write_page(notebook: Path, title: str) -> Path:
    from nbconvert.filters import strip_ansi
    from nbconvert.filters.highlight import Highlight2HTML
    from pygments.formatters import HtmlFormatter

    page = TEMPLATES.get_template("notebook.html").render(
        title=title,
        cells=nbformat.read(notebook, as_version=4).cells,
        prose=_prose,
        highlighted=Highlight2HTML(pygments_lexer="python"),
        plain=strip_ansi,
        colours=HtmlFormatter().get_style_defs(".highlight"),
    )
    files.write(page_of(notebook), page)
    return page_of(notebook)


def _prose(markdown: str) -> str:
    from latex2mathml.converter import convert
    from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

    class Renderer(IPythonRenderer):
        def inline_math(self, body: str) -> str:
            return _formula(body, "inline")

        def block_math(self, body: str) -> str:
            return _formula(body, "block")

    def _formula(body: str, display: str) -> str:
        try:
            return convert(body, display=display)
        except Exception:  # It has a class for each kind of mistake, and no common one.
            return IPythonRenderer().inline_math(body)

    return MarkdownWithMath(Renderer(escape=False, exclude_anchor_links=True)).render(markdown)
