"""Finds this process's place among the nodes, from the variables of torchrun or Slurm."""

import os
import re
import socket
from typing import NamedTuple

from goldmatrix.core.errors import UsageError
from goldmatrix.core.sentences import counted
from goldmatrix.runtimes import short_digest

# A case's libraries would take these for their own, and join torchrun's group.
_OF_TORCHRUN = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
)


class Place(NamedTuple):
    number: int  # the first node's is 0
    nodes: int
    key: str = ""  # the same on all nodes of one launch
    first_address: str = ""  # if the launcher knows a better one than the first node's host name


def place_under_launcher(nodes: int | None) -> Place | None:
    """``nodes`` is what --nodes gave. It also removes torchrun's variables, so that no worker gets them.

    Tasks of srun work together only with --nodes, since srun also starts runs that are each on their own.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        given = {name: os.environ.pop(name) for name in list(os.environ) if _OF_TORCHRUN.fullmatch(name)}
        return None if nodes == 1 else _under_torchrun(given, nodes)
    if nodes in (None, 1) or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return None
    tasks, hosts = int(os.environ["SLURM_STEP_NUM_TASKS"]), int(os.environ["SLURM_STEP_NUM_NODES"])
    if not tasks == hosts == nodes:
        raise UsageError(
            f"srun started {tasks} tasks on {counted(hosts, 'node')}, but --nodes {nodes} needs one on each. "
            f"Give srun --nodes={nodes} --ntasks-per-node=1."
        )
    key = short_digest([os.environ[name] for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")])
    return Place(int(os.environ["SLURM_PROCID"]), tasks, key)


def place_in_job(nodes: int) -> Place:
    """The job's script runs on the first node, and starts a task on each of the others."""
    is_task = nodes > 1 and "SLURM_STEP_ID" in os.environ
    return Place(int(os.environ["SLURM_PROCID"]) + 1 if is_task else 0, nodes)


def _under_torchrun(given: dict[str, str], nodes: int | None) -> Place:
    try:
        number, processes = int(given["GROUP_RANK"]), int(given["WORLD_SIZE"])
        count, address = int(given["GROUP_WORLD_SIZE"]), given["MASTER_ADDR"]
    except (KeyError, ValueError):
        raise UsageError(
            "TORCHELASTIC_RUN_ID is set, but not the other variables of torchrun. Unset it, or add --nodes 1."
        ) from None
    if processes != count:
        raise UsageError(
            f"torchrun started {processes} processes on {counted(count, 'node')}. Give it "
            "--nproc-per-node 1: goldmatrix itself starts a rank for each GPU."
        )
    if nodes not in (None, count):
        raise UsageError(f"torchrun has {counted(count, 'node')}, not {nodes}. Drop --nodes.")
    if given.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        raise UsageError(
            "torchrun has started this run again, which could hide a fault that comes and goes. "
            "The first result stands. Give torchrun --max-restarts 0."
        )
    key = short_digest([given.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_PORT")])
    return Place(number, count, short_digest([key, address]), address)


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()
