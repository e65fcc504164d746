"""Where a cell runs."""

from goldmatrix.runners.gitlab import Pipeline
from goldmatrix.runners.host import Host
from goldmatrix.runners.local import LocalRunner
from goldmatrix.runners.proof import contradictions, faults_of_stack, misplaced
from goldmatrix.runners.provisioner import Provisioner, stack_key
from goldmatrix.runners.slurm import Queued, Slurm
from goldmatrix.runners.supervisor import Foreman, Work, carry_out, share_out

__all__ = [
    "Foreman",
    "Host",
    "LocalRunner",
    "Pipeline",
    "Provisioner",
    "Queued",
    "Slurm",
    "Work",
    "carry_out",
    "contradictions",
    "faults_of_stack",
    "misplaced",
    "share_out",
    "stack_key",
]
