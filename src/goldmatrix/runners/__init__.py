"""Where a cell runs."""

from goldmatrix.runners.host import Host
from goldmatrix.runners.local import LocalRunner
from goldmatrix.runners.proof import contradictions
from goldmatrix.runners.provisioner import Provisioner, stack_key
from goldmatrix.runners.supervisor import Supervisor, carry_out, share_out

__all__ = [
    "Host",
    "LocalRunner",
    "Provisioner",
    "Supervisor",
    "carry_out",
    "contradictions",
    "share_out",
    "stack_key",
]
