"""The CPU. Every fingerprint describes it already, as the host."""

from goldmatrix.worker.devices.base import Device


class Cpu(Device):
    type, backend = "cpu", "gloo"
