"""PyTorch's own norms, upsampling and copy, as plans."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchconv import _torch, activations
from torchconv.backends import aten
from torchconv.backends.memory import chains
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.memory_problem import ChainProblem, MemoryInputs, MemoryOutputs, MemoryProblem
from torchconv.policy import Policy

NAME = aten.NAME
_ops = torch.ops.aten


def candidates(problem: MemoryProblem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    layout = problem.result.layouts[-1]
    if isinstance(problem, ChainProblem):
        # It takes a pass for each operation, so it is not worth timing.
        yield Candidate(NAME, layout, Effort.EXHAUSTIVE, partial(chains.pytorchs, problem))
    else:
        yield Candidate(NAME, layout, Effort.QUICK, partial(plan, problem))


def plan(problem: MemoryProblem) -> Plan:
    settings, forward = problem.settings, problem.direction == "forward"
    compute = {
        "copy": _copy,
        "upsample": _upsample,
        "group_norm": _group_norm if forward else _group_norm_backward,
    }.get(settings.operation, _batch_norm if forward else _batch_norm_backward)

    def run(inputs: Any) -> Any:
        with _torch.without_autocast():
            if not forward and settings.operation in ("instance_norm", "group_norm"):
                inputs = _before_activation(problem, inputs)
            found = compute(problem, inputs)
            if inputs.residual is not None:
                found.result.add_(inputs.residual)
            if forward:
                activations.apply(settings.activation, found.result, inplace=True)
            pairs = zip(found, problem.outputs, strict=True)
            return MemoryOutputs._make([want and aten.conformed(t, want) for t, want in pairs])

    return Plan(run, None, is_pytorchs=True)


def _before_activation(problem: MemoryProblem, inputs: MemoryInputs) -> MemoryInputs:
    """With the gradient of the activation's input, for a norm that measures each sample."""
    if (activation := problem.settings.activation).name == "none":
        return inputs
    mean, scale = (t.repeat_interleave(problem.group, 1) for t in (inputs.mean, inputs.rstd))
    scale = scale if inputs.weight is None else scale * inputs.weight
    by_channel = (..., *[None] * (inputs.source.dim() - 2))
    x = (inputs.source - mean[by_channel]).mul_(scale[by_channel])
    x = x if inputs.bias is None else x.add_(inputs.bias[by_channel])
    grad = activations.gradient(activation, inputs.grad, x.to(inputs.grad.dtype))
    return inputs._replace(grad=grad)


def _copy(problem: MemoryProblem, inputs: MemoryInputs) -> MemoryOutputs:
    return MemoryOutputs(problem.result.empty(problem.device).copy_(inputs.source))


def _upsample(problem: MemoryProblem, inputs: MemoryInputs) -> MemoryOutputs:
    name, shape = f"upsample_nearest{len(problem.settings.scales)}d", problem.result.shape
    if problem.direction == "forward":
        return MemoryOutputs(getattr(_ops, name)(inputs.source.to(problem.result.dtype), shape[2:]))
    return MemoryOutputs(getattr(_ops, f"{name}_backward")(inputs.source, problem.sizes[2:], shape))


def _group_norm(problem: MemoryProblem, inputs: MemoryInputs) -> MemoryOutputs:
    dtype = _widest(problem.result, inputs.weight)
    tensors = _packed(dtype, inputs.source, inputs.weight, inputs.bias)
    return MemoryOutputs(
        *_ops.native_group_norm(*tensors, *_extents(problem), problem.settings.eps)
    )


def _group_norm_backward(problem: MemoryProblem, inputs: MemoryInputs) -> MemoryOutputs:
    dtype = _widest(inputs.grad, inputs.weight)
    tensors = _packed(dtype, inputs.grad, inputs.source, inputs.mean, inputs.rstd, inputs.weight)
    result, *rest = _ops.native_group_norm_backward(*tensors, *_extents(problem), _wanted(problem))
    return MemoryOutputs(result, None, None, *rest)


def _packed(dtype: torch.dtype, *tensors: Any) -> list[Any]:
    """PyTorch's kernels for a group norm ignore the strides even of its parameters."""
    return _cast(dtype, *(t if t is None else t.contiguous() for t in tensors))


def _widest(large: Any, weight: Tensor | None) -> torch.dtype:
    return torch.float32 if weight is not None and weight.dtype == torch.float32 else large.dtype


def _extents(problem: MemoryProblem) -> tuple[int, ...]:
    batch, channels = problem.sizes[:2]
    return batch, channels, problem.source.numel // (batch * channels), problem.settings.groups


