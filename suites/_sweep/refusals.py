"""What a release or a device is known not to do. Any other exception is an error."""

from __future__ import annotations

import contextlib
import re
from typing import Iterator, NamedTuple

from _releases import is_before, needs

from _sweep.inputs import Row
from _sweep.table import Operator
from goldmatrix import skip


class _Refusal(NamedTuple):
    before: str  # the release
    case: str  # a pattern for "<operator> <device> <dtype> <option> <size> <form>"
    message: str  # a pattern for what torch says


_REFUSALS = [
    _Refusal("99", "histc cuda float16 ", "not supported"),
    _Refusal(
        "1.12", " empty ", "non-empty|batch mode|cannot reshape tensor of 0|invalid for input of size 0"
    ),
    _Refusal("1.12", "^(gelu|softmax|log_softmax) .* out$", "keyword argument 'out'|invalid combination"),
    _Refusal("2.0", "^embedding_bag.*float16 ", "to have one of the following scalar types"),
    _Refusal("1.12", "^multi_head_attention .* bfloat16 ", "Only float, byte, and bool types"),
]


def skip_if_too_old(operator: Operator) -> None:
    needs(operator.since, operator.name)


@contextlib.contextmanager
def skip_if_refused(row: Row, device: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, TypeError) as error:
        case = " ".join([row.operator.name, device, row.dtype, row.option, row.size, row.form])
        said = str(error).strip().partition("\n")[0]
        for refusal in _REFUSALS:
            if (
                is_before(refusal.before)
                and re.search(refusal.case, case)
                and re.search(refusal.message, said)
            ):
                skip(f"this release refuses it: {said:.200}")
        raise
