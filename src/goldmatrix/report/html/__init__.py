"""HTML pages. Each is one file that needs no network."""

import base64
import hashlib
import html
import json
from pathlib import Path

from goldmatrix.core.results import Results
from goldmatrix.report import summary
from goldmatrix.report.html.content import content
from goldmatrix.report.markdown import as_markdown

_FOLDER = Path(__file__).parent


def as_html(results: Results, run: str) -> str:
    """``run`` is the run's folder."""
    return page("report", summary.headline(results), content(results, run), as_markdown(results, run))


def page(name: str, title: str, data: object, plain: str) -> str:
    """NAME.js makes the page, and sets all of the data as text. Where scripts are off, ``plain`` shows."""

    def read(file: str) -> str:
        return (_FOLDER / file).read_text("utf-8")

    script = read("page.js") + read(f"{name}.js")
    return read("page.html").format(
        title=html.escape(title),
        style=read("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c"),
        plain=html.escape(plain),
    )