def _batch_norm(problem: MemoryProblem, inputs: MemoryInputs) -> MemoryOutputs:
    settings, running = problem.settings, (inputs.running_mean, inputs.running_var)
    tensors = *_as_batch(problem, inputs.source, inputs.weight, inputs.bias), *running
    uses_cudnn = _uses_cudnn(*tensors, settings.measures, settings.eps)
    operator = _ops.cudnn_batch_norm if uses_cudnn else _ops.native_batch_norm
    result, mean, rstd, *_ = operator(*tensors, settings.measures, settings.momentum, settings.eps)
    if inputs.batches is not None:
        inputs.batches.add_(1)
    return MemoryOutputs(_unbatched(problem, result), *(_rows(problem, t) for t in (mean, rstd)))


def _batch_norm_backward(problem: MemoryProblem, inputs: MemoryInputs) -> MemoryOutputs:
    settings, vectors = problem.settings, (inputs.weight, inputs.running_mean, inputs.running_var)
    source, weight, *running = _as_batch(problem, inputs.source, *vectors)
    (grad,), eps = _as_batch(problem, inputs.grad), settings.eps
    measured = [t if t is None else t.view(-1) for t in (inputs.mean, inputs.rstd)]
    if settings.activation.name != "none" and settings.operation == "batch_norm":
        grad = activations.gradient(settings.activation, grad, _normalised_again(problem, inputs))
    if not source.is_cuda:
        measured = _cast((source if weight is None else weight).dtype, *measured)
    if settings.measures and _uses_cudnn(source, weight, weight, None, None, True, eps):
        if grad.stride() != source.stride():
            grad = torch.empty_like(source).copy_(grad)
        tensors = source, grad, weight, None, None, *measured
        nothing = source.new_empty(0, dtype=torch.uint8)
        result, *rest = _ops.cudnn_batch_norm_backward(*tensors, eps, nothing)
    else:
        if not settings.measures:
            measured = [source.new_empty(0, dtype=torch.float32)] * 2
        tensors = grad, source, weight, *running, *measured
        result, *rest = _ops.native_batch_norm_backward(
            *tensors, settings.measures, eps, _wanted(problem)
        )
    if problem.outputs.grad_weight and _is_by_sample(problem):
        rest = [_rows(problem, t).sum(0) for t in rest]
    return MemoryOutputs(_unbatched(problem, result), None, None, *rest)


def _normalised_again(problem: MemoryProblem, inputs: MemoryInputs) -> Tensor:
    """What a batch norm's activation was applied to."""
    weight, bias, mean, variance = _cast(torch.float32, *inputs[1:5])
    eps = problem.settings.eps
    if problem.settings.measures:
        mean, rstd, eps = inputs.mean.view(-1), inputs.rstd.view(-1), 0.0
        weight, variance = rstd if weight is None else weight * rstd, torch.ones_like(rstd)
    return _ops.native_batch_norm(inputs.source, weight, bias, mean, variance, False, 0.0, eps)[0]


def _uses_cudnn(*arguments: Any) -> bool:
    """As PyTorch chooses, unless it would have to copy a tensor for cuDNN."""
    source, *vectors = arguments[:5]
    if not source.is_cuda or vectors[0] is None or vectors[1] is None:
        return False
    to_be_contiguous = [*vectors, source if source.dim() < 4 else None]
    if not all(tensor is None or tensor.is_contiguous() for tensor in to_be_contiguous):
        return False
    absent = source.new_empty(0)
    given = (absent if argument is None else argument for argument in arguments)
    return _torch.batch_norm_backend(*given).name == "Cudnn"


def _is_by_sample(problem: MemoryProblem) -> bool:
    """An instance norm's backward pass always is, as PyTorch's kernel may keep sums in 16 bits."""
    settings = problem.settings
    return settings.operation == "instance_norm" and (
        settings.measures or problem.direction != "forward"
    )


def _as_batch(problem: MemoryProblem, large: Tensor, *vectors: Any) -> tuple[Any, ...]:
    """An instance norm is a batch norm of one sample, which has the channels of all."""
    if not _is_by_sample(problem):
        return large, *vectors
    repeated = (vector if vector is None else vector.repeat(len(large)) for vector in vectors)
    return large.contiguous().view(1, -1, *large.shape[2:]), *repeated


def _unbatched(problem: MemoryProblem, result: Tensor) -> Tensor:
    """In place, as autograd lets nobody change a view that a node of ours has returned."""
    if not _is_by_sample(problem):
        return result
    return result.contiguous().resize_(problem.sizes)


def _rows(problem: MemoryProblem, vector: Tensor) -> Tensor:
    return vector.resize_(vector.numel() // problem.sizes[1], problem.sizes[1])


def _wanted(problem: MemoryProblem) -> list[bool]:
    return [True, *[problem.outputs.grad_weight is not None] * 2]


def _cast(dtype: torch.dtype, *tensors: Any) -> list[Any]:
    return [tensor if tensor is None else tensor.to(dtype) for tensor in tensors]
