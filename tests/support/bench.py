"""The worker and the judge in this process, for one case."""

import dataclasses
import tempfile
from pathlib import Path

import torch

from goldmatrix import case, tensors, yamlfile
from goldmatrix.cell import Target
from goldmatrix.judge import (
    Evidence,
    Expected,
    Look,
    Policy,
    Setting,
    envelope_among,
    second_look_reach,
    verdict,
)
from goldmatrix.protocol import Arithmetic, Order
from goldmatrix.results import Produced
from goldmatrix.tensors import Tensor
from goldmatrix.worker.collect import Case
from goldmatrix.worker.execute import Executor
from goldmatrix.worker.switches import Switches
from support.workspace import REPOSITORY

POLICY = yamlfile.load(REPOSITORY / "golden" / "tolerances.yaml", Policy).model
SWITCHES = Switches("cpu", "strict", torch.get_num_threads())
SETTING = Setting(POLICY, Target("x86-avx2", "strict"))
IEEE = Arithmetic()


class Bench:
    """It records the function's reference and envelope, and then judges runs against those."""

    def __init__(self, function, dtype, arithmetic=IEEE):
        self.case, self._arithmetic = (
            Case(f"bench::f[{dtype}]", dtype, {}, case(function).goldmatrix_case, ""),
            arithmetic,
        )
        self._folder = tempfile.TemporaryDirectory()
        self.outputs, reference = self._load(self._obey("run").digest), self._obey("reference")
        self.is_rerun = reference.is_rerun
        self.reference, self.envelope = map(
            self._load, (reference.digest, envelope_among(reference.envelopes, arithmetic))
        )

    def _obey(self, task, **more):
        executor = Executor("cpu", SWITCHES, Path(self._folder.name))
        outcome = executor.obey(Order("", 1, task, [self._arithmetic], **more), self.case)
        SWITCHES.reset(0)
        assert outcome.message == ""
        return outcome

    def _load(self, digest):
        return tensors.read(tensors.path_in(Path(self._folder.name), digest))[0]

    def result(self, change=lambda values: values, second_look=True):
        outputs = {
            name: Tensor.from_values(change(tensor.values().reshape(tensor.data.shape)), tensor.dtype)
            for name, tensor in self.outputs.items()
        }
        evidence = Evidence(
            setting=SETTING,
            case_id=self.case.id,
            run=Produced(digest="", inputs="", source="", dtype=self.case.dtype, has_reference=True),
            outputs=outputs,
            stored=Expected(tensors=self.reference),
            stored_envelopes={IEEE.key: self.envelope},
        )
        if second_look and (reach := second_look_reach(evidence, verdict(evidence))):
            replay = self._obey("replay", decisions=self._obey("record").decisions, reach=reach)
            evidence = dataclasses.replace(evidence, look=Look(self._load(replay.digest)))
        return verdict(evidence)

    def comparisons(self, scaled_by=1):
        return self.result(lambda values: values * scaled_by).comparisons

    def verdict(self, scaled_by=1):
        return self.result(lambda values: values * scaled_by).verdict
