"""Looks up GPUs and releases in tables.yaml and releases.yaml, and in the rows that a matrix adds."""

import functools
import re
from dataclasses import replace
from pathlib import Path

from goldmatrix.core import yamlfile
from goldmatrix.core.cell import Cell, names_gpu, numbers, release_of, version_matches
from goldmatrix.core.errors import suggest
from goldmatrix.matrix.schema import AptRepository, Facts, Gpu, ReleaseFacts
from goldmatrix.matrix.values import Version


class CudaImage(yamlfile.Section):
    cuda: str = ""  # the full version, as in the image's tag
    ubuntu: str
    python: str
    apt: yamlfile.Many[AptRepository] = ()


class _BuiltIn(Facts):
    first_cuda: dict[Version, Version]
    cuda_images: dict[Version, CudaImage]
    first_driver: dict[int, Version]
    first_rocm: dict[str, Version]
    first_torch_for_cuda: dict[int, Version]
    first_torch_for_capability: dict[int, Version]


@functools.cache
def _built_in() -> _BuiltIn:
    return yamlfile.load(Path(__file__).with_name("tables.yaml"), _BuiltIn).model


@functools.cache
def _built_in_releases() -> dict[tuple[int, ...], ReleaseFacts]:
    """They have their own file, since it is long and ``validate`` never needs it."""
    rows = yamlfile.load(Path(__file__).with_name("releases.yaml"), Facts).model.releases
    return {release_of(version): row for version, row in rows.items()}


def looks_like_amd(name: str) -> bool:
    return bool(re.search(r"(?i)\b(amd|radeon|instinct|gfx\d|mi[ -]?\d|rx[ -]?\d{4})", name))


def _compact(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


class Tables:
    def __init__(self, added: Facts | None = None) -> None:
        sources = [_built_in(), *filter(None, [added])]
        self.gpus: dict[str, Gpu] = {_compact(k): row for facts in sources for k, row in facts.gpus.items()}
        self._added_releases = {
            release_of(version): row.model_copy(update={"arm_wheels": row.arm_wheels or row.wheels})
            for version, row in (added.releases if added else {}).items()
        }

    def gpu_key(self, spelling: str) -> str:
        """``rtx3090`` for 3090, RTX 3090 or NVIDIA GeForce RTX 3090. Raises ValueError if it is unknown."""
        compact = _compact(spelling)
        for key in (compact, f"rtx{compact}", compact.removeprefix("rtx")):
            if key in self.gpus:
                return key
        # The driver has one name for some pairs of models, such as "AMD Instinct MI250X/MI250".
        named = self.keys_for(spelling)
        if named and all(named[0].startswith(key) for key in named):
            return named[0]
        row = f"gpus: {{{compact or 'NAME'}: {{architecture: gfxNNN}}}}"
        if not looks_like_amd(spelling):
            row = f"gpus: {{{compact or 'NAME'}: {{capability: X.Y}}}}, or for AMD {{architecture: gfxNNN}}"
        raise ValueError(
            f"unknown GPU '{spelling}'. {suggest(compact, self.gpus)} "
            f"A new one needs a row in matrix.yaml: {row}"
        )

    def keys_for(self, reported: str) -> list[str]:
        """The GPUs that a driver may mean by this name."""
        return [key for key in self.gpus if names_gpu(self.names_of(key), reported)]

    def names_of(self, spelling: str) -> str:
        """All that a driver may call this GPU, as ``names_gpu`` takes it."""
        row = self.gpus.get(_compact(spelling))
        return ", ".join(row.name) if row and row.name else spelling

    def with_gpu(self, cell: Cell, key: str) -> Cell:
        return replace(cell, gpu=key, gpu_name=self.names_of(key), architecture=self._architecture(key))

    def _architecture(self, key: str) -> str:
        gpu = self.gpus[key]
        return gpu.architecture or "sm" + gpu.capability.replace(".", "")

    def versions(self, axis: str) -> set[str]:
        """The known releases of torch, or the versions of cudnn or nccl that their wheels pin."""
        rows = _built_in_releases() | self._added_releases
        if axis == "torch":
            return {".".join(map(str, release)) for release in rows}
        return {getattr(wheel, axis) for row in rows.values() for wheel in row.wheels.values()} - {""}

    def release(self, torch: str) -> ReleaseFacts | None:
        return self._added_releases.get(release_of(torch)) or _built_in_releases().get(release_of(torch))


def first_cuda(capability: str) -> str:
    """The first CUDA version that compiles code which a GPU of this capability can run."""
    return _built_in().first_cuda.get(f"{numbers(capability)[0]}.0", "")


def first_rocm(architecture: str) -> str:
    """The first ROCm whose wheels of torch have kernels for this architecture; empty if it is not known."""
    return _built_in().first_rocm.get(architecture, "")


def first_torch_for_cuda(cuda: str) -> str:
    return _built_in().first_torch_for_cuda.get(numbers(cuda)[0], "")


def first_torch_for_capability(capability: str) -> str:
    return _built_in().first_torch_for_capability.get(numbers(capability)[0], "")


def compiled_capability(capability: str, cuda: str) -> str:
    """The capability to compile for. It is lower than the GPU's if this CUDA is older than the GPU."""
    family = [c for c in _built_in().first_cuda if numbers(c)[0] == numbers(capability)[0]]
    if capability not in family:
        return capability
    known = [c for c in family if numbers(_built_in().first_cuda[c]) <= (*numbers(cuda), 99)[:2]]
    return max((c for c in known if numbers(c) <= numbers(capability)), key=numbers, default=capability)


def cuda_image(cuda: str) -> CudaImage:
    """NVIDIA's image for this version. An unknown version gets the Ubuntu of the version before it."""
    rows = _built_in().cuda_images
    if listed := [version for version in rows if version_matches(cuda, version)]:
        cuda = listed[-1]
    earlier = [version for version in rows if numbers(version)[:2] <= numbers(cuda)[:2]]
    return rows[(earlier or list(rows)[:1])[-1]].model_copy(update={"cuda": cuda})


def first_driver(cuda: str) -> str:
    return _built_in().first_driver.get(numbers(cuda)[0], "")
