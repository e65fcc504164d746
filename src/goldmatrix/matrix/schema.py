"""The shape of matrix.yaml. Each attribute's docstring is what an editor shows for its key."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from goldmatrix.core.cell import DEFAULT_THREADS, GPU_SOFTWARE
from goldmatrix.core.yamlfile import Location, Many, Section, Words, format_up_to, key_fault
from goldmatrix.matrix import values
from goldmatrix.matrix.runner import Runner, RunnerName
from goldmatrix.matrix.values import Build, Cpu, GpuName, Image, Precision, Release, Threads, Version
from goldmatrix.portable.secrets import withheld

_DISTINCT = BeforeValidator(values.distinct_in_any_case)

# GitLab would take a bare number for seconds, and "m" for minutes.
_LIFETIME = r"never|([1-9]\d{0,3} ?(h|hrs?|hours?|d|days?|weeks?|mos?|months?|yrs?|years?) ?)+"


class Axes(Section):
    gpu: Words[GpuName] = ()
    """GPU types, such as a100, mi300x or "RTX 3090"."""
    cpu: Words[Cpu] = ()
    """CPU instruction sets. native is whatever the machine has."""
    torch: Words[Release] = ()
    """PyTorch releases."""
    build: Words[Build] = ()
    """pip (the default), source, image, or installed."""
    source: Words[values.SourceName] = ()
    """Entries of sources to build. It implies build: source."""
    image: Words[Image] = ()
    """Ready images or .sif files. {torch}, {cuda} and {rocm} stand for the cell's."""
    install: Words[values.InstallName] = ()
    """Entries of installs. Each is a whole stack, in place of torch and its libraries."""
    cuda: Words[Version] = ()
    """For a pip build this chooses the wheel. Default: the wheel on PyPI, if it serves the GPU."""
    cudnn: Words[Version] = ()
    """cuDNN versions. Default: the one that the wheel pins."""
    nccl: Words[Version] = ()
    """NCCL versions. Default: the one that the wheel pins."""
    rocm: Words[Version] = ()
    """For AMD GPUs. For a pip build this chooses the wheel. Default: the release's newest."""
    precision: Words[Precision] = ()
    """strict is IEEE float32, tf32conv allows TF32 in cuDNN only, default is the release's own."""
    threads: Words[Threads] = Field((), description=f"CPU threads. Default: {DEFAULT_THREADS}.")
    python: Words[Version] = ()
    """The Python of a venv or an image. Default: one that the release has wheels for."""
    partition: Words[values.Partition] = ()
    """Slurm partitions. A cell runs only in a job on its partition."""


class Block(Axes):
    """Gives a cell for each combination of its axes' values."""

    @property
    def builds(self) -> tuple[str, ...]:
        if self.install:
            return ("installed",)
        return self.build or tuple(axis for axis in ("source", "image") if getattr(self, axis)) or ("pip",)

    @model_validator(mode="after")
    def _is_complete(self) -> "Block":
        if not self.gpu and not self.cpu:
            raise ValueError("this block names no hardware. Add 'gpu:' or 'cpu:'.")
        if self.install:
            return self._has_no_other_stack()
        if "installed" in self.build:
            raise ValueError("'build: installed' needs an entry of installs. Add 'install:'.")
        if not self.torch:
            raise ValueError("this block names no release. Add 'torch:' or 'install:'.")
        if not self.gpu and (self.cuda or self.cudnn or self.nccl):
            raise ValueError("cuda, cudnn and nccl mean nothing on a CPU. Remove them, or add 'gpu:'.")
        if not self.gpu and self.rocm:
            raise ValueError("rocm means nothing on a CPU. Remove it, or add 'gpu:'.")
        for axis in ("source", "image"):
            if getattr(self, axis) and axis not in self.builds:
                raise ValueError(f"'{axis}:' needs 'build: {axis}'. Change the build, or remove one of them.")
        if "image" in self.builds and not self.image:
            raise ValueError("'build: image' needs the image's name. Add 'image:'.")
        return self

    def _has_no_other_stack(self) -> "Block":
        for axis in ("torch", *GPU_SOFTWARE, "python", "source", "image", "build"):
            if getattr(self, axis) not in ((), ("installed",)):
                raise key_fault(
                    axis,
                    f"'{axis}:' doesn't go with 'install:', since an install is a whole stack. State its "
                    "versions in its entry under 'installs:', and give other builds a block of their own.",
                )
        return self


class Exclusion(Axes):
    """Leaves out the cells that match all of its axes."""

    @model_validator(mode="after")
    def _names_an_axis(self) -> "Exclusion":
        if not self.model_fields_set:
            raise ValueError("an empty exclusion would remove every cell. Name an axis.")
        return self


