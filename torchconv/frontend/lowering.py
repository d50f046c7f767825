"""Reduces any call that PyTorch accepts to passes on batched, real tensors.

It is also the body of torch.ops.torchconv.convolution, which tracers record whole and then expand.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv import _torch, activations, config
from torchconv.frontend import arguments, autocast, eager, ops
from torchconv.frontend.arguments import Arguments
from torchconv.problem import Activation, Layout, Shape, sides
from torchconv.runtime.passes import Pass

# PyTorch's cache of compiled graphs sees a call, and not what we make of it. Naming the release
# there, which nothing reads, keeps an upgrade from running the graphs of the release before.
CALL_SCHEMA = f'{arguments.SCHEMA}, *, str release=""'
_SCHEMA = f"(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, {CALL_SCHEMA}) -> Tensor"
_IN_FLOAT32 = config.encode({"precision": "float32"})
_WITHOUT_STRIDES = ("lazy", "xla")


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, call: Arguments
) -> Tensor:
    kind = input.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        dtype, tensors = torch.get_autocast_dtype(kind), (input, weight, bias, residual)
        input, weight, bias, residual = (autocast.cast(tensor, dtype) for tensor in tensors)
    if any(t is not None and _needs_pytorch(t, input, call) for t in (input, weight, bias)):
        return with_pytorch(input, weight, bias, residual, call)
    spec = single_pass(input, weight, bias, residual, call)
    if spec is None:
        return _rewrite(input, weight, bias, residual, call)
    return eager.apply(spec, input, weight, bias, residual)


def single_pass(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, call: Arguments
) -> Pass | None:
    """Checks a call. Returns the pass that computes it from these very tensors, if there is one."""
    shape = arguments.check(input, weight, bias, residual, call)
    before, after = arguments.ends(weight, call)
    options = config.decode(call.options)
    if (
        input.dim() == call.rank + 1
        or input.is_complex()
        or _is_empty(input.shape, weight.shape, shape)
        # A plan's padded copy would count as workspace, and could leave none within the limit.
        or (before != after and isinstance(options.get("workspace_limit"), int))
        or any(_overhang(call))
    ):
        return None
    transposed = call.output_padding is not None
    chosen, widest = options.get("layout", "auto"), tuple(map(max, before, after))
    layout = _pytorch_layout(input, weight, widest, call) if chosen == "auto" else chosen
    return Pass(
        "grad_input" if transposed else "forward",
        transposed,
        shape,
        layout,
        call.stride,
        before if before == after else before + after,
        call.dilation,
        call.groups,
        call.activation_name,
        call.slope,
        call.options,
    )


def _rewrite(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, call: Arguments
) -> Tensor:
    """Removes one of the things that keep a call from being a single pass."""
    if input.dim() == call.rank + 1:
        residual = None if residual is None else residual.unsqueeze(0)
        return convolve(input.unsqueeze(0), weight, bias, residual, call).squeeze(0)

    shape = arguments.check(input, weight, bias, residual, call)
    if _is_empty(input.shape, weight.shape):
        return with_pytorch(input, weight, bias, residual, call)
    if _is_empty(shape):
        # Only some of PyTorch's kernels allow it, but all allow an empty batch.
        return _finish(_pytorchs(input[:0], weight, bias, call).view(shape), residual, call)
    if input.is_complex():
        return _finish(_complex(input, weight, bias, call), residual, call)

    if call.output_padding is None:
        input, call = evened(input, weight, call)
        return convolve(input, weight, bias, residual, call)

    extras = zip(call.output_padding, call.stride, strict=True)
    within = call._replace(output_padding=tuple(extra % step for extra, step in extras))
    options = config.decode(call.options)
    asked = any(options.get(name, "auto") != "auto" for name in ("precision", "tensor_cores"))
    if input.dtype == torch.float32 and not (asked or "algorithm" in options):
        # PyTorch does this without cuDNN, and so without TF32.
        within = within._replace(options=config.merge(call.options, _IN_FLOAT32))
    longer = F.pad(input, sides((0,) * call.rank, _overhang(call)))
    return convolve(longer, weight, bias, residual, within)


def evened(input: Tensor, weight: Tensor, call: Arguments) -> tuple[Tensor, Arguments]:
    """The same call with even padding, on a copy that has the rest."""
    before, after = arguments.ends(weight, call)
    even = tuple(map(min, before, after))
    rest = (tuple(map(operator.sub, amounts, even)) for amounts in (before, after))
    return F.pad(input, sides(*rest)), call._replace(flat_padding=even)


def _overhang(call: Arguments) -> Shape:
    """Whole strides of output padding. An input gradient has room for less than one."""
    extras = zip(call.output_padding or (), call.stride, strict=False)
    return tuple(extra // step for extra, step in extras)


def _is_empty(*shapes: Sequence[int]) -> bool:
    return any(map(arguments.is_known, [size == 0 for shape in shapes for size in shape]))


def _needs_pytorch(tensor: Tensor, input: Tensor, call: Arguments) -> bool:
    """Whether a tensor is of a kind that only PyTorch's own operators take, such as a DTensor."""
    if input.is_meta:
        # PyTorch lets a meta input find the shape of any layer's result.
        return (tensor.device, tensor.dtype) != (input.device, input.dtype)
    if tensor.is_mkldnn or tensor.device.type in _WITHOUT_STRIDES:
        return True
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if not wrapper or isinstance(tensor, (_torch.FakeTensor, _torch.FunctionalTensor)):
        return False
    return pytorch_honours(call)


