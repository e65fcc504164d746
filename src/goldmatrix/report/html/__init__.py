"""report.html: one file that needs no network."""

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
    """``run`` is the run's folder. The script makes the page, and sets all of the data as text."""
    page, style, script = ((_FOLDER / f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    data = json.dumps(content(results, run), separators=(",", ":"), allow_nan=False)
    return page.format(
        title=html.escape(summary.headline(results)),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", r"\u003c"),
        plain=html.escape(as_markdown(results, run)),
    )
