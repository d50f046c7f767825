"""Every private name of torch's that we use.

One that a later torch lacks gives way to a slower stand-in, or raises an error that names it when
it is asked for. Those in modules that torch has yet to load are looked up on first use.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])

PATHS = {
    # Who is watching a call
    "count_dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "dispatch_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "push_mode": "torch.utils._python_dispatch:_push_mode",
    "pop_mode": "torch.utils._python_dispatch:_pop_mode",
    "has_function_mode": "torch._C:_is_torch_function_mode_enabled",
    "has_global_hooks": "torch.nn.modules.module:_has_any_global_hook",
    "without_torch_function": "torch._C:DisableTorchFunction",
    "is_profiling": "torch.autograd:_profiler_enabled",
    "is_tracing": "torch._C:_is_tracing",
    "has_func_transforms": "torch._C:_are_functorch_transforms_active",
    "has_autocast": "torch._C:_is_any_autocast_enabled",
    "without_autocast": "torch._C:_DisableAutocast",
    "dispatch_key": "torch._C:_parse_dispatch_key",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "without_dispatch_keys": "torch._C:_ExcludeDispatchKeyGuard",
    # Autograd
    "set_grad_mode": "torch._C:_set_grad_enabled",
    "any_requires_grad": "torch._C:_any_requires_grad",
    "wants_all_gradients": "torch.autograd:Variable._execution_engine.is_checkpoint_valid",
    "saved_tensor_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "will_execute": "torch._C:_will_engine_execute_node",
    "backward_id": "torch._C:_current_graph_task_id",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "keys_below_autograd": "torch._C:_after_autograd_keyset",
    "is_forward_mode_enabled": "torch._C:_is_fwd_grad_enabled",
    "set_forward_mode": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "unpack_dual": "torch:_unpack_dual",
    "SingleLevelFunction": "torch.autograd.function:_SingleLevelFunction",
    "single_level": "torch._functorch.utils:enable_single_level_autograd_function",
    # Flags, whose public properties are too slow for a warm call
    "float32_precision": "torch._C:_get_fp32_precision_getter",
    "is_cudnn_deterministic": "torch._C:_get_cudnn_deterministic",
    "is_deterministic": "torch._C:_get_deterministic_algorithms",
    "is_cudnn_enabled": "torch._C:_get_cudnn_enabled",
    "is_mkldnn_enabled": "torch._C:_get_mkldnn_enabled",
    # Tensors and convolutions
    "has_storage": "torch._C:_has_storage",
    "current_gpu": "torch._C:_cuda_getDevice",
    "empty_on_current_gpu": "torch._C:_dynamo.guards._empty_strided_cuda",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "convolution_backend": "torch._C:_select_conv_backend",
    "convolution_memory_format": "torch._C:_conv_determine_backend_memory_format",
    "batch_norm_backend": "torch._C:_select_batch_norm_backend",
    "cudnn_version": "torch._C:_cudnn.getVersionInt",
    "spin_gpu": "torch.cuda:_sleep",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map": "torch.utils._pytree:tree_map",
    "copy_each": "torch:_foreach_copy_",
    "pad": "torch._C:_nn.pad",
    "assertion": "torch:_assert",
    # CUDA graphs
    "begin_allocating_in_pool": "torch._C:_cuda_beginAllocateCurrentStreamToPool",
    "end_allocating_in_pool": "torch._C:_cuda_endAllocateToPool",
    "release_pool": "torch._C:_cuda_releasePool",
    "TensorGuards": "torch._C:_dynamo.guards.TensorGuards",
    # Compilers
    "register_script_builtin": "torch.jit._builtins:_register_builtin",
    "Patcher": "torch.fx._symbolic_trace:_Patcher",
    "wrap_functions": "torch.fx._symbolic_trace:_autowrap_check",
    "wrap_registered": "torch.fx._symbolic_trace:_patch_wrapped_functions",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "DataDependent": "torch._subclasses.fake_tensor:DataDependentOutputException",
    "DataDependentShape": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
    "without_fake_mode": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "TracingContext": "torch._guards:TracingContext",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "Inductor": "torch:_TorchCompileInductorWrapper",
    "partitioner_config": "torch._functorch.config",
    "inductor_config": "torch._inductor.config",
    "inductor_decompositions": "torch._inductor.decomposition:select_decomp_table",
    "force_stride_order": "torch._inductor.inductor_prims:force_stride_order",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "install_guard": "torch._dynamo.guards:install_guard",
    "AttrSource": "torch._dynamo.source:AttrSource",
    "LocalSource": "torch._dynamo.source:LocalSource",
    "current_trace": "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "frames": "torch._C:_dynamo.eval_frame",
}
_STAND_INS: dict[str, Any] = {
    "has_autocast": lambda: True,
    "has_global_hooks": lambda: True,
    "saved_tensor_hooks": lambda _: True,
    "any_requires_grad": lambda *tensors: any(t is not None and t.requires_grad for t in tensors),
    "wants_all_gradients": lambda: True,
    "is_cudnn_deterministic": lambda: torch.backends.cudnn.deterministic,
    "is_deterministic": torch.are_deterministic_algorithms_enabled,
    "is_cudnn_enabled": lambda: torch.backends.cudnn.enabled,
    "is_mkldnn_enabled": lambda: torch.backends.mkldnn.enabled,
    "current_gpu": torch.cuda.current_device,
    "empty_on_current_gpu": lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device="cuda"
    ),
    "cudnn_version": torch.backends.cudnn.version,
}
# Modules that `model/registration.py` waits for, and then adds to.
BACKEND_REGISTRY = "torch._dynamo.backends.registry"
JOINT_PASSES = "torch._inductor.fx_passes.joint_graph"


class MissingError(RuntimeError):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"torchconv needs {path}, which torch {torch.__version__} lacks. "
            "Upgrade torchconv, or install an older torch."
        )


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = pkgutil.resolve_name(PATHS[name])
    except (ImportError, AttributeError) as error:
        if name not in _STAND_INS:
            raise MissingError(PATHS[name].replace(":", ".")) from error
        found = _STAND_INS[name]
    globals()[name] = found
    return found


# Dynamo traces through some of these, and has to find them in place.
for _name, _path in PATHS.items():
    if _path.partition(":")[0] in sys.modules:
        with contextlib.suppress(MissingError):
            __getattr__(_name)


def forward_level() -> int:
    """Negative outside forward mode."""
    try:
        return forward_ad._current_level
    except AttributeError as error:
        raise MissingError("torch.autograd.forward_ad._current_level") from error


def set_forward_level(level: int) -> None:
    forward_ad._current_level = level


def is_hooked(module: Any) -> bool:
    """Whether calling it runs hooks of its own, or compiled code."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or module._compiled_call_impl is not None
    )


