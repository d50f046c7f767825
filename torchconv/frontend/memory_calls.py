"""Routes a norm, an upsampling, a copy or a chain to its site, with an autograd node if it has one.

It goes through no operator. A call that is watched, or that we don't take, gives None, and the
caller then asks PyTorch. So tracers and compilers see what they always have, and so do errors.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv import _torch, config, kernels
from torchconv.backends.memory import formulas
from torchconv.chain import Chain
from torchconv.errors import Refusal
from torchconv.frontend import dispatch, eager
from torchconv.frontend.gradients import layout_of
from torchconv.kernels.chain import launches
from torchconv.memory_problem import ChainInputs, MemoryInputs, Settings
from torchconv.policy import raw_torch_flags
from torchconv.problem import Layout, Operand
from torchconv.runtime import memory_passes, native, recording, sites
from torchconv.runtime.memory_passes import ChainPass, ChainSite, MemoryPass, MemorySite

# On a CPU PyTorch's would be the only candidate.
ON_CPU = False
# PyTorch finds a source's position in float32, which is exact up to these.
_MOST_SCALE, _LONGEST_SIDE = 8, 2**20


def is_ours(input: Any) -> bool:
    """Whether `run` is worth asking. A tracer must not see the sizes being read for it."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return isinstance(input, Tensor) and (input.is_cuda or ON_CPU) and eager.is_unwatched()


def run(*arguments: Any) -> Tensor | None:
    """Takes the first six of `MemoryInputs`, the fields of `Settings` as a tuple, and options."""
    return _CALL.routes[False](*arguments)


def _run(*arguments: Any) -> Tensor | None:
    tensors, (spelled, options) = arguments[:6], arguments[6:]
    if not eager.is_plain(*tensors):
        if eager.is_plain(*tensors[1:]) and _may_unwrap(tensors[0], options):
            return torch.overrides.handle_torch_function(_on_subclass, tensors[:1], *arguments)
        return None
    autocast = torch.is_autocast_enabled(kind := "cuda" if tensors[0].is_cuda else "cpu")
    facts = spelled, config.inherit(options), autocast and torch.get_autocast_dtype(kind)
    site = sites.find(facts, tensors, _site, tensors, *facts)
    trains = torch.is_grad_enabled() and _torch.any_requires_grad(*tensors)
    if not site or (trains and not site.derivative):
        return None
    if trains and site.spec.layout == "nchw" and not tensors[0].is_contiguous():
        # Backward gets the copy, as in PyTorch, so the caller may still change the input.
        return run(tensors[0].contiguous(), *arguments[1:])
    if not site.is_interim and (lesson := _CALL.lesson(*arguments)):
        saved, measures = _saved(site.spec.settings), site.spec.settings.measures
        backward = _BACKWARD[len(saved) + 1 + 2 * measures]
        node = native.Node(backward, site.derivative, saved) if trains else None
        spare = memory_passes.with_spare_state(tensors)
        native.teach(lesson, site.outputs, spare, node=node, changes=memory_passes.STATE * measures)
    return _apply(*tensors, site) if trains else site.compute(MemoryInputs(*tensors)).result


_CALL = native.Shortcut(_run, 6, config.INHERITED)


def chain(chain: Chain, tensors: Sequence[Tensor], options: str) -> Tensor | None:
    """A new tensor, packed channels-last. A call that needs a gradient gets None."""
    if not (tensors and is_ours(tensors[0])):
        return None
    return _chain_call(len(tensors)).routes[False](*tensors, chain.text, options)


@functools.cache
def _chain_call(count: int) -> native.Shortcut:
    return native.Shortcut(_run_chain, count, config.INHERITED)


def _run_chain(*arguments: Any) -> Tensor | None:
    tensors, (text, options) = arguments[:-2], arguments[-2:]
    if not (all(isinstance(tensor, Tensor) for tensor in tensors) and eager.is_plain(*tensors)):
        return None
    if torch.is_grad_enabled() and _torch.any_requires_grad(*tensors):
        return None
    facts = text, config.inherit(options)
    site = sites.find(facts, tensors, chain_site, tensors, *facts)
    if not site:
        return None
    if site.is_generated and (lesson := _chain_call(len(tensors)).lesson(*arguments)):
        native.teach(lesson, site.outputs, tensors)
    return site.outputs(*tensors)[0]


_read_chain = functools.lru_cache(maxsize=1024)(Chain.read)


