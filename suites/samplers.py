"""A million draws of each of torch's samplers, in each dtype, against its distribution."""

from __future__ import annotations

from _samplers import SAMPLERS, Sampler

from goldmatrix import Context, case

for sampler in SAMPLERS:

    @case(name=sampler.name, dtypes=sampler.dtypes, reference=None)
    def draws(t: Context, sampler: Sampler = sampler) -> None:
        sampler.check(t)