def schema_of(operator: Any) -> Any:
    return operator._schema


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def remove_library(library: torch.library.Library) -> None:
    library._destroy()


def add_backend(registry: Any, entry: Any) -> None:
    registry._BACKENDS.setdefault(entry.name, entry)


def count_graph_for(name: str, module: torch.nn.Module) -> None:
    """Has the graph that is being compiled count against the recompile limit of one argument.

    A guard on its identity would do that too, but then copies that share weights would not share
    the graph, and torch 2.11 can crash when such a module is freed. This one checks nothing.
    """
    reference = weakref.ref(module)

    def note(builder: Any, _guard: Any) -> None:
        getattr(builder, "id_matched_objs", {})[name] = reference

    source = __getattr__("LocalSource")(name, is_input=True)
    __getattr__("install_guard")(source.make_guard(note))


def assume_constant(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_traced(function: _Function) -> _Function:
    """torch.compiler.disable, likewise, for a function that the dispatcher calls."""
    frames = __getattr__("frames")
    try:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return torch.compiler.disable(function)
    return function


@functools.cache
def watcher() -> Any:
    """The base of our dispatch modes."""

    class Watcher(__getattr__("DispatchMode")):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Skipping it means importing it, which takes seconds.

    return Watcher


@functools.cache
def fakes() -> Any:
    """A FakeTensorMode for devices that exist.

    Without a GPU the usual one installs a stand-in for CUDA that is freed with its thread, and
    the process's first backward pass then crashes.
    """

    class Fakes(__getattr__("FakeTensorMode")):  # type: ignore[misc]
        avoid_device_init = False

    return Fakes


def forget_dispatch(operator: Any) -> None:
    """Empties the Python dispatcher's cache of an operator's kernels."""
    getattr(operator, "_dispatch_cache", {}).clear()