def chain_site(tensors: Any, text: str, options: str) -> ChainSite | bool:
    """False for a call that is left to the model's own operations."""
    chain, device = _read_chain(text), tensors[0].device
    if len(tensors) != chain.count + 2 * len(chain.measured) or chain.dtype not in kernels.DTYPES:
        return False
    for tensor in tensors:
        is_plain = tensor.dtype in kernels.DTYPES and tensor.numel() and not tensor.is_neg()
        if not is_plain or tensor.device != device:
            return False
    site = ChainSite(ChainPass(chain, options))  # type: ignore[arg-type]
    try:
        if device.type != "cpu":
            kernels.require(device)
        launches.require(site.problem(ChainInputs(tensors)))
    except (Refusal, ValueError):
        return False
    return site


def _may_unwrap(source: Tensor, options: str) -> bool:
    """A handler of its own would miss PyTorch's function, which only a `layout` is worth."""
    if not (torch.overrides.has_torch_function_unary(source) and eager.is_dense(source)):
        return False
    return not dispatch.intercepts(source) or _keeps_layout(config.inherit(options))


def _keeps_layout(options: str) -> bool:
    return config.decode(options).get("layout", "auto") != "auto"


def _on_subclass(source: Tensor, *rest: Any) -> Tensor | None:
    """Its `__torch_function__` calls this, and makes the result one of its own."""
    with _torch.without_torch_function():
        source = source.as_subclass(Tensor)
    return run(source, *rest)


def _site(tensors: Any, spelled: Any, options: str, autocast: Any) -> MemorySite | bool:
    """False for a call that is left to PyTorch."""
    inputs, settings = MemoryInputs(*tensors), Settings(*spelled)
    source = inputs.source
    if not (_is_taken(settings, inputs) and (own := _layout(source))):
        return False
    given = source.device, source.dim(), own, settings._replace(momentum=0.1, groups=2)
    found = _as_pytorch(
        *given, (autocast, raw_torch_flags()), *(t if t is None else t.dtype for t in tensors[:5])
    )
    if found is None:
        return False
    dtype, layout = found
    if _keeps_layout(options) and settings.operation != "copy":
        layout = own
    site = MemorySite(MemoryPass("forward", settings, layout, _name(dtype), options))  # type: ignore[arg-type]
    is_bare = settings.activation.name == "none" and settings.operation != "copy"
    if is_bare or settings.operation == "batch_norm":
        site.derivative = site.spec._replace(
            direction="grad_input", dtype=_name(source.dtype)
        ).text()
    return site


def _is_taken(settings: Settings, inputs: MemoryInputs) -> bool:
    source, weight, bias, *running, count = inputs[:6]
    numbers = (settings.momentum, settings.eps)
    if source.dim() < 2 or any(t is not None and t.device != source.device for t in inputs):
        return False
    if source.dtype not in kernels.DTYPES or not all(type(n) is float for n in numbers):
        return False
    batch, channels, *spatial = source.shape
    if not settings.is_norm:
        sides = zip(settings.scales, spatial, strict=False)
        modest = all(1 <= scale <= _MOST_SCALE and scale * n <= _LONGEST_SIDE for scale, n in sides)
        return modest and len(settings.scales) in (0, len(spatial))
    rows = batch if settings.operation == "instance_norm" and settings.measures else 1
    population = math.prod(spatial) * (batch if settings.operation == "batch_norm" else 1)
    return (
        settings.eps > 0
        and channels % settings.groups == 0
        and (settings.groups == channels or settings.operation == "group_norm")
        and (population * channels > settings.groups or not settings.measures)
        and (weight is not None or bias is None)
        and all(t is None or t.shape == (channels,) for t in (weight, bias))
        and len({t is None for t in running}) == 1
        and all(
            t is None or (t.shape, t.requires_grad) == ((rows * channels,), False) for t in running
        )
        and (count is None or (count.shape, count.dtype) == ((), torch.int64))
    )


def _layout(source: Tensor) -> Layout | None:
    """The one that it is packed in."""
    layouts = Operand.of(source).layouts
    return layout_of(source) if len(layouts) > 1 else next(iter(layouts), None)


