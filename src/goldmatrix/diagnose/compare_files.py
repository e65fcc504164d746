"""``compare`` for two tensor files. They come with no envelope, so a fixed rule judges them."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from goldmatrix.core.cell import EFFECTIVE_PRECISIONS, Target
from goldmatrix.core.errors import UsageError
from goldmatrix.core.results import Produced
from goldmatrix.diagnose.options import CompareOptions
from goldmatrix.diagnose.pairs import Pair
from goldmatrix.judge import Evidence, Expected, ExpectedGolden, Override, Setting, verdict
from goldmatrix.portable import tensors
from goldmatrix.portable.tensors import DTYPES, FLOATS, Tensor
from goldmatrix.project.settings import Settings

_SUFFIXES = (".safetensors", ".npy", ".npz")
_UNNAMED = "array"


def are_tensor_files(options: CompareOptions) -> bool:
    """False if both are runs."""
    for path in (options.a, options.b):
        if not path.exists():
            raise UsageError(f"{path} doesn't exist.")
    first, second = (path.is_file() and path.suffix.lower() in _SUFFIXES for path in (options.a, options.b))
    if first != second:
        raise UsageError(f"compare takes two runs, or two files of these kinds: {', '.join(_SUFFIXES)}.")
    for name in ("cell",) if first else ("precision", "rtol", "atol"):
        if getattr(options, name) not in (None, ()):
            raise UsageError(f"--{name} doesn't go with {'tensor files' if first else 'runs'}.")
    return first


def compare_files(options: CompareOptions) -> list[Pair]:
    first, second = _read(options.a), _read(options.b)
    if len(first) == len(second) == 1 and _UNNAMED in first | second:
        name = next(iter((first.keys() | second.keys()) - {_UNNAMED}), _UNNAMED)
        first, second = (dict(zip([name], side.values(), strict=True)) for side in (first, second))
    names = [name for name in first | second if options.matches(name)]
    options.require_keywords(names, "tensor's name")
    if not names:
        raise UsageError("neither file holds a tensor.")
    precision = ",".join(options.precision).lower() or "strict"
    if precision not in EFFECTIVE_PRECISIONS:
        raise UsageError(
            f"--precision takes one of {', '.join(EFFECTIVE_PRECISIONS)} here, not '{precision}'."
        )
    policy = Settings(options).policy.model_copy(update={"overrides": ()})
    if options.rtol is not None or options.atol is not None:
        if not math.isfinite((options.rtol or 0) + (options.atol or 0)):
            raise UsageError("--rtol and --atol take finite numbers.")
        rule = Override(rtol=options.rtol or 0, atol=options.atol or 0)
        policy = policy.model_copy(update={"overrides": (rule,)})
    setting = Setting(policy, Target("sm80", precision))

    def pair(name: str) -> Pair:
        a, b = ({name: side[name]} if name in side else {} for side in (first, second))
        floats = [side[name].dtype for side in (a, b) if side and side[name].dtype in FLOATS]
        dtype = min(floats, key=FLOATS.__getitem__, default="float64")
        blank = tensors.blank(b)
        run = Produced(digest="", inputs="", source="", dtype=dtype, has_reference=False, blank=blank)
        evidence = Evidence(setting=setting, case_id="", run=run, outputs=b)
        if a and b and tensors.are_identical(a[name], b[name]):
            return Pair.of(name, verdict(replace(evidence, golden=ExpectedGolden(tensors=a))))
        # A is passed as a reference, since a golden must have the same dtype.
        return Pair.of(name, verdict(replace(evidence, stored=Expected(tensors=a)), thorough=True))

    return list(map(pair, names))


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix.lower() == ".safetensors":
            return tensors.read(path)[0]
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("NumPy didn't write it")
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {_UNNAMED: _tensor(loaded)}
        with loaded:
            return {name: _tensor(np.asarray(loaded[name])) for name in loaded.files}
    except Exception as error:  # NumPy passes on whatever its parsers and zipfile raise
        raise UsageError(
            f"{path}: can't be read as tensors: {error}. Save it again, with one of: {', '.join(DTYPES)}."
        ) from None


def _tensor(array: tensors.Array) -> Tensor:
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind == "u" and array.dtype.itemsize > 1 and array.max(initial=0) < 2**63:
        array = array.astype(np.int64)
    if array.dtype.name not in DTYPES:
        raise ValueError(f"it holds {array.dtype}")
    return Tensor(array.dtype.name, np.asarray(array, array.dtype.newbyteorder("<"), order="C"))
