"""Has a case that jumps run again, and its decisions replayed in float64."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from goldmatrix.protocol import Arithmetic, Order, Outcome
from goldmatrix.results import SecondLook
from goldmatrix.runners import Foreman, share_out


def look_again(
    limits: Mapping[str, float],
    reaches: Mapping[str, Sequence[float]],
    arithmetic: Arithmetic,
    in_cell: AbstractContextManager[Foreman],
    on_cpu: Sequence[Foreman],
    reference_limit: float,
) -> dict[str, SecondLook | str]:
    """For each case in ``limits``, which holds its time limit: the second look, or why there is none."""
    reruns: dict[str, Outcome] = {}
    found: dict[str, SecondLook | str] = {}

    def recorded(outcome: Outcome) -> None:
        if outcome.status == "ok":
            reruns[outcome.case] = outcome
        else:
            found[outcome.case] = outcome.message

    def replayed(outcome: Outcome) -> None:
        look = SecondLook(envelope=outcome.digest, rerun=reruns[outcome.case].digest)
        found[outcome.case] = look if outcome.status == "ok" else outcome.message

    with in_cell as supervisor:
        share_out(
            [Order(case, seconds, "record") for case, seconds in limits.items()], [supervisor], recorded
        )
    orders = [
        Order(case, reference_limit, "replay", [arithmetic], r.decisions, reaches[case])
        for case, r in reruns.items()
    ]
    share_out(orders, on_cpu[: len(orders)], replayed)
    return found
