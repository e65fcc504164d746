"""What the controller must know about each maker of GPUs. The worker's side is in worker/devices."""

from goldmatrix.vendors.base import ContainerAccess, Discovery, Gpu, Vendor
from goldmatrix.vendors.nvidia import Nvidia

VENDORS: tuple[Vendor, ...] = (Nvidia(),)
