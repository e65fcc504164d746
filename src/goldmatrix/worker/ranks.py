"""Runs distributed cases in a real process group, which the next case of its kind reuses."""

from __future__ import annotations

import dataclasses
import datetime
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Sequence

import torch
import torch.distributed as dist

from goldmatrix.portable import tensors
from goldmatrix.portable.protocol import Job, Order, Outcome, suite_of
from goldmatrix.worker.cases.collection import Case, load_suite
from goldmatrix.worker.cases.decorator import Group
from goldmatrix.worker.devices.switches import Switches
from goldmatrix.worker.execute import Executor

# How long the other ranks get to report, once one has failed. They may be waiting for it for ever.
_STRAGGLER_SECONDS = 2
# A skip is no failure, and the others may take as long to reach it as a cold GPU takes to start.
_SKIPPER_SECONDS = 60


class Ranks:
    def __init__(self, job: Job) -> None:
        """``job`` has its real device and precision."""
        self._job = job
        self._group: Group | None = None
        self._processes: list[Any] = []
        self._pipes: list[Any] = []

    def obey(self, order: Order, case: Case) -> Outcome:
        assert case.group is not None
        start = time.perf_counter()
        if obstacle := self._obstacle(case.group):
            return Outcome(case.id, "skipped", 0.0, obstacle)
        if case.group != self._group or not all(process.is_alive() for process in self._processes):
            self._start(case.group)
        for pipe in self._pipes:
            pipe.send(order)
        outcomes = self._collect(case.id)
        seconds = time.perf_counter() - start
        statuses = {outcome.status for outcome in outcomes.values()}
        if statuses == {"ok"}:
            return self._merged([outcomes[rank] for rank in sorted(outcomes)], seconds)
        alike = (
            len(outcomes) == case.group.ranks and len({(o.status, o.message) for o in outcomes.values()}) == 1
        )
        if not alike or statuses - {"skipped", "invariant"}:
            self.stop()  # some rank may be stuck in a collective
        # A death is the cause of the others' errors. Otherwise the first to fail is.
        failed = [(rank, outcome) for rank, outcome in outcomes.items() if outcome.status != "ok"]
        rank, outcome = min(failed, key=lambda item: item[1].status != "crash")
        if alike:
            return dataclasses.replace(outcome, seconds=seconds)
        if outcome.status == "skipped":
            return Outcome(
                case.id, "raised", seconds, f"rank {rank} skipped, but not all did: {outcome.message}"
            )
        return Outcome(case.id, outcome.status, seconds, f"rank {rank}: {outcome.message}")

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes):
            process.join()
            pipe.close()
        if self._group:
            self._scratch.cleanup()
        self._group, self._processes, self._pipes = None, [], []

    def _obstacle(self, group: Group) -> str:
        backend = _backend(group, self._job.device)
        if not (dist.is_available() and getattr(dist, f"is_{backend}_available")()):
            return f"this torch was built without {backend}"
        if backend == "nccl" and torch.cuda.device_count() < group.ranks:
            return f"NCCL needs a GPU for each of its {group.ranks} ranks, and this cell has fewer"
        return ""

    def _start(self, group: Group) -> None:
        self.stop()
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, loopback)
        # This process has used threads and CUDA, so a fork of it would hang. A fork server has only imported.
        context: Any = multiprocessing.get_context("forkserver" if group.start == "fork" else "spawn")
        multiprocessing.set_forkserver_preload(["torch"])
        self._scratch, self._group = tempfile.TemporaryDirectory(prefix="goldmatrix-"), group
        for rank in range(group.ranks):
            ours, theirs = context.Pipe()
            meeting = Path(self._scratch.name, "store").as_uri()
            self._processes.append(
                context.Process(target=_serve, args=(self._job, group, rank, meeting, theirs))
            )
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _collect(self, case_id: str) -> dict[int, Outcome]:
        """By rank, in the order of their arrival."""
        outcomes: dict[int, Outcome] = {}
        while len(outcomes) < len(self._pipes):
            waiting = [rank for rank in range(len(self._pipes)) if rank not in outcomes]
            odd = {outcome.status for outcome in outcomes.values()} - {"ok"}
            patience = _SKIPPER_SECONDS if odd == {"skipped"} else _STRAGGLER_SECONDS * bool(odd)
            # A rank's own children hold its pipe open after its death, so its exit code is asked too.
            deadline = time.monotonic() + (patience or float("inf"))
            ready: list[int] = []
            while not ready and time.monotonic() < deadline:
                multiprocessing.connection.wait([self._pipes[rank] for rank in waiting], 0.2)
                ready = [r for r in waiting if self._pipes[r].poll() or not self._processes[r].is_alive()]
            if not ready:
                break
            outcomes.update({rank: self._receive(rank, case_id) for rank in ready})
        return outcomes

    def _receive(self, rank: int, case_id: str) -> Outcome:
        try:
            if self._pipes[rank].poll():
                outcome: Outcome = self._pipes[rank].recv()
                return outcome
        except (EOFError, OSError):
            self._processes[rank].join(_STRAGGLER_SECONDS)
        return Outcome(
            case_id, "crash", 0.0, f"its process died, with exit code {self._processes[rank].exitcode}"
        )

    def _merged(self, outcomes: Sequence[Outcome], seconds: float) -> Outcome:
        def merge(digests: Sequence[str], *, is_envelope: bool) -> str:
            merged = {}
            for rank, digest in enumerate(digests):
                for name, tensor in tensors.read(tensors.path_in(Path(self._job.tensors), digest))[0].items():
                    merged[name.replace("/", f"/rank{rank}.", 1) if is_envelope else f"rank{rank}.{name}"] = (
                        tensor
                    )
            return tensors.save(Path(self._job.tensors), merged)

        keys = [key for key in outcomes[0].envelopes if all(key in outcome.envelopes for outcome in outcomes)]
        return dataclasses.replace(
            outcomes[0],
            seconds=seconds,
            blank=[f"rank{rank}.{name}" for rank, outcome in enumerate(outcomes) for name in outcome.blank],
            left_gpu_idle=all(outcome.left_gpu_idle for outcome in outcomes),
            digest=merge([outcome.digest for outcome in outcomes], is_envelope=False),
            envelopes={key: merge([o.envelopes[key] for o in outcomes], is_envelope=True) for key in keys},
        )


def _backend(group: Group, device: str) -> str:
    return group.backend or ("nccl" if device == "cuda" else "gloo")


def _serve(job: Job, group: Group, rank: int, meeting: str, pipe: Any) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    sys.dont_write_bytecode = True
    multiprocessing.set_start_method(None, force=True)  # a data loader gets the platform's own way again
    device = job.device
    if device == "cuda":
        device = f"cuda:{rank % torch.cuda.device_count()}"
        torch.cuda.set_device(torch.device(device))
    # One thread each, since the ranks share the cell's cores.
    switches = Switches(job.device, job.precision, 1, job.emulated)
    executor = Executor(device, switches, Path(job.tensors), rank, group.ranks)
    patience = datetime.timedelta(days=1)  # the controller keeps the time
    dist.init_process_group(_backend(group, job.device), meeting, patience, group.ranks, rank)
    cases: dict[str, Case] = {}
    while True:
        try:
            order = pipe.recv()
        except EOFError:
            os._exit(0)
        if order.case not in cases:
            suite = suite_of(order.case)
            cases.update({case.id: case for case in load_suite(suite, Path(job.suites[suite]))})
            switches.denormals.note(f"once the suite {suite} is imported")
        pipe.send(executor.obey(order, cases[order.case]))
