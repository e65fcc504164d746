"""The worker and the judge in this process, for one case."""

import tempfile
from pathlib import Path

import torch

from goldmatrix import case, tensors, yamlfile
from goldmatrix.cell import Target
from goldmatrix.judge import Judge, Policy, decide
from goldmatrix.protocol import Arithmetic, Order
from goldmatrix.tensors import Tensor
from goldmatrix.worker.collect import Case
from goldmatrix.worker.execute import Executor
from goldmatrix.worker.switches import Switches
from support.workspace import REPOSITORY

POLICY = yamlfile.load(REPOSITORY / "golden" / "tolerances.yaml", Policy).model
SWITCHES = Switches("cpu", "strict", torch.get_num_threads())
IEEE = Arithmetic()


class Bench:
    def __init__(self, function, dtype, arithmetic=IEEE):
        self.case = Case(f"bench::f[{dtype}]", dtype, {}, case(function).goldmatrix_case, "")
        with tempfile.TemporaryDirectory() as folder:
            executor = Executor("cpu", SWITCHES, Path(folder))
            ran, reference = (
                executor.obey(Order("", 1, task, [arithmetic]), self.case) for task in ("run", "reference")
            )
            assert (ran.message, reference.message) == ("", "")
            digests = (ran.digest, reference.digest, reference.envelopes[arithmetic.key])
            loaded = [tensors.read(tensors.path_in(Path(folder), digest))[0] for digest in digests]
        SWITCHES.reset(0)
        self.outputs, self.reference, self.envelope = loaded

    def comparisons(self, scaled_by=1):
        outputs = {
            name: Tensor.from_values(tensor.values().reshape(tensor.data.shape) * scaled_by, tensor.dtype)
            for name, tensor in self.outputs.items()
        }
        judge = Judge(POLICY, Target("x86-avx2", "strict"), self.case.id, self.case.dtype, self.envelope)
        return judge.compare(outputs, self.reference, "reference")

    def verdict(self, scaled_by=1):
        return decide(self.comparisons(scaled_by), [])
