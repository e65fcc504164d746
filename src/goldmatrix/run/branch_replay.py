"""Orders a branch replay, for a case in which rounding may have flipped a decision, as at a ReLU.

The case runs again in its cell to record its decisions, and then in float64 with those decisions.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from goldmatrix.core.results import BranchReplay
from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.protocol import Order, Outcome
from goldmatrix.runners.local.supervisor import WorkerClient, share_out


def replay_branches(
    limits: Mapping[str, float],
    reaches: Mapping[str, Sequence[float]],
    arithmetic: Arithmetic,
    in_cell: AbstractContextManager[WorkerClient],
    on_cpu: Sequence[WorkerClient],
    reference_limit: float,
) -> dict[str, BranchReplay | str]:
    """``limits`` holds each case's time limit. Returns each case's replay, or why it has none."""
    reruns: dict[str, Outcome] = {}
    found: dict[str, BranchReplay | str] = {}

    def recorded(outcome: Outcome) -> None:
        if outcome.status == "ok":
            reruns[outcome.case] = outcome
        else:
            found[outcome.case] = outcome.message

    def replayed(outcome: Outcome) -> None:
        replay = BranchReplay(envelope=outcome.digest, rerun=reruns[outcome.case].digest)
        found[outcome.case] = replay if outcome.status == "ok" else outcome.message

    with in_cell as worker:
        share_out([Order(case, seconds, "record") for case, seconds in limits.items()], [worker], recorded)
    orders = [
        Order(case, reference_limit, "replay", [arithmetic], r.decisions, reaches[case])
        for case, r in reruns.items()
    ]
    share_out(orders, on_cpu[: len(orders)], replayed)
    return found
