"""Checks the statistics that a plan gives against those of its own result, in float64."""

from __future__ import annotations

import torch
from torch import Tensor

from torchconv.problem import Inputs, Problem

# What float32 may leave, in deviations: of its arithmetic, and for each deviation of the mean.
_NOISE, _ROUNDING = 2e-5, 2**-21
_SLAB = 2**22  # elements that are widened at a time


def excess(problem: Problem, inputs: Inputs, result: Tensor) -> float:
    """The error over what is allowed, in a few groups. NaN if any statistic is not finite."""
    samples, groups = problem.mean.shape
    ratios = [0 * (inputs.mean.sum() + inputs.rstd.sum()).double()]
    for at in {(0, 0), (samples // 2, groups // 2), (samples - 1, groups - 1)}:
        values = result.unflatten(1, (groups, -1))[at]
        slabs = values.flatten(1).chunk(-(-values.numel() // _SLAB), 1)
        mean = torch.stack([slab.double().sum() for slab in slabs]).sum() / values.numel()
        squares = torch.stack([(slab.double() - mean).square_().sum() for slab in slabs]).sum()
        rstd = (squares / values.numel() + problem.eps).rsqrt()
        errors = (inputs.mean[at] - mean).abs() * rstd + (inputs.rstd[at] / rstd - 1).abs()
        ratios.append(errors / (_NOISE + _ROUNDING * mean.abs() * rstd))
    return torch.stack(ratios).max().item()
