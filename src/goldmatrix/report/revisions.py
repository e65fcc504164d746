"""What ``golden diff`` found, and how it is printed."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from goldmatrix.report.console import show
from goldmatrix.report.kinds import kind_sentence
from goldmatrix.report.wording import moves, tally
from goldmatrix.results import Comparison, Difference
from goldmatrix.sentences import counted, fault, some

Revision = Literal["replaced", "removed", "added", "accepted", "annotated"]

_MOST_CASES, _MOST_OUTPUTS = 10, 3
_EDITS = {"inputs": "the case draws other inputs", "source": "the case was edited"}
_MEANINGS = {
    "accepted": "another stack's bits, within the tolerance",
    "annotated": "the same tensors, with other envelopes, packs or notes",
}


@dataclass
class Revised:
    """One line of a lock."""

    target: str
    case: str
    action: Revision
    edit: str = ""  # inputs or source, if the case has changed
    changed: dict[str, tuple[str, str]] = field(default_factory=dict)
    by: str = ""
    why: str = ""
    outputs: Sequence[tuple[Comparison, Difference]] = ()  # the new tensors against the old
    fault: str = ""  # why those could not be compared

    @property
    def cause(self) -> str:
        causes = [_MEANINGS.get(self.action), _EDITS.get(self.edit), moves(self.changed)]
        unexplained = "the same case on the same stack" * (self.action == "replaced")
        return "; ".join(filter(None, causes)) or unexplained

    @property
    def margin(self) -> float:
        return max((c.severity for c, _ in self.outputs), default=0.0)


def show_revisions(revisions: Sequence[Revised], *, as_json: bool) -> int:
    """Returns the exit code."""
    if as_json:
        print(json.dumps({"changes": list(map(_as_json, revisions))}, indent=1))
    else:
        groups: dict[tuple[str, ...], list[Revised]] = {}
        for r in sorted(revisions, key=lambda r: (get_args(Revision).index(r.action), -r.margin)):
            groups.setdefault((r.action, r.cause, r.by, r.why), []).append(r)
        for (action, cause, by, why), alike in groups.items():
            show(f"{action.upper()} {counted(len(alike), 'line')}" + f": {cause}" * bool(cause), "bold")
            lines = [f"By {by}" + f": {why}" * bool(why)] * bool(by) + list(_lines(alike))
            show("".join(f"  {line}\n" for line in lines))
        counts = Counter(revised.action for revised in revisions)
        show(tally(counts, Revision) or "No golden changed.")
    return 3 if any(revised.fault for revised in revisions) else 0


def _as_json(revised: Revised) -> dict[str, object]:
    outputs = [
        json.loads(c.model_copy(update={"difference": d}).model_dump_json()) for c, d in revised.outputs
    ]
    return vars(revised) | {"cause": revised.cause, "outputs": outputs}


def _lines(alike: Sequence[Revised]) -> Iterator[str]:
    measured = [revised for revised in alike if revised.outputs or revised.fault]
    if not measured:
        for target in dict.fromkeys(revised.target for revised in alike):
            yield f"{target}: {some([revised.case for revised in alike if revised.target == target])}"
    for revised in measured[:_MOST_CASES]:
        yield f"{revised.case}  {revised.target}"
        if revised.fault:
            yield f"  Not compared: {revised.fault}"
        moved = [pair for pair in revised.outputs if pair[0].fault or pair[0].margin]
        for c, difference in sorted(moved, key=lambda pair: (not pair[0].fault, -pair[0].margin))[
            :_MOST_OUTPUTS
        ]:
            one_sided = {"missing": "it is gone", "extra": "it is new"}.get(c.fault or "")
            sentence = fault(c, "was") if c.fault else kind_sentence(c, difference)
            yield f"  {c.output}: {one_sided or sentence}"
            if c.fault and c.worst:
                yield f"    {kind_sentence(c, difference, 'were')}"
    if rest := measured[_MOST_CASES:]:
        past = sum(revised.margin > 1 for revised in rest)
        yield f"and {len(rest):,} that moved less, {past:,} of them past the limit. Narrow them with -k."
