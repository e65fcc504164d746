"""All that one verdict rests on.

Tensors are given as mappings, which may load on first use: a case with known bits then reads none.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from goldmatrix.core.cell import Target
from goldmatrix.core.results import CaseResult, Produced
from goldmatrix.judge.known_issues import CellIssues
from goldmatrix.judge.tolerances_yaml import Policy
from goldmatrix.portable.envelope import Envelope, Replay
from goldmatrix.portable.tensors import Tensors

Stack = Mapping[str, str]


@dataclass(frozen=True)
class Setting:
    """What the cases of one cell share."""

    policy: Policy
    target: Target
    stack: Stack = field(default_factory=dict)
    issues: CellIssues = field(default_factory=CellIssues)
    runs_cpu_kernels: bool = False
    baseline: Mapping[str, CaseResult] = field(default_factory=dict)  # what another build gave, by case


@dataclass(frozen=True, kw_only=True)
class Expected:
    """A golden or a reference, with the digests of the inputs and the code that gave it."""

    tensors: Tensors
    digest: str = ""
    inputs: str = ""
    source: str = ""
    stack: Stack = field(default_factory=dict)
    draws: str = ""  # the digest of the values from torch's generator that it was computed with

    def is_current(self, produced: Produced) -> bool:
        return (self.inputs, self.source) == (produced.inputs, produced.source)


@dataclass(frozen=True, kw_only=True)
class ExpectedGolden(Expected):
    reference: str = ""  # the digest of the reference that it passed
    accepted_bits: Collection[str] = ()
    accepted_stacks: Sequence[Stack] = ()

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return self.stack, *self.accepted_stacks

    def knows(self, produced: Produced) -> bool:
        return self.inputs == produced.inputs and produced.digest in (self.digest, *self.accepted_bits)


class Ending(NamedTuple):
    """Why a case gave nothing to compare."""

    status: str  # skipped, no-kernel, gone, invariant, raised, crash or timeout
    message: str = ""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    setting: Setting
    case_id: str
    run: Produced | Ending
    outputs: Tensors = field(default_factory=dict)
    golden: ExpectedGolden | None = None
    stored: Expected | None = None  # the reference in the lock
    stored_envelopes: Mapping[str, Envelope] = field(default_factory=dict)
    computed: Expected | None = None  # the reference that this run computed, from today's code
    computed_envelopes: Mapping[str, Envelope] = field(default_factory=dict)
    # If the run drew other values than the stored reference: today's reference for the stored draws.
    control: Tensors | None = None
    load_replay: Callable[[], Replay | None] = lambda: None
    # The replay's decisions were recorded in a second run. These are its outputs, if they have other bits.
    rerun_outputs: Tensors | None = None

    @property
    def is_settled(self) -> bool:
        """True if the outputs have the golden's bits, and the reference that those passed is unchanged."""
        run, golden = self.run, self.golden
        if not (isinstance(run, Produced) and golden and golden.knows(run)):
            return False
        same_reference = self.stored is None or self.stored.digest == golden.reference
        return not run.has_reference or (same_reference and golden.is_current(run))

    @property
    def has_other_draws(self) -> bool:
        """Whether the run drew other random values than those of the stored reference."""
        return self._drew_otherwise_than(self.stored)

    @property
    def golden_has_other_draws(self) -> bool:
        return self._drew_otherwise_than(self.golden)

    def _drew_otherwise_than(self, side: Expected | None) -> bool:
        run, golden = self.run, self.golden
        if not (side and side.draws and isinstance(run, Produced) and run.draws not in ("", side.draws)):
            return False
        # On the stack that drew those values, others mean that the code has changed. A call that pytest
        # checks has no source, and may get other arguments.
        return not (
            run.source and golden and (golden.draws, golden.stack) == (side.draws, self.setting.stack)
        )

    def without_golden(self) -> "Evidence":
        return dataclasses.replace(self, golden=None)

    def without_records(self) -> "Evidence":
        """As if the case had never been recorded."""
        return dataclasses.replace(self, golden=None, stored=None, stored_envelopes={})
