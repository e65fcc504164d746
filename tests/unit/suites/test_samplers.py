"""The samplers' checks notice each kind of fault that they are meant for."""

import pytest
import torch
from _samplers import SAMPLERS

from goldmatrix.invariants import InvariantError
from goldmatrix.worker.cases.context import Context

BY_NAME = {sampler.name: sampler for sampler in SAMPLERS}


def check(sampler, seed=0):
    torch.manual_seed(seed)
    sampler.check(Context("id", sampler.dtypes[0], "cpu"))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("randn", lambda x: x.clamp(-3.3, 3.3), "its tail is wrong"),
        ("randn", lambda x: x * 1.02, "is wrong"),
        ("randn", lambda x: x[: len(x) // 2].repeat(2), "apart have a correlation"),
        ("randn", lambda x: x.index_fill(0, torch.tensor([7]), float("nan")), "outside of"),
        ("rand", lambda x: x.index_fill(0, torch.tensor([7]), 1), "outside of"),
        ("exponential", lambda x: torch.where(x > 1, x * 1.1, x), "is wrong"),
        ("randint", lambda x: x % 99, "is wrong"),
    ],
)
def test_a_spoiled_sampler_fails_and_the_real_one_passes(name, spoil, message):
    right = BY_NAME[name]
    check(right)
    with pytest.raises(InvariantError, match=message):
        check(right._replace(draw=lambda x: spoil(right.draw(x))))
