"""A backend whose plans have made-up times, needs and faults."""

from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

import torchconv
from torchconv.backends.protocol import Candidate, Plan
from torchconv.errors import Refusal
from torchconv.problem import Outputs
from torchconv.tuning import measure


@dataclass
class FakeBackend:
    NAME = "fake"
    offered: list = field(default_factory=list)
    seconds: dict = field(default_factory=dict)
    timed: set = field(default_factory=set)

    def add(self, name, effort, seconds, spoil=lambda y: y, workspace=0, write=None, **traits):
        own_kernels = traits.pop("own_kernels", False)

        def run(inputs):
            return Outputs(spoil(F.conv2d(*inputs.factors)))

        def build(refusal):
            if refusal:
                raise Refusal(refusal)
            return Plan(run, workspace, write, own_kernels=own_kernels)

        self.seconds[run] = name, seconds
        build = partial(build, traits.pop("refusal", None))
        self.offered.append(Candidate(f"{self.NAME}:{name}", "nchw", effort, build, **traits))

    def candidates(self, problem, policy, effort):
        return iter(self.offered)

    def time_plan(self, plan, sets, host=0.0):
        plan.run(sets[0])
        name, seconds = self.seconds[plan.run]
        self.timed.add(name)
        return measure.Timing(seconds, 0.0)


def chosen(batch=2, outputs=8, **options):
    x, w = torch.randn(batch, 4, 9, 9), torch.randn(outputs, 4, 3, 3)
    with torchconv.record() as calls:
        assert torch.equal(torchconv.conv2d(x, w, **options), F.conv2d(x, w))
    return calls[0].algorithm.partition(":")[2]