class Gpu(Section):
    capability: Annotated[
        str, values.shaped(r"\d{1,2}\.\d", "a compute capability, such as 8.6"), values.TEXT_OR_NUMBER
    ] = ""
    """An NVIDIA GPU's compute capability, such as 8.6."""
    architecture: Annotated[
        str,
        AfterValidator(str.lower),
        values.shaped(r"gfx\d{1,2}[0-9a-f]{2}", "an AMD architecture, such as gfx942"),
    ] = ""
    """An AMD GPU's architecture, such as gfx942."""
    name: Words[Annotated[str, values.TEXT_OR_NUMBER]] = ()
    """Whole words of the name that nvidia-smi or amd-smi prints, or a list of such. Default: the key."""
    arm: bool = False
    """Whether the GPU comes only with an Arm CPU, and so takes the aarch64 wheels."""

    @model_validator(mode="after")
    def _has_one_vendor(self) -> "Gpu":
        if bool(self.capability) == bool(self.architecture):
            raise ValueError("give either an NVIDIA GPU's 'capability:' or an AMD GPU's 'architecture:'.")
        return self


class WheelFacts(Section):
    cudnn: Version = ""
    nccl: Version = ""
    sm: Words[int] = ()
    """The architectures that the wheel was compiled for, such as 86."""
    fixed: Words[Annotated[str, *values.choice("library", "cudnn", "nccl")]] = ()
    """The libraries that are built in, and can't be replaced."""
    pypi: bool = False
    """Whether PyPI's plain version is this wheel."""


class ReleaseFacts(Section):
    python: Words[Version] = ()
    """The Python versions that the release has wheels for, the preferred one first."""
    source_needs_cuda: Version = ""
    wheels: dict[Version, WheelFacts] = Field(default_factory=dict)
    """The release's x86-64 wheels, by CUDA version."""
    arm_wheels: dict[Version, WheelFacts] = Field(default_factory=dict)
    """Its aarch64 wheels, by CUDA version. In matrix.yaml, the default is the same as wheels."""
    rocm: Words[Version] = ()
    """The ROCm versions that it has wheels for, as PyTorch's index spells them."""


class Install(Section):
    """A PyTorch that is already there. The versions are optional, and checked before any case runs."""

    module: Annotated[Words[str], AfterValidator(values.modules_of_one_stack)] = ()
    """Environment modules that provide it, in the order to load them."""
    python: str = ""
    """Its interpreter or environment. Default, with modules: the python that they provide."""
    image: Image = ""
    """A ready image or a .sif file that holds it."""
    torch: Release = ""
    cuda: Version = ""
    cudnn: Version = ""
    nccl: Version = ""
    rocm: Version = ""

    @model_validator(mode="after")
    def _is_one_stack(self) -> "Install":
        if bool(self.module or self.python) == bool(self.image):
            raise ValueError("an install is a 'module:' or a 'python:', or else an 'image:'. Give one.")
        if re.fullmatch(r"\d+(\.\d+)+", self.python):
            raise key_fault("python", "an install's python is a path, such as /sw/torch/bin/python.")
        if self.rocm and (self.cuda or self.cudnn or self.nccl):
            raise key_fault("rocm", "a build of torch has either ROCm or NVIDIA's libraries. Remove one.")
        return self


class AptRepository(Section):
    url: Annotated[str, values.shaped(r"https?://[^\s@\[\]#]+", "the URL of a repository, with no login")]
    """A flat repository, as NVIDIA's are."""
    key: Annotated[str, values.shaped(r"(?!\S*://\S*@).+", "a file, or a URL with no login")]
    """The URL or the file of the key that signs it."""


class Source(Section):
    url: Annotated[str, values.shaped(r"[^-\s][^\n]*", "a git URL or folder")] = (
        "https://github.com/pytorch/pytorch"
    )
    """A git URL, or a local repository."""
    ref: Annotated[str, values.shaped(r"[\w{][\w./+{}-]*", "a tag, a branch or a commit")] = "v{torch}"
    """A tag, a branch or a whole commit. {torch} stands for the cell's release."""
    patches: Many[str] = Field(default_factory=tuple)
    """Files for git apply, in order."""
    env: values.Variables = Field(default_factory=dict)
    """Settings for torch's build, such as USE_MKLDNN: 0. The image's labels record them."""
    requirements: Many[values.Requirement] = Field(default_factory=tuple)
    """More packages for the build, such as mkl-static."""

    @property
    def is_stock(self) -> bool:
        """Whether it is the release as PyTorch tagged it, of which the tables know the limits."""
        return not self.model_fields_set & {"url", "ref", "patches"}

    @model_validator(mode="after")
    def _holds_no_secret(self) -> "Source":
        if secrets := withheld(self.env):
            raise ValueError(f"{secrets[0]} looks like a secret, which the image would show. Remove it.")
        return self


