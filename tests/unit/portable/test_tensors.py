import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from goldmatrix.portable import tensors
from goldmatrix.portable.tensors import DTYPES, Tensor, save
from goldmatrix.worker.cases.decorator import DefinitionError
from goldmatrix.worker.cases.outputs import capture

SAMPLES = {
    f"{dtype}{shape}": torch.arange(int(np.prod(shape))).reshape(shape).to(getattr(torch, dtype))
    for dtype in DTYPES
    for shape in [(), (0, 3), (3,), (400, 400)]
}


def test_the_safetensors_library_reads_what_we_write(tmp_path):
    loaded = safetensors.torch.load_file(tensors.path_in(tmp_path, save(tmp_path, capture(SAMPLES))))
    torch.testing.assert_close(loaded, SAMPLES, rtol=0, atol=0)


def test_we_read_what_the_safetensors_library_writes(tmp_path):
    safetensors.torch.save_file(SAMPLES, tmp_path / "theirs", {"key": "value"})
    loaded, metadata = tensors.read(tmp_path / "theirs")
    assert (tensors.digest(loaded), metadata) == (tensors.digest(capture(SAMPLES)), {"key": "value"})


@given(st.data())
def test_a_file_that_is_cut_short_is_refused(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("cut")
    path = tensors.path_in(folder, save(folder, capture([torch.ones(5), torch.ones(2, dtype=torch.int8)])))
    path.write_bytes(path.read_bytes()[: data.draw(st.integers(0, path.stat().st_size - 1))])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        tensors.read(path)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_digest_ignores_the_bits_of_a_nan_and_the_layout(dtype):
    x = torch.tensor([[1, torch.nan], [2, 3]], dtype=dtype)
    other = torch.tensor([[-1, 2], [torch.nan, 3]], dtype=dtype).t()
    other[0] = -other[0]
    assert tensors.digest(capture(x)) == tensors.digest(capture(other))


def test_a_digest_sees_names_shapes_dtypes_and_signs():
    zeros = torch.zeros(2)
    forms = [zeros, {"y": zeros}, zeros.view(1, 2), zeros.int(), -zeros]
    assert len({tensors.digest(capture(form)) for form in forms}) == len(forms)


def test_the_digest_never_changes():
    outputs = {"y": Tensor.from_values(np.array([[1.5, np.nan]]), "bfloat16")}
    assert tensors.digest(outputs) == "14c9ed309e8830fb5f62b691334b95a0"


def test_whatever_a_case_returns_gets_a_name():
    found = capture(
        {"a": [torch.tensor(1j).conj(), 2.5], "b": {"c": np.arange(2)}, "s": torch.eye(2).to_sparse()}
    )
    assert {name: tensor.values().tolist() for name, tensor in found.items()} == {
        "a.0": [0, -1],
        "a.1": [2.5],
        "b.c": [0, 1],
        "s": [1, 0, 0, 1],
    }


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "returned nothing"),
        ({}, "returned nothing"),
        ({"dx": None}, "backward"),
        ({"a.0": 1, "a": [1]}, "taken"),
    ],
)
def test_a_case_that_returns_no_tensor_is_told_so(returned, message):
    with pytest.raises(DefinitionError, match=message):
        capture(returned)
