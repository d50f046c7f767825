"""PyTorch's own convolution. It runs on every device, and on a GPU it is the one to beat."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchconv import _torch, activations
from torchconv.backends import rules, staging, uneven
from torchconv.backends.protocol import Candidate, Effort, Plan, Run
from torchconv.errors import Refusal
from torchconv.policy import Policy, default_accumulate
from torchconv.problem import (
    LAYOUTS,
    Activation,
    Geometry,
    Inputs,
    Layout,
    Operand,
    Outputs,
    Problem,
    Shape,
    user_direction,
)

NAME = "aten"


class _Thread(threading.local):
    direct = False  # whether its convolutions are meant for PyTorch, even under `enable`


thread = _Thread()


def directly(operator: Callable[..., Any], *arguments: Any) -> Any:
    outer, thread.direct = thread.direct, True
    try:
        return operator(*arguments)
    finally:
        thread.direct = outer


Convolve = Callable[[Inputs], Tensor]


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    layouts, own = policy.layouts(problem), None
    if not problem.on_gpu:
        layouts = (policy.layout or problem.result.layouts[0],)
    else:
        _check(problem, policy)
        if policy.dtype == problem.dtype:
            own = own_layout(problem)
    for layout in layouts:
        # PyTorch has NCHW depthwise kernels of its own, which beat cuDNN's first suggestion.
        depthwise = problem.geometry.is_depthwise
        favoured = depthwise and layouts[0] == layout == "nchw" and not policy.deterministic
        if rules.is_large(problem, policy):
            # PyTorch has been wrong, or has faulted, on such tensors, so it is the last resort.
            needed = Effort.EXHAUSTIVE
        elif favoured or not problem.on_gpu:
            needed = Effort.HEURISTIC
        else:
            # In another layout than its own it reaches only engines that `cudnn` offers too.
            needed = Effort.EXHAUSTIVE if own in layouts and layout != own else Effort.QUICK
        build = partial(_staged, problem, policy, layout)
        if (layout == own and not policy.moved) or not problem.on_gpu:
            build = partial(own_call, problem)
        yield Candidate(NAME, layout, needed, build, stalls=stalls(problem, policy, layout))


def stalls(problem: Problem, policy: Policy, layout: Layout) -> bool:
    """Whether its first run may compile an engine that the user's own model never waits for."""
    users = layout == own_layout(problem) and not policy.moved
    return problem.on_gpu and problem.geometry.is_depthwise and layout == "nhwc" and not users


def own_call(problem: Problem) -> Plan:
    """Hands PyTorch the caller's tensors, so that it chooses as it would for the user."""
    inner = replace(problem, residual=None, activation=Activation())
    run = _conforming(_pass(inner, problem.geometry, problem.result), problem.result)
    return Plan(staging.around(problem, inner, run).run, None, is_pytorchs=True)


def stock(problem: Problem, layout: Layout | None = None) -> Plan:
    """What a stock model runs, with a step for each part of the epilogue.

    With a `layout`, it runs on copies in that one, and its result stays there.
    """
    if problem.geometry.uneven:
        return uneven.around(problem, stock(uneven.evened(problem), layout))
    posed = problem
    if layout:
        posed = staging.inner_problem(problem, layout, problem.dtype, fused=True)
    convolve, device = _pass(posed, posed.geometry, posed.result), problem.device

    def run(inputs: Inputs) -> Outputs:
        if layout:
            pairs = zip(posed.factors, inputs.factors, strict=True)
            inputs = inputs.with_factors(*(want.empty(device).copy_(t) for want, t in pairs))
        result = convolve(inputs)
        if inputs.residual is not None:
            result += inputs.residual
        return Outputs(activations.apply(problem.activation, result, inplace=True))

    return Plan(run, None)


def users_calls(problem: Problem, policy: Policy) -> list[Plan]:
    """What the user's model would have run without torchconv is one of these."""
    others = [layout for layout in LAYOUTS if policy.moved and layout != own_layout(problem)]
    return [stock(problem, layout) for layout in (None, *others)]


def own_layout(problem: Problem) -> Layout:
    """The layout that PyTorch computes in on a GPU: channels-last if the input or the weight is."""
    direction = user_direction(problem.direction, problem.transposed)
    input, weight = problem.source, problem.weight
    if direction == "grad_weight":
        input, weight = problem.grad if problem.transposed else problem.source, problem.result
    elif direction == "grad_input":
        input = problem.result
    tensors = [(input.shape, input.strides), (weight.shape, weight.strides)]
    if problem.geometry.rank == 1:
        # It makes a 1D input contiguous, and goes on in 2D.
        (k, c, taps), steps = weight.shape, weight.strides
        tensors = [((k, c, 1, taps), (*steps[:2], taps * steps[2], steps[2]))]
    return "nhwc" if any(_is_like_channels_last(*tensor) for tensor in tensors) else "nchw"


