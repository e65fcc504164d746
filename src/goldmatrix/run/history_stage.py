"""Adds a run to its history, and finds out what is new in it. Nothing here can change a verdict."""

from pathlib import Path

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.findings import Findings
from goldmatrix.core.results import Results
from goldmatrix.store import Files


def consult_history(files: Files, results: Results, folder: Path, *, add: bool) -> Findings:
    news, problems = Findings(), list[str]()
    try:
        news = _consult(files, results, folder, add, problems)
    except KeyboardInterrupt:
        problems.append("The history was not read: interrupted.")
    except Exception as error:  # even a fault of ours, or of a library, must leave the verdicts their report
        cause = str(error) if isinstance(error, UnavailableError) else repr(error)
        problems.append(f"The history was not read: {cause}.")
    news.problems = problems
    return news


def _consult(files: Files, results: Results, folder: Path, add: bool, problems: list[str]) -> Findings:
    # pyarrow takes a fifth of a second to import, which a run without a history is spared.
    from goldmatrix.history.findings import news_of
    from goldmatrix.history.order import by_architecture, in_order
    from goldmatrix.history.storage import History
    from goldmatrix.history.summary import summarise

    history, own = History(files), summarise(results, folder)
    if add:
        how = "'goldmatrix history --add RUN' adds it"
        try:
            history.add(own)
            how = f"The next run on this machine adds it, or else {how}"
            history.send()
        except UnavailableError as error:
            problems.append(f"This run is not in the history yet: {error}. {how}.")
    summaries, unread = history.read()
    problems += unread
    same = {own.run.id, *own.run.parts}
    others = [s for s in summaries if same.isdisjoint({s.run.id, *s.run.parts})]
    return news_of(by_architecture([*in_order([s for s in others if s.run.started <= own.run.started]), own]))
