"""The internal operators through which a compiled graph runs norms, chains and casts.

They have no derivatives and check nothing: `model/compiler/` makes only calls that fit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchconv import _torch, chain
from torchconv.frontend import eager, memory_calls
from torchconv.frontend.ops import library
from torchconv.memory_problem import MemoryInputs
from torchconv.problem import packed_strides
from torchconv.runtime import native, recording, sites
from torchconv.runtime.memory_passes import MemoryPass, MemorySite

# The native path takes no list of tensors, so a chain's are padded with None.
CHAIN_TENSORS = 12

_read = functools.lru_cache(maxsize=1024)(MemoryPass.read)
_read_chain = functools.lru_cache(maxsize=1024)(chain.Chain.read)


def _operator(name: str) -> Any:
    return getattr(torch.ops.torchconv, name).default


def _define(
    name: str, tensors: Sequence[str], rest: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """`run` takes the call's lesson, if one is due, and then its arguments."""
    library.define(f"{name}({', '.join(tensors)}, {rest}", tags=[torch.Tag.pt2_compliant_tag])
    operator = _operator(name)

    def compute(*arguments: Any) -> Any:
        is_plain = eager.is_plain(*arguments[: len(tensors)])
        with recording.of_unknown_forward():
            return run(shortcut.lesson(*arguments) if is_plain else None, *arguments)

    def above_autograd(keys: Any, *arguments: Any) -> Any:
        given = arguments[: len(tensors)]
        is_plain = eager.is_plain(*given) and all(map(sites.has_memory, given))
        if is_plain and not torch.is_grad_enabled():
            return compute(*arguments)
        with _torch.below_autograd():
            return operator.redispatch(keys & _torch.keys_below_autograd, *arguments)

    library.impl(name, compute, "CompositeExplicitAutograd")
    library.impl(name, above_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake, lib=library)
    shortcut = native.Shortcut(compute, len(tensors), operator=f"torchconv::{name}")
    return operator


def _define_norm(name: str, tensors: Sequence[str], results: str) -> Any:
    """Its tensors have the names of `MemoryInputs`, and its last argument is a `MemoryPass`."""
    names = [tensor.split()[1] for tensor in tensors]
    state = [at for at, tensor in enumerate(tensors) if "!" in tensor]

    def run(lesson: bytes | None, *arguments: Any) -> tuple[Any, ...]:
        *given, text = arguments
        spec = _read(text)
        site = sites.find((name, spec), given, MemorySite, spec) or MemorySite(spec)  # type: ignore[arg-type]

        def outputs(*tensors: Any) -> tuple[Any, ...]:
            found = site.compute(MemoryInputs(**dict(zip(names, tensors, strict=True))))
            return found[:3] if spec.direction == "forward" else (found.result, *found[3:5])

        if lesson:
            spare = [t if t is None or at not in state else t.clone() for at, t in enumerate(given)]
            native.teach(lesson, outputs, spare, changes=state)
        return outputs(*given)

    return _define(name, tensors, f"str spec) -> ({results})", run, _fake_norm)


def _fake_norm(source: Tensor, weight: Any, *rest: Any) -> tuple[Any, ...]:
    spec = _read(rest[-1])
    strides, dtype = packed_strides(source.shape, spec.layout), getattr(torch, spec.dtype)
    result = source.new_empty_strided(source.shape, strides, dtype=dtype)
    if spec.direction == "forward":
        shape = 1 if spec.settings.spans_batch else source.shape[0], spec.settings.groups
        return result, *(source.new_empty(shape, dtype=torch.float32) for _ in range(2))
    if not spec.with_parameters:
        return result, None, None
    return result, weight.new_empty(weight.shape), weight.new_empty(weight.shape)


def _run_chain(lesson: bytes | None, *arguments: Any) -> Tensor:
    *slots, text, options = arguments
    tensors = [tensor for tensor in slots if tensor is not None]
    site = sites.find((text, options), tensors, memory_calls.chain_site, tensors, text, options)
    if not site:
        return _evaluated(*arguments)
    if lesson and site.is_generated:
        native.teach(lesson, lambda *given: site.outputs(*given[: len(tensors)]), slots)
    return site.outputs(*tensors)[0]


def _evaluated(*arguments: Any) -> Tensor:
    """By PyTorch's operators, for fake tensors and for sizes that our kernels don't take."""
    *slots, text, _ = arguments
    with _torch.without_autocast():
        values = chain.evaluate(_read_chain(text), [t for t in slots if t is not None])
    strides = packed_strides(values.shape, "nhwc")
    return values.new_empty_strided(values.shape, strides).copy_(values)


_AFFINE = ("Tensor source", "Tensor? weight", "Tensor? bias")
_RUNNING = ("Tensor(a!) running_mean", "Tensor(b!) running_var", "Tensor(c!)? batches")
_WITH_MOMENTS = "Tensor, Tensor, Tensor"

NORM = _define_norm("_norm", (*_AFFINE, "Tensor? residual"), _WITH_MOMENTS)
TRACKING_NORM = _define_norm(
    "_tracking_norm", (*_AFFINE, "Tensor? residual", *_RUNNING), _WITH_MOMENTS
)
NORM_BACKWARD = _define_norm(
    "_norm_backward",
    (*_AFFINE, "Tensor grad", "Tensor mean", "Tensor rstd"),
    "Tensor, Tensor?, Tensor?",
)
CHAIN = _define(
    "_chain",
    [f"Tensor? tensor{at}" for at in range(CHAIN_TENSORS)],
    "str chain, str options) -> Tensor",
    _run_chain,
    _evaluated,
)


def _empty_casts(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]


def _cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    results = _empty_casts(tensors, dtype)
    _torch.copy_each(results, tensors)
    return results


library.define(
    "_cast_all(Tensor[] tensors, ScalarType dtype) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
)
library.impl("_cast_all", _cast_all, "CompositeExplicitAutograd")
torch.library.register_fake("torchconv::_cast_all", _empty_casts, lib=library)
CAST_ALL = _operator("_cast_all")
