"""`enable`: takes over `aten::convolution`, in which each of PyTorch's convolutions ends.

A call that nobody watches is taken above autograd, and gets our node. Any other passes through
PyTorch's autograd, modes and transforms first, and is taken where it would reach a device.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from torchconv import _torch, config
from torchconv.backends import aten
from torchconv.config import Options
from torchconv.frontend import arguments, eager, lowering
from torchconv.frontend.gradients import Derivative
from torchconv.problem import Activation
from torchconv.runtime import native, recording, sites
from torchconv.runtime.passes import Site

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The modules from which graphs call the operator. They count on the strides that they traced.
_GRAPHS = ("torch._inductor", "torch._ops")


class _State:
    options: str | None = None  # None: disabled


_state = _State()
_removals: list[Callable[[], None]] = []
_kernels: list[object] = []  # Another thread may still be inside one that has been removed.


class Enabled:
    """As a context manager, it ends with things as they were before `enable`."""

    def __init__(self, before: str | None) -> None:
        self._before = before

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _switch(self._before)


def enable(**options: Unpack[Options]) -> Enabled:
    """Routes every convolution in the process to torchconv, until `disable` or the block's end.

    `options` win over `set_options`, and give way to a `with torchconv.options(...)` block.
    """
    return Enabled(_switch(config.encode(options)))


def disable() -> None:
    """Gives PyTorch its convolutions back. Converted layers stay converted."""
    _switch(None)


def enabled_options() -> str | None:
    """None while it is disabled."""
    return _state.options


def _switch(options: str | None) -> str | None:
    native.load()
    with native.lock:
        before, _state.options = _state.options, options
        if (before is None) != (options is None):
            _register()
        return before


def _register() -> None:
    while _removals:
        _removals.pop()()
    # Tracing remembers which key had a kernel. With ours gone, graphs would lose their gradients.
    for operator in (torch.ops.aten.convolution, torch.ops.aten.convolution_backward):
        _torch.forget_dispatch(operator.default)
    if _state.options is None:
        return
    for name, shortcut, keys in (
        ("aten::convolution", _FORWARD, ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA")),
        ("aten::convolution_backward", _BACKWARD, ("CPU", "CUDA")),
    ):
        for key in keys:
            if shortcut.native:
                _removals.append(shortcut.native.intercept(name, key, True).remove)
            else:
                _removals.append(_intercept_in_python(name, key, shortcut.routes[True]))


def _intercept_in_python(name: str, key: str, function: Callable[..., Any]) -> Callable[[], None]:
    original: Any = torch.library.get_kernel(name, key)

    @_torch.never_traced
    def kernel(keys: Any, *given: Any) -> Any:
        frame: Any = inspect.currentframe()
        caller = frame.f_back and frame.f_back.f_globals.get("__name__")
        del frame
        results = function(*given, caller, key.startswith("Autograd"))
        if results is None:
            return original.call_boxed(keys, *given)
        return results if len(results) > 1 else results[0]

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns when a kernel is covered.
        library.impl(name, kernel, key, with_keyset=True)
    _kernels.append(torch.library.get_kernel(name, key))
    return partial(_torch.remove_library, library)


@_torch.never_traced
def _forward(*given: Any) -> Any:
    """Takes the operator's arguments, the caller's module, and whether autograd is to come."""
    input, weight, bias, *layer, caller, differentiable = given
    tensors, unwatched = (input, weight, bias, None), eager.is_unwatched()
    if differentiable and not unwatched:
        return None
    with _torch.without_torch_function():
        from_graph = isinstance(caller, str) and caller.startswith(_GRAPHS)
        site = _find(tensors, layer, from_graph)
        if site is None:
            return None
        lesson = _FORWARD.lesson(*given) if unwatched else None
        if differentiable:
            return (eager.run_at(site, tensors, lesson),)
        with recording.of_unknown_forward():
            return (eager.run_below_autograd(site, tensors, lesson),)


@_torch.never_traced
def _backward(*given: Any) -> Any:
    grad, input, weight, _, *layer, needed, _, _ = given
    with _torch.without_torch_function():
        site = _find((input, weight, None, None), layer, True)
        if site is None or not eager.is_dense(grad):
            return None
        spec = site.spec
        if (grad.shape, grad.dtype, grad.device) != (spec.result_shape, input.dtype, input.device):
            return None
        derivative = Derivative.of(spec, input, weight, spec.result_layout)

        def compute(grad: Any, input: Any, weight: Any) -> Any:
            wanted = (*needed, False)
            return derivative.gradients(eager.directly, wanted, input, weight, None, grad)[:3]

        if eager.is_unwatched() and (lesson := _BACKWARD.lesson(*given)):
            native.teach(lesson, compute, given[:3])
        with recording.of_unknown_forward(), _torch.without_autocast():
            return compute(grad, input, weight)


def _find(tensors: Any, layer: Any, keeps_strides: bool) -> Site | None:
    enabled = _state.options
    if enabled is None or aten.thread.direct or not all(map(eager.is_dense, tensors)):
        return None
    options = config.merge(config.merge(config.process_options, enabled), config.thread.options)
    facts = (*arguments.hashable(layer), options, keeps_strides)
    return sites.find(facts, tensors, _site, tensors, *facts)


def _site(tensors: Any, *facts: Any) -> Site | None:
    """None for what is no single pass, and for a bad call, which gets PyTorch's own error."""
    stride, padding, dilation, transposed, output_padding, groups, options, keeps_strides = facts
    steps = (stride, padding, dilation, groups, output_padding if transposed else None)
    try:
        call = arguments.parse(tensors[1].dim() - 2, *steps, Activation(), options)
        if call.rank not in (1, 2, 3):
            return None
        spec = lowering.single_pass(*tensors, call._replace(options="") if keeps_strides else call)  # type: ignore[call-arg]
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None
    if spec is None:
        return None
    site = Site(spec._replace(options=options))
    # It saves what PyTorch's node does, as a checkpoint may run the one again in the other's place.
    site.derivative = Derivative.of(site.spec, *tensors[:2])._replace(keeps_both=True)
    return site


_CONTEXT = (*config.INHERITED, (_state, "options"), (aten.thread, "direct"))
_FORWARD = native.Shortcut(_forward, 3, _CONTEXT)
_BACKWARD = native.Shortcut(_backward, 3, _CONTEXT)
native.when_loaded(_register)
