"""The pass that adds up partial sums, behind each family's weight gradient."""

from dataclasses import replace

import pytest
import torch

from torchconv.backends import depthwise, grouped, thin
from torchconv.backends.protocol import Effort
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Geometry, Problem

# Input channels, output channels and groups.
CHANNELS = {depthwise: (8, 8, 8), grouped: (32, 32, 8), thin: (3, 16, 1)}


@pytest.mark.parametrize("family", CHANNELS, ids=lambda family: family.NAME)
def test_a_weight_gradient_adds_its_residual(kernel_device, family):
    """Forward-mode differentiation hands it the tangent that it has so far."""
    c, k, groups = CHANNELS[family]
    geometry = Geometry((2, c, 6, 8), (k, c // groups, 3, 3), (1, 1), (1, 1), (1, 1), groups)
    problem = Problem.packed("grad_weight", geometry, kernel_device, "nhwc", torch.float16)
    problem = replace(problem, residual=problem.result)
    # Small integers, so that every sum is exact.
    inputs = problem.inputs.map(lambda operand: operand.empty(kernel_device).random_(-2, 3))
    policy = Policy.resolve({}, problem, TorchFlags.read())
    plan = next(family.candidates(problem, policy, Effort.QUICK)).build()

    exact = inputs.map(lambda tensor: tensor.cpu().double().contiguous())
    sums = torch.nn.grad.conv2d_weight(exact.source, geometry.weight, exact.grad, 1, 1, 1, groups)
    assert torch.equal(plan.run(inputs).result.cpu().double(), sums + exact.residual)