@functools.lru_cache(maxsize=1024)
def _as_pytorch(
    device: torch.device, rank: int, layout: Layout, settings: Settings, state: Any, *dtypes: Any
) -> tuple[torch.dtype, Layout] | None:
    """The dtype and the layout of PyTorch's result, from a tiny call. None if it would raise.

    `state` holds all else that they depend on.
    """
    if settings.operation == "copy":
        return dtypes[0], "nchw"
    with torch.no_grad():
        source = Operand.packed((2,) * rank, layout, dtypes[0]).empty(device).zero_()
        weight, bias, *running = (t and torch.ones(2, dtype=t, device=device) for t in dtypes[1:])
        try:
            if settings.operation == "upsample":
                result = F.interpolate(source, scale_factor=2)
            elif settings.operation == "group_norm":
                result = F.group_norm(source, 1, weight, bias)
            else:
                result = getattr(F, settings.operation)(
                    source, *running, weight, bias, settings.measures
                )
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, NotImplementedError):
            return None
    return result.dtype, "nchw" if result.is_contiguous() else "nhwc"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _saved(settings: Settings) -> list[int]:
    """The places of what backward needs, among a forward pass's six inputs and its outputs."""
    if not settings.is_norm:
        return [-1] * 4
    bias = [] if settings.activation.name == "none" else [2]
    return [0, 1, *((7, 8) if settings.measures else (3, 4)), *bias]


@_torch.never_traced
def _backward_of_native_node(*arguments: Any) -> tuple[Tensor | None, ...]:
    *tensors, text, needed, _ = arguments
    return _backward(tensors, text, needed)


# By the count of tensors. A pass that measured has two more outputs, which never get a gradient.
_BACKWARD = {count: native.Shortcut(_backward_of_native_node, count) for count in range(5, 9)}
_read = functools.lru_cache(maxsize=1024)(MemoryPass.read)


def _backward(tensors: Any, text: str, needed: Any) -> tuple[Tensor | None, ...]:
    """`tensors` are those that were saved, and the outputs' gradients."""
    spec = _read(text)._replace(with_parameters=needed[1] or needed[2])
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and eager.is_unwatched():
        with _torch.without_torch_function():
            if all(map(eager.is_dense, tensors)):
                compute = partial(_gradients, spec, needed)
                if lesson := _BACKWARD[len(tensors)].lesson(*tensors, text, needed):
                    native.teach(lesson, compute, tensors)
                return compute(*tensors)
    # The moments depend on the source, so they are taken again.
    inputs = _inputs(spec, *tensors)._replace(mean=None, rstd=None)
    found = formulas.backward(spec.settings, inputs)
    result = found.result.to(getattr(torch, spec.dtype))
    return _wanted(
        needed, result, *(t.to(inputs.weight.dtype) for t in found[3:] if spec.with_parameters)
    )


def _gradients(spec: MemoryPass, needed: Any, *tensors: Any) -> tuple[Tensor | None, ...]:
    inputs = _inputs(spec, *tensors)
    site = sites.find(spec, inputs, MemorySite, spec) or MemorySite(spec)  # type: ignore[arg-type]
    found = site.compute(inputs)
    return _wanted(needed, found.result, found.grad_weight, found.grad_bias)


def _inputs(spec: MemoryPass, *tensors: Any) -> MemoryInputs:
    source, weight, mean, spread, *rest = tensors
    bias, grad = (None, rest[0]) if spec.settings.activation.name == "none" else rest[:2]
    if not spec.settings.is_norm:
        return MemoryInputs(grad)
    if spec.settings.measures:
        return MemoryInputs(source, weight, bias, grad=grad, mean=mean, rstd=spread)
    return MemoryInputs(source, weight, bias, mean, spread, grad=grad)


def _wanted(needed: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
    return tuple(gradients[at] if wanted else None for at, wanted in enumerate(needed))


class _Node(torch.autograd.Function):
    """It saves what the native path's does, as a checkpoint may run one in the other's place."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs, site = MemoryInputs(*arguments[:6]), arguments[6]
        outputs, settings = site.compute(inputs), site.spec.settings
        tensors = (*inputs[:6], *outputs, None)
        ctx.save_for_backward(*(tensors[at] for at in _saved(settings)))
        ctx.origin = site.derivative, settings.measures, recording.thread.records
        ctx.set_materialize_grads(False)
        return outputs.result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 7
        text, measures, records = ctx.origin
        tensors = (*ctx.saved_tensors, grad, *[None] * 2 * measures)
        with recording.following(records) if records else contextlib.nullcontext():
            return (*_backward(tensors, text, ctx.needs_input_grad[:6]), None)


_apply = super(torch.autograd.Function, _Node).apply  # type: ignore[misc]
