"""What ``compare`` finds for two runs or two files, A and B."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from goldmatrix.core.cell import Changes
from goldmatrix.core.results import CaseResult, CellResult, Comparison

Agreement = Literal["identical", "close", "inconclusive", "different", "skipped", "not compared"]


@dataclass
class Pair:
    """One case of two runs, or one tensor of two files."""

    name: str
    verdict: Agreement
    reason: str = ""
    outputs: Sequence[Comparison] = ()

    @classmethod
    def of(cls, name: str, case: CaseResult) -> "Pair":
        """``case`` is the verdict on one side, with the other side for what is expected."""
        outputs = case.comparisons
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
    changes: Changes = field(default_factory=dict)
    items: list[Pair] = field(default_factory=list)
