"""Writes the child pipeline that runs a matrix on GitLab's runners."""

import shlex
from collections.abc import Sequence
from typing import Any

import yaml

from goldmatrix.core.cell import Cell
from goldmatrix.core.errors import UsageError
from goldmatrix.matrix import MatrixFile, Runner

Job = dict[str, Any]

_MOST_BYTES = 2 << 20
_LONGEST_NAME = 240  # GitLab takes 255 characters, and adds a shard's number
# Each pipeline has its own folder, so results that a runner kept from an earlier one can't fill a gap.
_JOBS = "runs/pipeline-$CI_PIPELINE_ID"
_KEPT_FOR = "2 weeks"
_INFRASTRUCTURE = ["runner_system_failure", "scheduler_failure", "api_failure"]


class Pipeline:
    """Only the report job can fail the pipeline. If another could, GitLab would skip the manual job."""

    def __init__(self, matrix: Sequence[str], places: Sequence[str], settings: MatrixFile) -> None:
        """``matrix`` holds the argument --matrix. ``places`` holds that, --golden and --store."""
        self._lifetime = settings.gitlab.expire_in
        self._outputs = {"when": "always", "expire_in": self._lifetime or _KEPT_FOR}
        # Only the merged run goes to the history, so that only one job needs its keys.
        self._unrecorded = ["--no-history"] if settings.history else []
        self._matrix, self._places = list(matrix), list(places)
        self._templates: dict[str, Job] = {}
        self._jobs: dict[str, Job] = {}

    def add_image(self, cell: Cell, runner: Runner) -> str:
        """Returns the job's name."""
        chosen = f'--cell "$CELL" {_words("--runtime", runner.runtime or "docker", *self._matrix)}'
        self._templates[".image"] = {
            **_runner_keys(runner, runner.gpu[0] if runner.gpu else "", ""),
            "stage": "images",
            "script": [f"goldmatrix images {step} {chosen}" for step in ("build", "push")],
            "allow_failure": True,
        }
        return self._add(f"image for {cell.id}", {"extends": ".image", "variables": {"CELL": cell.id}})

    def add_cell(self, cell: Cell, name: str, runner: Runner, options: Sequence[str], image_job: str) -> None:
        # A source build is pulled, since compiling it again for each cell would take hours.
        pulls = bool(image_job) and cell.build == "source"
        words = [f".on {name}", cell.gpu, cell.partition and f"in {cell.partition}"]
        template = " ".join(filter(None, [*words, "from source" if pulls else ""]))
        chosen, shard = f'--cell "$CELL" {_words("--runner", name)}', "$CI_NODE_INDEX/$CI_NODE_TOTAL"
        run = f"goldmatrix run {chosen} " + _words(
            "--require-golden", "--slim", *options, *self._unrecorded, *self._places
        )
        if runner.shards > 1:
            run += f' --shard "{shard}" --out "{_JOBS}/$CELL.$CI_NODE_INDEX"'
        else:
            run += f' --out "{_JOBS}/$CELL"'
        pull = f"goldmatrix images pull {chosen} {_words(*self._matrix)}".strip()
        self._templates[template] = {
            **_runner_keys(runner, cell.gpu, cell.partition),
            "stage": "cells",
            **({"parallel": runner.shards} if runner.shards > 1 else {}),
            "script": [pull, run] if pulls else [run],
            "allow_failure": True,
            "artifacts": {**self._outputs, "paths": [_JOBS]},
        }
        needs = [image_job] if image_job else []
        self._add(cell.id, {"extends": template, "variables": {"CELL": cell.id}, "needs": needs})

    def add_ending(self, selection: Sequence[str], golden: str, reason: str, *, is_kept: bool) -> None:
        """``selection`` makes ``plan`` list the cells that were added. ``reason`` is for update-golden.

        ``is_kept`` adds the merged run to the history.
        """
        # With a stage and no "needs", the last two jobs get the artifacts of any number of jobs.
        gather = [
            f'rm -rf runs/merged && mkdir -p "{_JOBS}"',
            f"goldmatrix plan --json {_words(*selection, *self._matrix)} > runs/plan.json",
        ]
        merge = f'goldmatrix report "{_JOBS}" ' + _words(
            "--expect", "runs/plan.json", "--out", "runs/merged", *self._matrix
        )
        reports = [f"runs/merged/{name}" for name in ("report.*", "results.json", "junit.xml")]
        lifetime = {"expire_in": self._lifetime} if self._lifetime else {}
        self._jobs["report"] = {
            "stage": "report",
            "when": "always",
            **({"environment": {"name": "run-history", "action": "prepare"}} if is_kept else {}),
            "script": [*gather, f"{merge} --add-to-history" if is_kept else merge],
            "artifacts": {"when": "always", "paths": reports, "reports": {"junit": reports[-1]}, **lifetime},
        }
        update = f'goldmatrix update-golden --from runs/merged --reason "$REASON" {_words(*self._places)}'
        self._jobs["update-golden"] = {
            "stage": "report",
            "when": "manual",
            "allow_failure": True,
            # Keys that are scoped to this environment reach no other job.
            "environment": {"name": "golden-store", "action": "prepare"},
            # Many projects refuse the variables that a manual job is started with.
            **({"variables": {"REASON": {"value": reason, "expand": False}}} if reason else {}),
            "script": [
                *gather,
                " ".join([merge, *self._unrecorded, "|| test -e runs/merged/results.json"]),
                f"status=0; {update.strip()} || status=$?",
                _words("rm", "-f", "--", f"{golden}/.updating"),
                _words("git", "add", "--intent-to-add", "--", golden),
                f"git diff --binary -- {_words(golden)} > goldens.patch",
                'test "$status" = 0',
            ],
            "artifacts": {**self._outputs, "paths": ["goldens.patch"]},
        }

    def text(self) -> str:
        whole = {
            "workflow": {"rules": [{"when": "always"}]},
            "stages": ["images", "cells", "report"],
            **self._templates,
            **self._jobs,
        }
        if _footprint(whole) > _MOST_BYTES:
            raise UsageError(
                f"{len(self._jobs):,} jobs are past GitLab's limit of {_MOST_BYTES >> 20} MB for a pipeline. "
                "Select a part of the matrix for each schedule."
            )
        body = yaml.dump(whole, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=1 << 20)
        return f"# Written by 'goldmatrix pipeline'.\n{body}"

    def _add(self, name: str, job: Job) -> str:
        if len(name) > _LONGEST_NAME:
            raise UsageError(
                f"GitLab takes no job name as long as {name}. Shorten its source's or GPU's name."
            )
        self._jobs[name] = job
        return name


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _runner_keys(runner: Runner, gpu: str, partition: str) -> Job:
    given = {"SCHEDULER_PARAMETERS": runner.scheduler_parameters} if runner.scheduler_parameters else {}
    token = runner.id_token or ("CI_JOB_JWT" if given else "")
    variables = {
        name: value.replace("{gpu}", gpu).replace("{partition}", partition)
        for name, value in (given | runner.variables).items()
    }
    keys = {
        "tags": list(runner.tags),
        "timeout": runner.timeout,
        "retry": {"max": runner.retries, "when": _INFRASTRUCTURE} if runner.retries else None,
        "id_tokens": {token: {"aud": "$CI_SERVER_URL"}} if token else None,
        "variables": variables,
        "before_script": list(runner.setup),
    }
    return {key: value for key, value in keys.items() if value}


def _words(*arguments: str) -> str:
    return shlex.join(arguments)


def _footprint(value: object) -> int:
    """GitLab measures the Ruby objects that the file becomes. This rounds each of them up."""
    if isinstance(value, dict):
        return 200 + sum(map(_footprint, (*value, *value.values())))
    if isinstance(value, list):
        return 40 + sum(map(_footprint, value))
    return 40 + len(str(value).encode())
