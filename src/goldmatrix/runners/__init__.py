"""Where a cell runs."""

from goldmatrix.runners.host import Host
from goldmatrix.runners.local import LocalRunner
from goldmatrix.runners.proof import contradictions
from goldmatrix.runners.supervisor import Supervisor, carry_out, share_out

__all__ = ["Host", "LocalRunner", "Supervisor", "carry_out", "contradictions", "share_out"]
