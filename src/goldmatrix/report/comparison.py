"""What ``compare`` found, and how it is printed. Each function that prints returns the exit code."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from goldmatrix.report.console import show, show_table
from goldmatrix.report.kinds import kind_sentence
from goldmatrix.report.wording import moves, tally
from goldmatrix.results import CaseResult, CellResult, Comparison, Difference
from goldmatrix.sentences import MOST_OUTPUTS, counted, fault, some

Agreement = Literal["identical", "close", "inconclusive", "different", "skipped", "not compared"]

_MOST_SHOWN = 25


@dataclass
class Pair:
    """One case of two runs, or one tensor of two files."""

    name: str
    verdict: Agreement
    reason: str = ""
    outputs: Sequence[tuple[Comparison, Difference]] = ()

    @classmethod
    def of(cls, name: str, case: CaseResult) -> "Pair":
        """``case`` is the verdict on one side, with the other side for what is expected."""
        outputs = [(c, c.difference) for c in case.comparisons if c.difference]
        if case.verdict in ("failed", "stale"):
            return cls(name, "different", outputs=outputs)
        if case.produced and case.produced.blank:
            return cls(name, "inconclusive", "it is empty, or nothing but NaN and infinity", outputs)
        if case.verdict in ("inconclusive", "unproved"):
            return cls(name, "inconclusive", "rounding is so large that agreement proves little", outputs)
        return cls(name, "identical" if case.verdict == "identical" else "close", outputs=outputs)


@dataclass
class CellPair:
    a: CellResult
    b: CellResult
    changes: dict[str, tuple[str, str]] = field(default_factory=dict)
    items: list[Pair] = field(default_factory=list)


def show_pairs(pairs: Sequence[Pair]) -> int:
    _show_details(pairs)
    show(f"\n{_tally(pairs)}")
    return _conclude(pairs, whole=True)


def show_run_pairs(cells: Sequence[CellPair], unpaired: Sequence[str]) -> int:
    for pair in cells:
        show(f"A {pair.a.id}, B {pair.b.id}", "bold")
        if pair.a.target and pair.b.target:
            show(f"  From A to B: {moves(pair.changes) or 'the same stack'}")
        for side, cell in (("A", pair.a), ("B", pair.b)):
            if cell.emulated:
                show(f"  {side} is emulated.")
            if not cell.complete:
                show(f"  {side} is incomplete: {cell.reason}")
        _show_details(pair.items)
        show()
    show_table([["A", "B", "cases"], *([p.a.id, p.b.id, _tally(p.items)] for p in cells)])
    if unpaired:
        show(f"Without a partner: {some(unpaired)}. Leave cells out with --cell.")
    whole = not unpaired and all(pair.a.complete and pair.b.complete for pair in cells)
    return _conclude([item for pair in cells for item in pair.items], whole=whole)


def _show_details(pairs: Sequence[Pair]) -> None:
    different = [pair for pair in pairs if pair.verdict == "different"]
    for pair in different[:_MOST_SHOWN]:
        show(f"\nDIFFERENT {pair.name}", "bold red")
        lines = [pair.reason] * bool(pair.reason)
        for comparison, difference in [output for output in pair.outputs if output[0].fault][:MOST_OUTPUTS]:
            one_sided = {"missing": "only A has it", "extra": "only B has it"}.get(comparison.fault or "")
            lines.append(f"{comparison.output}: {one_sided or fault(comparison, 'in A')}")
            lines += [f"  {kind_sentence(comparison, difference)}"] * (difference.kind != "structure")
        show("\n".join(f"  {line}" for line in lines))
    if len(different) > _MOST_SHOWN:
        show(f"\n{counted(len(different) - _MOST_SHOWN, 'more difference')}. Narrow them with -k.")
    by_reason: dict[str, list[str]] = {}
    for pair in pairs:
        if pair.verdict in ("inconclusive", "not compared"):
            by_reason.setdefault(f"{pair.verdict.capitalize()}: {pair.reason}", []).append(pair.name)
    for reason, names in list(by_reason.items())[:_MOST_SHOWN]:
        show(f"\n{reason}\n  {some(names)}")
    close = [
        (c.margin, pair.name, c, d)
        for pair in pairs
        if pair.verdict == "close"
        for c, d in pair.outputs
        if c.margin
    ]
    if close:
        _, name, comparison, difference = max(close, key=lambda item: item[0])
        show(
            f"\nNearest to its limit: {name}\n  {comparison.output}: {kind_sentence(comparison, difference)}"
        )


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
