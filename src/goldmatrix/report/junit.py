"""junit.xml: a test suite for each cell. What was not judged is an error, never a pass."""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from goldmatrix.files import write_text
from goldmatrix.report.wording import details, printable
from goldmatrix.results import CellResult, Results

_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def write_junit(results: Results, path: Path) -> None:
    root = ElementTree.Element("testsuites", name="goldmatrix", time=f"{results.seconds:.3f}")
    for cell in results.cells:
        suite = ElementTree.SubElement(root, "testsuite", name=cell.id, time=f"{cell.seconds:.3f}")
        _fill(suite, results, cell, str(path.parent))
        _count(suite)
    _count(root)
    ElementTree.indent(root)
    write_text(path, f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n')


def _fill(suite: ElementTree.Element, results: Results, cell: CellResult, run: str) -> None:
    def add(name: str, seconds: float, tag: str = "", kind: str = "", text: str = "") -> None:
        # GitLab drops a case whose class and name it has seen, so the class is the cell.
        test = ElementTree.SubElement(suite, "testcase", classname=cell.id, name=printable(name))
        test.set("time", f"{seconds:.3f}")
        if tag:
            message = printable(f"{kind}: {text}".partition("\n")[0])
            ElementTree.SubElement(test, tag, type=kind, message=message).text = printable(text)

    for case in cell.cases:
        if results.gates.fail(case):
            tag = "error" if case.verdict == "error" else "failure"
            add(case.id, case.seconds, tag, case.verdict, "\n".join(details(results, cell, case, run)))
        elif case.verdict in ("skipped", "known", "inconclusive") or not case.evidence:
            add(case.id, case.seconds, "skipped", case.verdict, case.reason)
        else:
            add(case.id, case.seconds)
    for unjudged in cell.unjudged:
        add(unjudged.id, 0, "error", "unjudged", unjudged.reason)
    if cell.reason:
        add("the cell", 0, "error", "unrun", cell.reason)


def _count(element: ElementTree.Element) -> None:
    tags = Counter(node.tag for node in element.iter())
    element.set("tests", str(tags["testcase"]))
    for attribute, tag in _COUNTS.items():
        element.set(attribute, str(tags[tag]))
