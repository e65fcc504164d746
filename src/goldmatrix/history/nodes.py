"""Finds the nodes on which cases fail again and again, while they pass on other nodes.

A flaky case also fails on some node, and a scheduler may choose one node for weeks. So a node is named only
if chance is an unlikely cause, and failures that no pass interrupts count once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from goldmatrix.core.findings import BadNode
from goldmatrix.history.series import CURRENT_RUNS, RECENT_RUNS, Outcome, Series
from goldmatrix.history.summary import Entry, Run

_FEWEST_FAILURES, _UNLIKELY = 3, 0.01


@dataclass
class _Record:
    """One series on one node."""

    outcomes: list[bool] = field(default_factory=list)  # True for a failure, but not for its repeats
    onsets: list[Entry] = field(default_factory=list)  # the failures that follow a pass, or stand beside one
    is_contradicted: bool = False  # another node passed beside one of its failures, or in the next run


class _Pooled(NamedTuple):
    cell: str
    entries: set[Entry]  # the cell's recent ones
    onsets: list[Entry]  # of one series


def _records(series: Series) -> dict[str, _Record]:
    """Empty if the series says nothing about nodes."""
    runs, records = series.runs[-RECENT_RUNS:], defaultdict[str, _Record](_Record)
    passing = [{seen.entry.node for seen in run if not seen.is_bad} for run in runs]
    last_pass = max((number for number, nodes in enumerate(passing) if nodes), default=-1)
    for number, run in enumerate(runs):
        for entry, _, is_bad in (seen for seen in run if seen.entry.node):
            record = records[entry.node]
            if not is_bad:
                record.outcomes.append(False)
                continue
            if passing[number] or not number or passing[number - 1]:
                record.onsets.append(entry)
            elif number > last_pass or all(seen.entry.node == entry.node for seen in runs[number - 1]):
                continue
            record.outcomes.append(True)
            record.is_contradicted |= any(nodes - {entry.node} for nodes in passing[number : number + 2])
    has_failed = any(True in record.outcomes for record in records.values())
    return dict(records) if has_failed and len(records) > 1 else {}


def _chances(records: dict[str, _Record]) -> Iterator[tuple[str, float]]:
    """For each node that failed often: how likely it is that chance gave it so many of the failures."""
    often = {node: r.outcomes for node, r in records.items() if sum(r.outcomes) >= _FEWEST_FAILURES}
    since = {node: outcomes[outcomes.index(True) :] for node, outcomes in often.items()}
    # One bad node must not hide another.
    sound = {node: r.outcomes for node, r in records.items() if not all(since.get(node, [False]))}
    for node, outcomes in since.items():
        others = [is_bad for name, own in sound.items() if name != node for is_bad in own]
        passes_since = outcomes[::-1].index(True)
        span = outcomes[: len(outcomes) - passes_since]
        # The span was chosen to fit the failures, which makes them look less likely than they are.
        yield node, _fisher(span, others) * (1 + passes_since) * (1 + span.count(False))


def _fisher(own: Sequence[bool], others: Sequence[bool]) -> float:
    failures, total = sum(own) + sum(others), len(own) + len(others)
    counts = range(sum(own), len(own) + 1)
    ways = sum(math.comb(failures, k) * math.comb(total - failures, len(own) - k) for k in counts)
    return ways / math.comb(total, len(own))


def _failing_across(group: Collection[_Pooled]) -> Iterator[tuple[str, float]]:
    """As ``_chances``, for several series. A run counts once, since its failures may share a cause."""
    onsets = {entry for pooled in group for entry in pooled.onsets}
    counts = Counter(node for node, _ in {(entry.node, entry.run) for entry in onsets})
    passing: dict[str, dict[Run, float]] = defaultdict(dict)  # by node: each run's chance to have no onset
    for entries in {pooled.cell: pooled.entries for pooled in group}.values():
        rate = len(onsets & entries) / len(entries)
        for entry in entries:
            passing[entry.node][entry.run] = passing[entry.node].get(entry.run, 1) * (1 - rate)
    for node in (node for node, count in counts.items() if count >= _FEWEST_FAILURES):
        spread = np.ones(1)
        for chance in passing[node].values():
            spread = np.convolve(spread, [chance, 1 - chance])
        yield node, spread[counts[node] :].sum() * len(passing)


def _bad_across(mixed: dict[Series, dict[str, _Record]]) -> Iterator[str]:
    """A weak GPU fails another case each time, and a large cluster seldom gives a cell the same node."""
    entries, by_case = defaultdict[str, set[Entry]](set), defaultdict[str, list[_Pooled]](list)
    for series, records in mixed.items():
        recent = (seen.entry for run in series.runs[-RECENT_RUNS:] for seen in run)
        entries[series.cell].update(entry for entry in recent if entry.node)
        onsets = [entry for record in records.values() for entry in record.onsets]
        by_case[series.cases[0]].append(_Pooled(series.cell, entries[series.cell], onsets))
    everything = [pooled for group in by_case.values() for pooled in group]
    # Cases that often fail everywhere would drown the rare failures of one node.
    rare = [pooled for pooled in everything if len(pooled.onsets) < _FEWEST_FAILURES]
    in_several_cells = [group for group in by_case.values() if len(group) > 1]
    for groups in ([everything], [rare], in_several_cells):
        chances = (pair for group in groups for pair in _failing_across(group))
        yield from (node for node, chance in chances if chance * len(groups) < _UNLIKELY)


def failures_of_nodes(all_series: Sequence[Series]) -> dict[Series, set[Entry]]:
    """The failures that their node is to blame for."""
    records = {series: own for series in all_series if (own := _records(series))}
    mixed = {s: own for s, own in records.items() if any(r.is_contradicted for r in own.values())}
    blamed = {
        series: {node for node, chance in _chances(own) if chance * len(own) * len(mixed) < _UNLIKELY}
        for series, own in mixed.items()
    }
    bad = {node for nodes in blamed.values() for node in nodes}.union(_bad_across(mixed))
    for series, own in mixed.items():
        if bad.issuperset(contradicted := {node for node, record in own.items() if record.is_contradicted}):
            blamed[series] |= contradicted
    failures = {
        series: {e for node in nodes for e in _own_failures(series, node, nodes)}
        for series, nodes in blamed.items()
    }
    return {series: own for series, own in failures.items() if own}


def _own_failures(series: Series, node: str, bad: set[str]) -> Iterator[Entry]:
    """After the last pass on another node, the case itself may have broken."""
    outcomes = [seen for run in series.runs for seen in sorted(run, key=lambda seen: not seen.is_bad)]
    end = max(n for n, seen in enumerate(outcomes) if not seen.is_bad and seen.entry.node != node)
    last, passes = None, 0
    for number, (entry, _, is_bad) in enumerate(outcomes):
        if entry.node != node:
            if number > end and entry.node not in bad:
                return
        elif not is_bad:
            passes += 1
        elif number < end or (
            last and passes < _FEWEST_FAILURES and last.changes_to(entry).keys() <= {"commit"}
        ):
            last, passes = entry, 0
            yield entry


def bad_nodes(failures: dict[Series, set[Entry]]) -> Iterator[BadNode]:
    """Leaves out a node that has since been mended, or that no run uses any more."""
    blamed = {series: {entry.node for entry in entries} for series, entries in failures.items()}
    for node in sorted({node for nodes in blamed.values() for node in nodes}):
        own = [series for series, nodes in blamed.items() if node in nodes]
        worst: dict[Run, Outcome] = {}
        for series in own:
            for seen in (
                seen for run in series.runs[-RECENT_RUNS:] for seen in run if seen.entry.node == node
            ):
                if seen.entry in failures[series] or not (seen.is_bad or seen.entry.run in worst):
                    worst[seen.entry.run] = seen
        line = sorted(worst.values(), key=lambda seen: seen.entry.run.started)
        if not (bad := [number for number, seen in enumerate(line) if seen.is_bad]):
            continue
        last = line[bad[-1]].entry
        rate = (len(bad) + 1) / (bad[-1] - bad[0] + 3)
        lately = (seen for series in own for run in series.runs[-CURRENT_RUNS:] for seen in run)
        if (1 - rate) ** (len(line) - 1 - bad[-1]) < _UNLIKELY or not any(s.entry is last for s in lately):
            continue
        cases: dict[str, list[str]] = defaultdict(list)
        for series in own:
            cases[series.cell] += series.cases
        yield BadNode(
            node=node,
            cases={cell: sorted(ids) for cell, ids in cases.items()},
            bad_runs=len(bad),
            runs=len(line) - bad[0],
            first_bad=line[bad[0]].entry.place,
            last_bad=last.place,
            changed=_unlike_peer(last, own),
        )


def _unlike_peer(entry: Entry, own: Sequence[Series]) -> dict[str, tuple[str, str]]:
    outcomes = (seen for series in own if series.cell == entry.cell for run in series.runs for seen in run)
    peers = [seen.entry for seen in outcomes if not seen.is_bad and seen.entry.node != entry.node]
    before = [peer for peer in peers if peer.run.started <= entry.run.started]
    peer = max(before or peers, key=lambda peer: peer.run.started)
    return {name: pair for name, pair in peer.changes_to(entry).items() if name not in ("node", "commit")}
