"""The reports that every run writes beside its results.json."""

from pathlib import Path

from goldmatrix.core.files import short_path
from goldmatrix.core.results import Results
from goldmatrix.report.html import as_html
from goldmatrix.report.junit import as_junit
from goldmatrix.report.markdown import as_markdown
from goldmatrix.run.own_files import HTML_FILE, JUNIT_FILE, MARKDOWN_FILE


def make_reports(results: Results, folder: Path) -> dict[str, str]:
    return {
        JUNIT_FILE: as_junit(results, str(folder)),
        MARKDOWN_FILE: as_markdown(results, short_path(folder)),
        HTML_FILE: as_html(results, short_path(folder)),
    }
