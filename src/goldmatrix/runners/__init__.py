"""Where a cell runs."""

from goldmatrix.runners.host import Host
from goldmatrix.runners.local import LocalRunner
from goldmatrix.runners.proof import contradictions
from goldmatrix.runners.supervisor import carry_out

__all__ = ["Host", "LocalRunner", "carry_out", "contradictions"]