class Images(Section):
    registry: values.Registry = ""
    """Where images are pushed, and looked for before one is built."""
    # Debian bookworm, because a newer C library refuses the executable stack that torch 1.12 to 2.3 asks for.
    base: Image = "python:{python}-slim-bookworm"
    """The base image of CPU cells. It needs python3 and pip."""
    gpu_base: Image = "python:{python}-bookworm"
    """The base image of GPU cells. The wheels bring their GPU libraries, but Triton needs a C compiler."""
    source_base: Image = ""
    """The base of source builds for GPUs. Default: nvidia/cuda:{cuda}-devel-ubuntu{ubuntu}."""
    apt: Many[AptRepository] = Field(default_factory=tuple)
    """More repositories for the cuDNN and NCCL of source builds."""
    index: values.Url = ""
    """The package index. Default: pip's own setting."""
    torch_index: values.Url = ""
    """A mirror of https://download.pytorch.org/whl."""
    cpu_from_pypi: bool = False
    """If no index has a CPU cell's wheel, take PyPI's. It brings several GB of GPU libraries."""
    wheels: str = ""
    """Install from this folder of wheels, with no index."""


class Worker(Section):
    requirements: Many[values.Requirement] = Field(default_factory=tuple)
    """More packages for each venv and image, ready images included."""
    pythonpath: Many[str] = Field(default_factory=tuple)
    """Folders that your cases import from. A container gets them read-only."""
    mounts: Many[str] = Field(default_factory=tuple)
    """Other files and folders that a container gets, read-only and at the same path."""
    env: values.Variables = Field(default_factory=dict)
    """Environment variables for the worker."""
    pass_env: Words[values.VariableName] = ()
    """Names of your own variables that the worker gets, even if they are secret. Their values are masked."""
    network: bool = False
    """Whether a container gets a network."""
    timeout: values.Seconds = 120
    """Seconds for one case."""
    reference_timeout: values.Seconds = 900
    """Seconds for one case's reference and envelopes."""


class GitLab(Section):
    expire_in: Annotated[
        str,
        AfterValidator(str.lower),
        values.shaped(_LIFETIME, "a time with its unit, such as 30 days, or never"),
    ] = ""
    """How long GitLab keeps the jobs' artifacts. Default: 2 weeks, but its own for reports."""


class Facts(Section):
    gpus: dict[Annotated[str, values.shaped(r"\w[\w -]{0,40}", "a GPU's name, such as rtx4080")], Gpu] = (
        Field(default_factory=dict)
    )
    """GPUs that goldmatrix doesn't know."""
    releases: dict[Release, ReleaseFacts] = Field(default_factory=dict)
    """Releases that goldmatrix doesn't know. Optional: a block can state cuda or rocm instead."""


class MatrixFile(Facts):
    """The cells that goldmatrix runs, and where it keeps their goldens."""

    format: Annotated[int, format_up_to(1)] = 1
    store: str = ""
    """s3://BUCKET/PREFIX or a folder. Default: packs/ in the golden folder."""
    history: str = ""
    """s3://BUCKET/PREFIX or a folder, to which each run adds its summary. Default: none."""
    suites: Words[str] = ("smoke",)
    """Built-in suites, names of files in suites/, or paths."""
    matrix: Annotated[Many[Block], Field(min_length=1)]
    exclude: Many[Exclusion] = Field(default_factory=tuple)
    installs: Annotated[dict[values.InstallName, Install], _DISTINCT] = Field(default_factory=dict)
    """Modules, interpreters and images that hold a PyTorch, by the name that a block gives as install."""
    sources: Annotated[dict[values.SourceName, Source], _DISTINCT] = Field(default_factory=dict)
    """What source builds are made from. A block that names no source uses the entry named default."""
    images: Images = Field(default_factory=Images)
    runners: dict[RunnerName, Runner] = Field(default_factory=dict)
    """Where cells run. A cell goes to the first one that matches it."""
    worker: Worker = Field(default_factory=Worker)
    gitlab: GitLab = Field(default_factory=GitLab)

    def paths(self) -> dict[Location, str]:
        """The files and folders that must exist, by their place in the file."""
        paths: dict[Location, str] = {("images", "wheels"): self.images.wheels}
        for key in ("pythonpath", "mounts"):
            paths |= {("worker", key, index): name for index, name in enumerate(getattr(self.worker, key))}
        for name, source in self.sources.items():
            paths |= {("sources", name, "patches", i): patch for i, patch in enumerate(source.patches)}
        keys = {("images", "apt", index, "key"): apt.key for index, apt in enumerate(self.images.apt)}
        return paths | {location: key for location, key in keys.items() if "://" not in key}


def json_schema() -> dict[str, Any]:
    schema = MatrixFile.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for key, field in section["properties"].items():
            field.pop("title", None)
            if field.get("default") in ([], ""):
                del field["default"]
            if field.get("type") == "array":  # one value stands for a list of one
                notes = {name: field.pop(name) for name in ("description", "default") if name in field}
                section["properties"][key] = {**notes, "anyOf": [field["items"], field]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "matrix.yaml"}
