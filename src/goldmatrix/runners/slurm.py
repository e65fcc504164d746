"""Slurm, through its commands. Nothing here needs its accounting, or believes a job's exit code."""

import functools
import math
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from goldmatrix.cell import Cell
from goldmatrix.errors import UnavailableError
from goldmatrix.logins import without_secrets
from goldmatrix.matrix import Runner
from goldmatrix.runtimes import ask

_ANSWER_SECONDS = 120
# A user's variables could hide jobs, and those of an allocation that we are in would leak into them.
_MISLEADING = re.compile(
    r"(SQUEUE|SINFO|SCANCEL|SLURM)_.*|SBATCH_(WAIT|ARRAY_INX|CLUSTERS|ERROR|REQUEUE)"
    r"|(CUDA|ROCR)_VISIBLE_DEVICES"
)
_WAY_TO_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")

_ENDINGS = {
    "COMPLETED": "",
    "FAILED": "",
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "DEADLINE": "reached its deadline",
    "OUT_OF_MEMORY": "ran out of memory",
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost its node",
    "BOOT_FAIL": "lost its node",
}
_LAST_WORDS = {
    "TIMEOUT": r"\*\*\* JOB .* DUE TO TIME LIMIT",
    "PREEMPTED": r"\*\*\* JOB .* DUE TO PREEMPTION",
    "NODE_FAIL": r"\*\*\* JOB .* DUE TO NODE FAILURE",
    "CANCELLED": r"\*\*\* JOB .* CANCELLED AT",
    "OUT_OF_MEMORY": r"Detected \d+ oom[-_]kill",
}
_NEVER_STARTS = re.compile(
    r"PartitionTimeLimit|BadConstraints|DependencyNeverSatisfied|Invalid(Account|QOS)|(QOS|Assoc)Max\w+PerJob\w*"
    r"|QOSMin\w+|PartitionConfig|(Account|QOS)NotAllowed|launch failed requeued held"
)
_PATIENCE_SECONDS = 600
_UNUSABLE_NODE = re.compile(r"down|drain|fail|future|inval|maint|reserved|unknown|.*[*$]")


class Queued(NamedTuple):
    id: str
    state: str
    node: str = ""
    partition: str = ""
    reason: str = ""

    @classmethod
    def from_log(cls, job_id: str, log: str) -> "Queued":
        """For a job that Slurm has forgotten, as it does some minutes after the end."""
        return cls(job_id, next((state for state, words in _LAST_WORDS.items() if re.search(words, log)), ""))

    @property
    def is_over(self) -> bool:
        return self.state in _ENDINGS or not self.state

    @property
    def is_active(self) -> bool:
        """Neither over, nor being cleared away."""
        return not self.is_over and self.state != "COMPLETING"

    @property
    def patience(self) -> float:
        """For how many seconds it may stay like this. A reason is only that of the last try to start it."""
        if self.state != "PENDING" or "," in self.partition or not _NEVER_STARTS.fullmatch(self.reason):
            return math.inf
        return 0 if self.reason == "PartitionTimeLimit" else _PATIENCE_SECONDS

    @property
    def ending(self) -> str:
        """What Slurm did to it; empty if it ended by itself."""
        return _ENDINGS.get(self.state, "")

    def __str__(self) -> str:
        waiting = self.state == "PENDING" and self.reason not in ("", "None")
        where = f" ({self.reason})" if waiting else f" on {self.node}" if self.node else ""
        return f"job {self.id} is {self.state}{where}"


class Slurm:
    def __init__(self, passed: Sequence[str] = ()) -> None:
        # Slurm stores a job's environment, so it gets only the secrets that are passed. Its packs are staged.
        kept = {n: v for n, v in without_secrets(os.environ, passed).items() if not _MISLEADING.fullmatch(n)}
        self._variables = kept | {
            name: os.environ[name] for name in _WAY_TO_THE_CLUSTER if name in os.environ
        }

    @staticmethod
    @functools.cache
    def is_here() -> bool:
        return bool(shutil.which("sbatch"))

    def submit(self, script: Path, log: Path, name: str, cell: Cell, runner: Runner, node: str) -> str:
        """Returns the job's id. Even after an error, the job may exist."""
        wanted = {"partition": runner.partition, "account": runner.account, "time": runner.time}
        wanted |= {"nodes": "1", "ntasks": "1", "cpus-per-task": cell.threads, "gres": _gres(cell, runner)}
        options = [f"--{key}={value}" for key, value in wanted.items() if value]
        options += [word for text in runner.arguments for word in shlex.split(text)]
        options += [f"--nodelist={node}"] * bool(node)
        # A requeued job would run in the same folder, and its second result would hide its first.
        options += ["--no-requeue", "--parsable", f"--job-name={name}", f"--output={_literally(log)}"]
        answer = self._ask("sbatch", *options, str(script))
        if not (ids := re.findall(r"(?m)^(\d+)(?:;\S+)?\s*$", answer)):
            raise UnavailableError(f"sbatch gave no job id, but: {' '.join(answer.split())[-300:]}")
        return str(ids[-1])

    def jobs(self) -> dict[str, Queued]:
        """All of this user's, by name. One question serves them all, however many there are."""
        options = [
            "--noheader",
            "--all",
            "--states=all",
            f"--user={os.getuid()}",
            "--format=%j|%i|%T|%N|%P|%r",
        ]
        rows = (line.strip().split("|", 5) for line in self._ask("squeue", *options).splitlines())
        return {row[0]: Queued(*row[1:]) for row in rows if len(row) == 6}

    def cancel(self, ids: Sequence[str]) -> None:
        if ids:
            self._ask("scancel", "--quiet", *ids)

    def nodes(self, cell: Cell, runner: Runner) -> dict[str, str]:
        """Those of its partition that have the cell's GRES, each with why it takes no job, if so."""
        chosen = [f"--partition={runner.partition}"] * bool(runner.partition)
        table = self._ask("sinfo", "--noheader", "--all", "--Node", "--format=%N|%P|%T|%G", *chosen)
        wanted = re.sub(r":\d+$", "", _gres(cell, runner)).lower()
        found = {}
        for row in (line.strip().split("|") for line in table.splitlines() if line.count("|") == 3):
            node, partition, state, gres = row
            has_gres = not wanted or re.search(rf"(^|,){re.escape(wanted)}:", gres.lower())
            if has_gres and (runner.partition or partition.endswith("*")):
                found[node] = f"Slurm says that it is {state}" if _UNUSABLE_NODE.match(state) else ""
        return found

    def _ask(self, *command: str) -> str:
        worked, answer = ask(command, _ANSWER_SECONDS, env=self._variables)
        if not worked:
            raise UnavailableError(f"{command[0]} failed: {answer.replace(f'{command[0]}: error: ', '')}")
        return answer


def _gres(cell: Cell, runner: Runner) -> str:
    given = (runner.gres or "gpu:{gpu}").replace("{gpu}", cell.gpu)
    if not cell.needs_gpu or given.lower() == "none":
        return ""
    if ":" not in given:
        return "gpu:1" if given.lower() == "gpu" else f"gpu:{given}:1"
    return given if given.rpartition(":")[2].isdecimal() else f"{given}:1"


def _literally(path: Path) -> str:
    """Slurm expands %j and its like, unless the name has a backslash, which then escapes."""
    return str(path).replace("\\", "\\\\") if "\\" in str(path) else str(path).replace("%", "%%")
