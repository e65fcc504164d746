"""The options of ``run``, ``validate`` and ``report``."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from goldmatrix.core.options import Keywords, ProjectOptions, options_class
from goldmatrix.project.options import CellOptions


@options_class
class RunOptions(CellOptions, Keywords):
    suite: Sequence[str] = ()
    timeout: float | None = None
    prefix: Path | None = None
    new_reference: bool = False
    reference_python: str = ""
    baseline: str = ""
    is_validation: bool = False  # the acceptance suite then joins smoke, unless --suite is given

    require_golden: bool = False
    strict: bool = False
    exact: bool = False

    out: Path | None = None
    slim: bool = False
    for_recording: bool = False
    resume: bool = False
    runs: Sequence[Path] = ()  # the one to resume

    shards: int | None = None
    shard: str = ""
    each_node: bool = False
    nodes: int | None = None
    repeat: int | None = None
    duration: str = ""
    # Only a submitted job gets these.
    each_gpu: bool = False  # --each-node, as its jobs see it
    done: frozenset[str] = frozenset()  # the cases that an earlier job has judged
    only: frozenset[str] = frozenset()
    repeats: int = 1

    def wants_case(self, case_id: str) -> bool:
        if case_id in self.done or (self.only and case_id not in self.only):
            return False
        if self.shard:
            # The id alone decides, so that every case has one shard, whatever else each job finds.
            number, total = map(int, self.shard.split("/"))
            if int.from_bytes(hashlib.sha256(case_id.encode()).digest()[:8]) % total != number - 1:
                return False
        return self.matches(case_id)

    @property
    def is_part(self) -> bool:
        """True if other jobs have the rest of the cell's cases."""
        return bool(self.shard or self.done or self.only)


@options_class
class MergeOptions(ProjectOptions):
    runs: Sequence[Path]
    expect: Path | None = None
    out: Path | None = None
    add_to_history: bool = False
