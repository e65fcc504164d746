"""The share of a run that one job does. If the job is lost, another attempt takes it over."""

import re
from pathlib import Path

from goldmatrix.core.files import short_path
from goldmatrix.core.results import CellResult, Gates
from goldmatrix.project.selection import Assignment
from goldmatrix.run.jobs.attempt import Attempt
from goldmatrix.run.own_files import JOBS_FOLDER
from goldmatrix.run.shards import joined
from goldmatrix.runtimes import short_digest


class Part:
    """A cell, or a shard of one. With ``only``, it is a rerun of those cases, to see if their bits repeat."""

    def __init__(
        self, assignment: Assignment, run: Path, shard: str = "", only: frozenset[str] = frozenset()
    ) -> None:
        self.assignment, self.shard, self.only = assignment, shard, only
        self.title = " ".join(filter(None, [assignment.id, shard, "again" if only else ""]))
        suffix = f"again{short_digest(sorted(only))[:6]}" if only else shard.replace("/", "of")
        self.folder = run / JOBS_FOLDER / ".".join(filter(None, [assignment.id, suffix]))
        self.attempts = Attempt.all_in(self.folder, run)
        self.obstacle = ""  # why it could not be submitted
        self.retries = assignment.runner.retries
        self.resume = f"--resume {short_path(run)}"

    @staticmethod
    def shards_in(run: Path) -> dict[str, int]:
        """The number of shards of each cell that has had a job."""
        names = (re.fullmatch(r"(.*?)(?:\.\d+of(\d+))?", path.name) for path in run.glob(f"{JOBS_FOLDER}/*"))
        return {found[1]: int(found[2] or 1) for found in names if found}

    @property
    def live(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and not self.attempts[-1].is_over else None

    @property
    def is_complete(self) -> bool:
        cells = self.attempts[-1].cells if self.attempts and not self.live else []
        return bool(cells) and all(cell.complete for cell in cells)

    @property
    def wants_job(self) -> bool:
        """Whether to submit a job. One that was preempted or lost is retried, but a failed case never is."""
        if self.obstacle or self.live or self.is_complete:
            return False
        if not self.attempts or not self.attempts[-1].was_watched:
            return True
        return self.retries > 0 and self.attempts[-1].was_preempted_or_lost

    @property
    def done(self) -> frozenset[str]:
        """The cases that have their verdict, and that no later job runs again."""
        return frozenset(() if self.only else (case.id for cell in self._found() for case in cell.cases))

    @property
    def problem(self) -> str:
        """Why the part is not complete."""
        last = self.attempts[-1] if self.attempts else None
        if self.obstacle or last is None:
            return self.obstacle or f"it was not submitted. {self.resume} does that"
        if self.live:
            return f"its job may be running yet. {self.resume} attaches to it"
        if last.job.fault:
            fault = f"job {last.job.id} {last.job.fault}" if last.job.id else last.job.fault
            return f"{fault}\n  {self.resume} runs what is missing"
        return next((cell.reason for cell in last.cells if not cell.complete), "")

    def result(self, planned: CellResult, gates: Gates) -> CellResult:
        """``planned`` is the cell before any job ran."""
        pieces = [cell.model_copy(update={"complete": True}) for cell in self._found()]
        ending = planned.model_copy(update={"complete": self.is_complete, "reason": self.problem})
        pieces = [piece.model_copy(update={"shard": ""}) for piece in (*reversed(pieces), ending)]
        own = {name: getattr(planned, name) for name in ("id", "node", "rerun")}
        jobs = [attempt.job for attempt in self.attempts]
        return joined(pieces, gates).model_copy(update={**own, "shard": self.shard, "jobs": jobs})

    def _found(self) -> list[CellResult]:
        return [cell for attempt in self.attempts if attempt.is_over for cell in attempt.cells]
