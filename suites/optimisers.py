"""Each optimiser against its formula, in every implementation and dtype."""

from __future__ import annotations

from _optimisers import OPTIMISERS, Optimiser

from goldmatrix import Context, case

for optimiser in OPTIMISERS:

    @case(name=optimiser.name, variants=optimiser.rows(), reference=optimiser.by_formula)
    def steps(t: Context, option: str, way: str, optimiser: Optimiser = optimiser) -> object:
        return optimiser.by_torch(t, option, way)
