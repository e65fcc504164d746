"""Prints what ``golden diff`` found."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from goldmatrix.core.console import show
from goldmatrix.core.sentences import counted, fault, moves, some, tally
from goldmatrix.goldens.diff import Revised, Revision
from goldmatrix.report.differences import kind_sentence

_MOST_CASES, _MOST_OUTPUTS = 10, 3
_EDITS = {"inputs": "the case draws other inputs", "source": "the case was edited"}
_MEANINGS = {
    "accepted": "another stack's bits, within the tolerance",
    "annotated": "the same tensors, with other envelopes, packs or notes",
}


def _cause(revised: Revised) -> str:
    causes = [_MEANINGS.get(revised.action), _EDITS.get(revised.edit), moves(revised.changed)]
    unexplained = "the same case on the same stack" if revised.action == "replaced" else ""
    return "; ".join(filter(None, causes)) or unexplained


def show_revisions(revisions: Sequence[Revised], *, as_json: bool) -> int:
    """Returns the exit code."""
    if as_json:
        print(json.dumps({"changes": list(map(_as_json, revisions))}, indent=1))
    else:
        groups: dict[tuple[str, ...], list[Revised]] = {}
        for r in sorted(revisions, key=lambda r: (get_args(Revision).index(r.action), -r.margin)):
            groups.setdefault((r.action, _cause(r), r.by, r.why), []).append(r)
        for (action, cause, by, why), alike in groups.items():
            heading = f"{action.upper()} {counted(len(alike), 'lock line')}"
            show(f"{heading}: {cause}" if cause else heading, "bold")
            lines = list(_lines(alike))
            if by:
                lines.insert(0, f"By {by}: {why}" if why else f"By {by}")
            show("".join(f"  {line}\n" for line in lines))
        counts = Counter(revised.action for revised in revisions)
        show(tally(counts, Revision) or "No golden changed.")
    return 3 if any(revised.fault for revised in revisions) else 0


def _as_json(revised: Revised) -> dict[str, object]:
    outputs = [json.loads(comparison.model_dump_json()) for comparison in revised.outputs]
    return vars(revised) | {"cause": _cause(revised), "outputs": outputs}


def _lines(alike: Sequence[Revised]) -> Iterator[str]:
    measured = [revised for revised in alike if revised.outputs or revised.fault]
    if not measured:
        for target in dict.fromkeys(revised.target for revised in alike):
            yield f"{target}: {some([revised.case for revised in alike if revised.target == target])}"
    for revised in measured[:_MOST_CASES]:
        yield f"{revised.case}  {revised.target}"
        if revised.fault:
            yield f"  Not compared: {revised.fault}"
        moved = [c for c in revised.outputs if c.fault or c.margin]
        for c in sorted(moved, key=lambda c: -c.severity)[:_MOST_OUTPUTS]:
            one_sided = {"missing": "it is gone", "extra": "it is new"}.get(c.fault or "")
            sentence = fault(c, "was") if c.fault else kind_sentence(c)
            yield f"  {c.output}: {one_sided or sentence}"
            if c.fault and c.worst:
                yield f"    {kind_sentence(c, 'were')}"
    if rest := measured[_MOST_CASES:]:
        past = sum(revised.margin > 1 for revised in rest)
        yield f"and {len(rest):,} that moved less, {past:,} of them past the limit. Narrow them with -k."
