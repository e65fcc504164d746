"""The interface that each vendor's module implements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(frozen=True)
class Gpu:
    vendor: "Vendor"
    uuid: str
    name: str
    driver: str
    is_partition: bool = False  # a slice of a GPU, of which a process can use only one


class Discovery(NamedTuple):
    gpus: list[Gpu]  # those that the user or the scheduler left visible
    summary: str  # a clause that names them, or says why there are none
    has_hardware: bool  # there is a sign of a GPU, though it may be hidden or broken


class ContainerAccess(NamedTuple):
    """How each container engine is asked for some GPUs."""

    docker_capabilities: Sequence[str]  # of its device request
    docker_variables: Mapping[str, str]
    podman_options: Sequence[str]
    apptainer_options: Sequence[str]
    requirements: Mapping[str, str]  # by engine: what must be set up on the machine


class Vendor(Protocol):
    torch_device: str
    visibility_variable: str  # lists the GPUs that a process may see
    container_variables: Mapping[str, str]  # keep a container from getting GPUs that it wasn't given

    def discover(self) -> Discovery: ...

    def container_access(self, uuids: Sequence[str]) -> ContainerAccess: ...
