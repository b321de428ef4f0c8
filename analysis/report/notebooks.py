"""An executed notebook as a page that needs no server, no network and no script."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
import nbformat

from analysis import files
from analysis.cli.jobs import page_of

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("analysis.report", "."), autoescape=True)


def record_of(result: Path, created: str) -> dict[str, Any] | None:
    """The metadata of the notebook beside the result, if the result was saved while that ran."""
    if files.was_written(result) and not files.is_untouched(result):
        return None
    with suppress(OSError, ValueError, KeyError, TypeError):
        metadata = json.loads(result.with_suffix(".ipynb").read_bytes())["metadata"]
        start = datetime.fromisoformat(metadata["papermill"]["start_time"])
        end = datetime.fromisoformat(metadata["papermill"]["end_time"])
        if start.replace(microsecond=0) <= datetime.fromisoformat(created) <= end:
            return metadata
    return None


def write_page(notebook: Path, title: str) -> None:
    """A page that was made from this very notebook stays."""
    source = str(files.digest(notebook))
    if page_of(notebook).is_file() and source.encode() in page_of(notebook).read_bytes():
        return
    from nbconvert.filters import strip_ansi
    from nbconvert.filters.highlight import Highlight2HTML
    from pygments.formatters import HtmlFormatter

    page = TEMPLATES.get_template("notebook.html").render(
        title=title,
        source=source,
        cells=nbformat.read(notebook, as_version=4).cells,
        prose=_prose,
        highlighted=Highlight2HTML(pygments_lexer="python"),
        plain=strip_ansi,
        colours=HtmlFormatter().get_style_defs(".highlight"),
    )
    files.write(page_of(notebook), page)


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