def _is_like_channels_last(shape: Shape, strides: Shape) -> bool:
    """As PyTorch judges it. Its own function for this imports sympy."""
    least = strides[1]
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if not least or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def _check(problem: Problem, policy: Policy) -> None:
    """PyTorch obeys its global flags and nothing else, so it can promise little."""
    if policy.workspace_limit not in (None, float("inf")):
        raise Refusal("PyTorch's use of workspace is unknown, so it cannot keep to a limit")
    if policy.tensor_cores is not None:
        raise Refusal("PyTorch cannot be told whether to use tensor cores")
    if policy.transforms is False:
        raise Refusal("PyTorch cannot be told to leave out FFT and Winograd")
    if policy.accumulate != default_accumulate(policy.precision):
        raise Refusal(f"PyTorch never accumulates {policy.precision} in {policy.accumulate}")
    if policy.deterministic and not policy.torch_flags.deterministic:
        raise Refusal("PyTorch is deterministic only under torch.backends.cudnn.deterministic")
    if policy.deterministic and torch.backends.cudnn.benchmark:
        raise Refusal("under torch.backends.cudnn.benchmark PyTorch chooses by timing")
    # Where it was PyTorch's precision that made the policy's, the check finds out what it does.
    told = policy.dtype == torch.float32 and not policy.auto_precision
    if told and policy.torch_flags.tf32 != (policy.precision == "tf32"):
        setting = "tf32" if policy.torch_flags.tf32 else "float32"
        raise Refusal(f"PyTorch's global TF32 setting makes it multiply in {setting}")


def _staged(problem: Problem, policy: Policy, layout: Layout) -> Plan:
    inner = staging.inner_problem(problem, layout, policy.dtype, fused=True)
    inner = replace(inner, residual=None, activation=Activation())
    if policy.dtype != problem.dtype:
        inner = replace(inner, bias=None)
    delivered = problem.result if inner.result.serves_as(problem.result) else inner.result
    run = _conforming(_convolution(inner, layout), delivered)
    # PyTorch's own may truncate too, so the check has to measure that before it refuses this.
    truncates = policy.precision == "tf32"
    return Plan(staging.around(problem, inner, run).run, None, may_truncate=truncates)


def _convolution(problem: Problem, layout: Layout) -> Convolve:
    # PyTorch's 1D convolutions know no channels-last, so those are called as 2D.
    lifts = problem.geometry.rank == 1 and layout == "nhwc"
    geometry = problem.geometry.lifted(2) if lifts else problem.geometry
    result = Operand.packed(geometry.shapes(problem.direction)["result"], layout, problem.dtype)
    run = _pass(problem, geometry, result)
    if not lifts:
        return run
    return lambda inputs: run(
        inputs.with_factors(*(tensor.unsqueeze(2) for tensor in inputs.factors))
    ).squeeze_(2)


def _pass(problem: Problem, geometry: Geometry, stand_in: Operand) -> Convolve:
    steps = (geometry.stride, geometry.padding, geometry.dilation)
    axes = zip(geometry.input[2:], geometry.filter, *steps, strict=True)
    unread = [(n + 2 * p - d * (k - 1) - 1) % s * problem.transposed for n, k, s, p, d in axes]
    layer = (*steps, problem.transposed, unread, geometry.groups)
    direction = user_direction(problem.direction, problem.transposed)
    if direction == "forward":
        forward = partial(directly, torch.convolution)
        return lambda inputs: forward(inputs.source, inputs.weight, inputs.bias, *layer)

    # The operand whose gradient is wanted lends only its shape and layout.
    backward = partial(directly, torch.ops.aten.convolution_backward.default)
    device = problem.device
    if direction == "grad_input":
        return lambda inputs: backward(
            inputs.source, stand_in.empty(device), inputs.weight, None, *layer, (True, False, False)
        )[0]
    order = -1 if problem.transposed else 1  # Then `grad` is the layer's input.
    return lambda inputs: backward(
        *inputs.factors[::order], stand_in.empty(device), None, *layer, (False, True, False)
    )[1]


def _conforming(run: Convolve, wanted: Operand) -> Run:
    def conforming(inputs: Inputs) -> Outputs:
        with _torch.without_autocast():
            return Outputs(conformed(run(inputs), wanted))

    return conforming


def conformed(result: Tensor, wanted: Operand) -> Tensor:
    """With exactly the strides and the dtype that were promised, whichever PyTorch picks."""
    if result.dtype == wanted.dtype:
        if result.stride() == wanted.strides:
            return result
        if replace(wanted, strides=result.stride()).serves_as(wanted):
            return result.as_strided_(wanted.shape, wanted.strides)
    return wanted.empty(result.device).copy_(result)
