"""Posts what is new in a run to an incoming webhook of Slack or Mattermost."""

import itertools
import os

from goldmatrix.core.results import Results
from goldmatrix.core.sentences import printable
from goldmatrix.portable.secrets import Mask
from goldmatrix.report.history import history_headline, new_items
from goldmatrix.report.summary import headline

VARIABLE = "GOLDMATRIX_WEBHOOK"
_MOST_ITEMS, _LONGEST_LINE = 4, 200
# Slack reads <...> as a link or a mention even in a code block, and Mattermost shows its escapes as they are.
_PLAIN = str.maketrans({"<": "\u2039", ">": "\u203a", "`": "'", "\n": " "})


def post_news(results: Results, run: str) -> str:
    """``run`` is the run's folder. Returns what went wrong, in words that never hold the URL."""
    url = os.environ.get(VARIABLE, "").strip()
    if not (url and (text := _message(results, run))):
        return ""
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3 import Retry

    # Tomorrow the failure is no longer new, so this is its only message.
    again = Retry(3, read=0, backoff_factor=1, allowed_methods=None, status_forcelist=(429, 502, 503, 504))
    try:
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=again.new(respect_retry_after_header=False)))
            status = session.post(url, json={"text": text}, timeout=10, allow_redirects=False).status_code
    except (OSError, ValueError) as error:
        return f"The webhook got no message: {type(error).__name__}. Check {VARIABLE}."
    return "" if status < 300 else f"The webhook got no message: it answered {status}. Check {VARIABLE}."


def _message(results: Results, run: str) -> str:
    """Empty if nothing is new. Without its history, a run that didn't pass may be news, and so is posted."""
    found = results.history
    if found is None or not ((items := new_items(found)) or (not found.runs and results.exit_code)):
        return ""
    lines = [headline(results), history_headline(found), *found.problems[:1]]
    for _, title, rest in items[:_MOST_ITEMS]:
        lines += ["", title, *(f"  {line}" for line in rest)]
    if not found.runs:
        failed = (
            f"{c.id}  in {cell.title}" for cell in results.cells for c in cell.cases if results.gates.fail(c)
        )
        lines += [f"FAILED {title}" for title in itertools.islice(failed, _MOST_ITEMS)]
    if len(items) > _MOST_ITEMS:
        lines += ["", f"and {len(items) - _MOST_ITEMS:,} more"]
    mask = Mask(os.environ)
    block = "\n".join(printable(mask(line)).translate(_PLAIN)[:_LONGEST_LINE] for line in lines)
    if results.ci_job:
        return f"goldmatrix: {results.ci_job}\n```\n{block}\n```"
    return f"goldmatrix\n```\n{block}\n\nReport: {printable(run).translate(_PLAIN)}\n```"
