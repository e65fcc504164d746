"""Joins the results of a cell's shards and jobs into one."""

from collections.abc import Sequence

from goldmatrix.core.cell import changes
from goldmatrix.core.results import CaseResult, CellResult, Gates
from goldmatrix.core.sentences import moves, some


def joined(pieces: Sequence[CellResult], gates: Gates) -> CellResult:
    """The cell is complete only if all its pieces are. A case that failed in any piece has failed."""
    first = max(pieces, key=lambda piece: (bool(piece.cases), bool(piece.fingerprint)))
    problems = [piece.reason for piece in pieces if not piece.complete] + _missing_shards(pieces)
    cases: dict[str, CaseResult] = {}
    notes = [note for piece in pieces for note in piece.notes]
    for piece in (piece for piece in pieces if piece.cases):
        own = piece.cases
        if piece.target != first.target:
            problems.append(
                f"its jobs ran on both {first.target} and {piece.target}. Narrow its runner to one"
            )
            # The outputs are dropped, since update-golden would record them for the wrong target.
            own = [case.model_copy(update={"produced": None}) for case in own if gates.fail(case)]
        elif moved := changes(first.fingerprint.stack(), piece.fingerprint.stack()):
            notes.append(f"Its jobs ran on different stacks: {moves(moved)}.")
        cases |= {case.id: case for case in own if not (case.id in cases and gates.fail(cases[case.id]))}
    unjudged = {u.id: u for piece in pieces for u in piece.unjudged if u.id not in cases}
    hosts = {i: host for piece in pieces for host, ids in piece.hosts.items() for i in ids}
    by_host: dict[str, list[str]] = {}
    for case_id in cases:
        by_host.setdefault(hosts[case_id], []).append(case_id)
    whole = {
        "shard": "",
        "cases_by_host": by_host if len(by_host) > 1 else {},
        "cases": list(cases.values()),
        "unjudged": list(unjudged.values()),
        "complete": not problems,
        "reason": "\n  ".join(list(dict.fromkeys(problems))[:3]),
        "notes": list(dict.fromkeys(notes)),
        "upstream": list({fault.name: fault for piece in pieces for fault in piece.upstream}.values()),
        "fallbacks": sorted({name for piece in pieces for name in piece.fallbacks}),
        "nodes": {name: found for piece in pieces for name, found in piece.nodes.items()},
        "nodes_wanted": {i: count for piece in pieces for i, count in piece.nodes_wanted.items()},
        "repeats": [repeats for piece in pieces for repeats in piece.repeats],
        "is_narrowed": any(piece.is_narrowed for piece in pieces),
        "jobs": [job for piece in pieces for job in piece.jobs],
        "gpus": list(dict.fromkeys(gpu for piece in pieces for gpu in piece.gpus)),
        "seconds": sum(piece.seconds for piece in pieces),
    }
    cell = first.model_copy(update=whole)
    cell.conclude(gates)
    return cell


def _missing_shards(pieces: Sequence[CellResult]) -> list[str]:
    """Shards complete each other only if they share out the same cases."""
    found = {(piece.selection, piece.shard) for piece in pieces if piece.shard}
    wholes = {(selection, int(shard.partition("/")[2])) for selection, shard in found if selection}
    needed = {(selection, f"{n}/{total}") for selection, total in wholes for n in range(1, total + 1)}
    missing = sorted({shard for selection, shard in needed - found if ("", shard) not in found})
    hint = ", for the same cases as the other shards" if len(wholes) > 1 else ""
    return [f"there is no result of the shard {some(missing)}{hint}"] if missing else []
