"""Prints what ``compare`` found. The public functions return the exit code."""

from collections import Counter
from collections.abc import Sequence

from goldmatrix.core.console import show, show_table
from goldmatrix.core.sentences import MOST_OUTPUTS, counted, fault, moves, some, tally, worst_first
from goldmatrix.diagnose.pairs import Agreement, CellPair, Pair
from goldmatrix.report.differences import kind_sentence

_MOST_SHOWN = 25


def show_pairs(pairs: Sequence[Pair]) -> int:
    _show_details(pairs)
    show(f"\n{_tally(pairs)}")
    return _conclude(pairs, whole=True)


def show_run_pairs(cells: Sequence[CellPair], unpaired: Sequence[str]) -> int:
    for pair in cells:
        show(f"A {pair.a.title}, B {pair.b.title}", "bold")
        if pair.a.target and pair.b.target:
            show(f"  From A to B: {moves(pair.changes) or 'the same stack'}")
        for side, cell in (("A", pair.a), ("B", pair.b)):
            if cell.emulated:
                show(f"  {side} is emulated.")
            if not cell.complete:
                show(f"  {side} is incomplete: {cell.reason}")
        _show_details(pair.items)
        show()
    show_table([["A", "B", "cases"], *([p.a.title, p.b.title, _tally(p.items)] for p in cells)])
    if unpaired:
        show(f"Without a partner: {some(unpaired)}. Leave cells out with --cell.")
    whole = not unpaired and all(pair.a.complete and pair.b.complete for pair in cells)
    return _conclude([item for pair in cells for item in pair.items], whole=whole)


def _show_details(pairs: Sequence[Pair]) -> None:
    different = [pair for pair in pairs if pair.verdict == "different"]
    for pair in different[:_MOST_SHOWN]:
        show(f"\nDIFFERENT {pair.name}", "bold red")
        lines = [pair.reason] if pair.reason else []
        for comparison in worst_first(pair.outputs)[:MOST_OUTPUTS]:
            one_sided = {"missing": "only A has it", "extra": "only B has it"}.get(comparison.fault or "")
            lines.append(f"{comparison.output}: {one_sided or fault(comparison, 'in A')}")
            if kind := kind_sentence(comparison):
                lines.append(f"  {kind}")
        show("\n".join(f"  {line}" for line in lines))
    if len(different) > _MOST_SHOWN:
        show(f"\n{counted(len(different) - _MOST_SHOWN, 'more difference')}. Narrow them with -k.")
    by_reason: dict[str, list[str]] = {}
    for pair in pairs:
        if pair.verdict in ("inconclusive", "not compared"):
            by_reason.setdefault(f"{pair.verdict.capitalize()}: {pair.reason}", []).append(pair.name)
    for reason, names in list(by_reason.items())[:_MOST_SHOWN]:
        show(f"\n{reason}\n  {some(names)}")
    if close := [(p.name, c) for p in pairs if p.verdict == "close" for c in p.outputs if c.margin]:
        name, nearest = max(close, key=lambda item: item[1].margin)
        show(f"\nNearest to its limit: {name}\n  {nearest.output}: {kind_sentence(nearest)}")


def _tally(pairs: Sequence[Pair]) -> str:
    return tally(Counter(pair.verdict for pair in pairs), Agreement) or "-"


def _conclude(pairs: Sequence[Pair], *, whole: bool) -> int:
    verdicts = {pair.verdict for pair in pairs} - {"skipped"}
    if "different" in verdicts:
        show("DIFFERENT: past the tolerance", "bold red")
        return 1
    if "not compared" in verdicts or not (verdicts - {"inconclusive"} and whole):
        show("INCOMPLETE: not all could be compared, or nothing was proved", "bold yellow")
        return 3
    show("AGREE: the same bits" if verdicts == {"identical"} else "AGREE: within the tolerance", "green")
    return 0