def pytorch_honours(call: Arguments) -> bool:
    """Whether no option is set that PyTorch's own convolution would ignore."""
    return config.decode(call.options).keys() <= {"search", "moved"}


def with_pytorch(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, call: Arguments
) -> Tensor:
    return _finish(_pytorchs(input, weight, bias, call), residual, call)


def _pytorchs(input: Tensor, weight: Tensor, bias: Tensor | None, call: Arguments) -> Tensor:
    if arguments.has_pairs(call.padding):
        input, call = evened(input, weight, call)
    if call.output_padding is None:
        padding = "same" if call.padding is None else call.padding
        function = getattr(F, f"conv{call.rank}d")
        return function(input, weight, bias, call.stride, padding, call.dilation, call.groups)
    steps = (call.stride, call.padding, call.output_padding, call.groups, call.dilation)
    return getattr(F, f"conv_transpose{call.rank}d")(input, weight, bias, *steps)


def _finish(result: Tensor, residual: Tensor | None, call: Arguments) -> Tensor:
    activation = Activation(call.activation_name, call.slope)
    return activations.apply(activation, result if residual is None else result + residual)


def _complex(input: Tensor, weight: Tensor, bias: Tensor | None, call: Arguments) -> Tensor:
    if call.activation_name != "none":
        raise RuntimeError(f"activation={call.activation_name!r} is not defined on {input.dtype}")
    x, w = input.resolve_conj(), weight.resolve_conj()
    b = (None, None) if bias is None else (bias.real, bias.imag)
    real = convolve(x.real, w.real, b[0], -convolve(x.imag, w.imag, None, None, call), call)
    imag = convolve(x.real, w.imag, b[1], convolve(x.imag, w.real, None, None, call), call)
    return torch.complex(real, imag)


def _pytorch_layout(input: Tensor, weight: Tensor, padding: Shape, call: Arguments) -> Layout:
    """The layout of PyTorch's result, which depends on the kernel that it would pick."""
    if input.is_meta or (_is_planar(input) and _is_planar(weight)):
        return "nchw"
    if _depends_on_data(input.shape[0]):
        # PyTorch's choice would ask for the batch size, so any stands in.
        input = input.new_empty_strided((2, *input.shape[1:]), input.stride())
    transposed, extra = call.output_padding is not None, call.output_padding or (0,) * call.rank
    steps = (call.stride, padding, call.dilation, transposed, extra, call.groups)
    backend = _torch.convolution_backend(input, weight, None, *steps)
    if call.rank == 1:
        # PyTorch makes a 1D input contiguous and goes on in 2D, where the weight still has a say.
        input, weight = (
            (input if input.is_contiguous() else weight).unsqueeze(2),
            weight.unsqueeze(2),
        )
    memory_format = _torch.convolution_memory_format(input, weight, backend)
    return "nchw" if memory_format == torch.contiguous_format else "nhwc"


def _is_planar(tensor: Tensor) -> bool:
    """Whether no kernel would take it for channels-last. Symbolic strides are not asked."""
    _, channel, *_, last = tensor.stride()
    return type(channel) is type(last) is int and channel > last > 0


def _depends_on_data(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.has_hint()


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *rest: Any,
    release: str = "",
) -> Tensor:
    return convolve(input, weight, bias, residual, Arguments._make(arguments.hashable(rest)))


def _dual_convolution(*arguments: Any, release: str = "") -> Tensor:
    """Dynamo's graphs enter forward mode in C++ alone, where a pass would not notice tangents."""
    outer = _torch.forward_level()
    _torch.set_forward_level(0)
    try:
        return _convolution(*arguments)
    finally:
        _torch.set_forward_level(outer)


for _name, _body in (("convolution", _convolution), ("dual_convolution", _dual_convolution)):
    ops.library.define(_name + _SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
    # Autocast is off by the time a mode expands the operator, and vmap would call it in a loop.
    for _key in ("CompositeImplicitAutograd", "AutocastCPU", "AutocastCUDA", "FuncTorchBatched"):
        ops.library.impl(_name, _body, _key)
