"""Where a cell runs."""

from goldmatrix.runners.host import Host
from goldmatrix.runners.local import LocalRunner
from goldmatrix.runners.proof import contradictions

__all__ = ["Host", "LocalRunner", "contradictions"]
