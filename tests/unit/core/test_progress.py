"""Slow stages show an estimate."""

import types

import pytest

from goldmatrix.core import progress


@pytest.fixture
def log(monkeypatch):
    """A clock that the test sets, and the lines that a stage prints to a log."""
    log = types.SimpleNamespace(now=0.0, lines=[])
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: log.now))
    log.line = progress.CellProgress(
        types.SimpleNamespace(show=lambda *_: False, say=log.lines.append), "cell"
    )
    return log


def test_the_estimate_leaves_out_the_start_of_the_worker(log):
    log.line.begin("references", 10)
    log.now = 1
    log.line.draw()
    log.now = 20
    log.line.draw()
    log.line.advance("a")
    log.now = 50
    log.line.partly("b", 0.5)
    log.line.draw()
    assert log.lines == [
        "cell: 0 of 10 references, 20 s so far",
        "cell: 1 of 10 references, about 8 min left",
    ]
