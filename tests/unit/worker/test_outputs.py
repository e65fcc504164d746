"""What a case may return, and the names that its outputs get."""

import dataclasses
import sys
import types

import pytest
import torch

from goldmatrix.worker.cases.decorator import DefinitionError
from goldmatrix.worker.cases.outputs import capture, flatten
from support.in_process import RecordedCase

K, V = torch.zeros(1), torch.ones(1)


@dataclasses.dataclass
class Result:
    y: object
    extra: object = None


class Cache(types.SimpleNamespace):
    """It is laid out as in the releases of transformers. tests/compat has a real one."""


def none_among(returned):
    return [name for name, value in flatten(returned) if value is None]


def layers(count):
    return Cache(layers=[types.SimpleNamespace(keys=K, values=V, is_initialized=True)] * count)


def test_a_dataclass_names_its_fields_and_none_is_left_out():
    returned = [Result(Result(K, [V, None])), None]
    assert list(capture(returned)) == ["0.y.y", "0.y.extra.0"]
    assert none_among(returned) == ["0.y.extra.1", "0.extra", "1"]


@pytest.mark.parametrize(
    ("given", "tuples"),
    [
        (layers(2), ((K, V), (K, V))),
        (Cache(key_cache=[K, K], value_cache=[V, V]), ((K, V), (K, V))),
        (Cache(self_attention_cache=layers(1), cross_attention_cache=layers(1)), ((K, V, K, V),)),
        (Cache(self_attention_cache=layers(1), cross_attention_cache=layers(0)), ((K, V),)),
    ],
)
def test_a_kv_cache_has_the_names_of_the_tuples_that_it_replaced(given, tuples, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.cache_utils", types.SimpleNamespace(Cache=Cache))
    found, wanted = (
        {n: y.values().tolist() for n, y in capture({"past": c}).items()} for c in (given, tuples)
    )
    assert (found, none_among({"past": given})) == (wanted, [])


def test_a_field_that_is_no_tensor_is_named():
    with pytest.raises(DefinitionError, match="the output 'extra' is str"):
        capture(Result(K, "mean"))


def test_none_fails_only_where_the_reference_has_a_value():
    def always(t):
        return Result(t.randn(9).exp())

    def only_in_the_cell(t):
        x = t.randn(9)
        return Result(x.exp(), x if t.dtype == torch.float64 else None)

    assert RecordedCase(always, "float32").verdict() == "new"
    assert [c.fault for c in RecordedCase(only_in_the_cell, "float32").comparisons()] == ["missing", None]
