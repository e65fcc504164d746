"""The factors that turn an envelope into limits. The protocol imports this, so it must not import NumPy."""

from typing import NamedTuple

# By default an element may be off by this many sigmas, and the RMS of many errors may reach this many.
ELEMENT_SIGMAS, RMS_SIGMAS = 10, 3


class Factors(NamedTuple):
    """The ``limits`` of tolerances.yaml."""

    element: float = ELEMENT_SIGMAS
    rms: float = RMS_SIGMAS
    inconclusive: float = 0.25
