"""What `convert` mixes into norm and upsampling layers. Pickles name these classes."""

# TorchScript reads the classes' annotations, and cannot if they are postponed.
import functools
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchconv import _torch
from torchconv.frontend import classes, plain_modules, redirecting
from torchconv.frontend.memory_calls import is_ours, run
from torchconv.problem import Activation

_NONE = Activation()


def _batch_norm(
    options: str,
    count: Any,
    activation: Activation,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    """This and the next three take the arguments of torch.nn.functional's, and may give None."""
    if input.dim() < 2:
        return None
    momentum = momentum if training else 0.0
    saves = activation is not _NONE and not training and torch.is_grad_enabled()
    if saves and _torch.any_requires_grad(input, weight, bias):
        # Backward normalises again, and a call in training mode may come before it.
        running_mean, running_var = (
            t if t is None else t.clone() for t in (running_mean, running_var)
        )
    settings = ("batch_norm", input.shape[1], training, momentum, eps, activation)
    return run(input, weight, bias, running_mean, running_var, count, settings, options)


def _instance_norm(
    options: str,
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if input.dim() < 3:
        return None
    settings = ("instance_norm", input.shape[1], use_input_stats, momentum, eps)
    if running_mean is None or running_var is None:
        return run(input, weight, bias, running_mean, running_var, None, settings, options)
    if not use_input_stats:
        # Backward gets copies, as in PyTorch, since a call in training mode may come before it.
        running = [t.clone() if torch.is_grad_enabled() else t for t in (running_mean, running_var)]
        return run(input, weight, bias, *running, None, settings, options)
    # Each sample updates a copy, and the copies are averaged.
    copies = [whole.repeat(len(input)) for whole in (running_mean, running_var)]
    result = run(input, weight, bias, *copies, None, settings, options)
    if result is not None:
        for whole, copy in zip((running_mean, running_var), copies, strict=True):
            whole.data.copy_(copy.view(len(input), -1).mean(0))
    return result


def group_norm(
    options: str,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    activation: Activation = _NONE,
) -> Tensor | None:
    if type(num_groups) is not int or num_groups < 1:
        return None
    if torch.is_autocast_enabled("cuda") and torch.is_grad_enabled() and input.itemsize == 2:
        # PyTorch saves a float32 copy for backward, so the caller may still change the input.
        input = input.clone() if _torch.any_requires_grad(input, weight, bias) else input
    settings = ("group_norm", num_groups, True, 0.0, eps, activation)
    return run(input, weight, bias, None, None, None, settings, options)


def interpolate(
    options: str,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Tensor | None:
    spatial = input.shape[2:]
    given = scale_factor if size is None else size
    values = given if isinstance(given, (tuple, list)) else [given] * len(spatial)
    kinds = (int, float) if size is None else (int,)
    if (
        (mode, align_corners, antialias) != ("nearest", None, False)
        or (size is not None and (scale_factor is not None or recompute_scale_factor))
        or not (len(values) == len(spatial) > 0 and all(spatial))
        or any(type(value) not in kinds for value in values)
    ):
        return None
    scales = values if size is None else [n / old for n, old in zip(values, spatial, strict=True)]
    if any(scale % 1 for scale in scales):
        return None
    settings = ("upsample", 0, False, 0.0, 0.0, _NONE, tuple(map(int, scales)))
    return run(input, None, None, None, None, None, settings, options)


def _renamed(method: Any) -> Any:
    """TorchScript takes a method's name from its function."""
    copy = FunctionType(method.__code__, method.__globals__, closure=method.__closure__)
    functools.update_wrapper(copy, method).__name__ = "_pytorchs"
    return copy


# TorchScript compiles these methods as far as `is_scripting` lets it, and knows no `super()`.
class BatchNorm(nn.modules.batchnorm._BatchNorm):
    _options: str = ""
    _pytorchs = _renamed(nn.modules.batchnorm._BatchNorm.forward)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            result = self._ours(input) if is_ours(input) else None
            if result is not None:
                return result
        return self._pytorchs(input)

    def _ours(self, input: Tensor) -> Tensor | None:
        self._check_input_dim(input)
        tracks = self.training and self.track_running_stats
        if tracks and self.momentum is None:
            return None  # Its factor changes with every call.
        mean, variance = self.running_mean, self.running_var
        measures = self.training or (mean is None and variance is None)
        if self.training and not tracks:
            mean = variance = None
        count = self.num_batches_tracked if tracks else None
        rest = (self.weight, self.bias, measures, self.momentum or 0.0, self.eps)
        return _batch_norm(self._options, count, _NONE, input, mean, variance, *rest)


class InstanceNorm(nn.modules.instancenorm._InstanceNorm):
    _options: str = ""
    _pytorchs = _renamed(nn.modules.instancenorm._InstanceNorm._apply_instance_norm)

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            result = self._ours(input) if is_ours(input) else None
            if result is not None:
                return result
        return self._pytorchs(input)

    def _ours(self, input: Tensor) -> Tensor | None:
        tensors = (self.running_mean, self.running_var, self.weight, self.bias)
        measures = self.training or not self.track_running_stats
        return _instance_norm(
            self._options, input, *tensors, measures, self.momentum or 0.0, self.eps
        )


class GroupNorm(nn.GroupNorm):
    _options: str = ""
    _pytorchs = _renamed(nn.GroupNorm.forward)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            result = self._ours(input) if is_ours(input) else None
            if result is not None:
                return result
        return self._pytorchs(input)

    def _ours(self, input: Tensor) -> Tensor | None:
        return group_norm(self._options, input, self.num_groups, self.weight, self.bias, self.eps)


class Upsample(nn.Upsample):
    _options: str = ""
    _pytorchs = _renamed(nn.Upsample.forward)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            result = self._ours(input) if is_ours(input) else None
            if result is not None:
                return result
        return self._pytorchs(input)

    def _ours(self, input: Tensor) -> Tensor | None:
        rest = (self.mode, self.align_corners, self.recompute_scale_factor)
        return interpolate(self._options, input, self.size, self.scale_factor, *rest)


class Lazy:
    """For a layer that takes another class at its first call."""

    @property
    def cls_to_become(self) -> Any:
        ours = BatchNorm if isinstance(self, BatchNorm) else InstanceNorm
        return classes.mix(super().cls_to_become, None, ours)  # type: ignore[misc]


class Rerouting:
    """For a subclass that calls torch.nn.functional itself."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        averages = self.training and isinstance(self, BatchNorm) and self.momentum is None
        if averages or not (args and is_ours(args[0])):
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        forward = plain_modules.only_method(self, super().__call__)  # type: ignore[misc]
        if type(forward) is FunctionType and not _torch.has_global_hooks():
            code, copy = _redirected(forward)
            if copy and code is forward.__code__:
                return copy(self, *args, **kwargs)
        with _Reroute(self._options):
            return super().__call__(*args, **kwargs)  # type: ignore[misc]


_FUNCTIONS: dict[Any, Any] = {
    F.batch_norm: lambda options, *args, **named: _batch_norm(options, None, _NONE, *args, **named),
    F.instance_norm: _instance_norm,
    F.group_norm: group_norm,
    F.interpolate: interpolate,
}
NAMES = ("batch_norm", "instance_norm", "group_norm", "interpolate")
_BATCH_NORM = plain_modules.unpatched(F, "batch_norm")


@functools.lru_cache(maxsize=256)
def _redirected(forward: FunctionType) -> Any:
    """Also gives the code that was copied, which a reloader may replace."""
    # A base class's `forward` may make such a call too, which the mode then finds.
    return forward.__code__, redirecting.redirected(forward, (*NAMES, "forward"), _through)


def _through(layer: Any, after: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, and on its result each of the layer's attributes that `after` names."""
    result = None
    if function is _BATCH_NORM and args and is_ours(args[0]):
        # A checkpoint needs the same tensors saved twice, though hooks come or go in between.
        if after and type(args[0]) is Tensor and not _torch.saved_tensor_hooks(True):
            activation = plain_modules.activation_of(layer, after)
            if activation:
                result = _batch_norm(layer._options, None, activation, *args, **kwargs)
            if result is not None:
                return result
        result = _batch_norm(layer._options, None, _NONE, *args, **kwargs)
    if result is None:
        with _Reroute(layer._options):
            result = function(*args, **kwargs)
    for name in after:
        result = getattr(layer, name)(result)
    return result


class _Reroute(TorchFunctionMode):
    def __init__(self, options: str) -> None:
        self.options = options

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FUNCTIONS and is_ours(args[0]):
            result = _FUNCTIONS[func](self.options, *args, **kwargs or {})
            if result is not None:
                return result
        return func(*args, **kwargs or {})
