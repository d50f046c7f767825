"""Finds the folds of modules that could not be traced, by a capture's dry run on a made-up input.

The input may lead another way than a real one, so this only settles which weights are folded.
`matching` lets a real call's graph use one where that has the same operations.
"""

from __future__ import annotations

import contextvars
import logging
import sys
from collections.abc import Collection
from typing import Any

from torch import fx, nn

from torchconv import _torch
from torchconv.model.fusion import effects, interception, references, tracing
from torchconv.model.fusion.capture import calls, program
from torchconv.model.fusion.capture.dry_run import DryRun
from torchconv.model.fusion.capture.watching import Refusal
from torchconv.model.fusion.folding import Folder

_log = logging.getLogger("torchconv")

_BATCH, _SIDE = 2, 64  # Most strides and windows divide this.


def fold(scope: tracing.Scope, folder: Folder, traced: Collection[nn.Module]) -> None:
    """Inner modules go first, as theirs are the shortest runs and the likeliest inputs."""
    seen = {*traced}
    for module in reversed(scope.names):
        left = [inner for inner in module.modules() if inner not in seen]
        if module in seen or "_captures" not in vars(module) or not _may_gain(module, left):
            continue
        seen.update(left)
        reached = (value for inner in module.modules() for value in effects.of_call(inner).reached)
        caches = [*filter(references.is_empty_cache, reached)]
        try:
            folder.fold_for_captures(_rehearse(module, scope), scope.changing)
        except (Exception, Refusal, SystemExit) as error:
            _log.info("fuse finds no folds in %s: %s", scope.names[module] or "the model", error)
        for cache in caches:  # A capture refuses a tensor that it finds there.
            cache.cache_clear()


def _may_gain(module: nn.Module, left: list[nn.Module]) -> bool:
    """Whether it has a layer, and a batch norm or a tensor of its own with as many channels."""
    channels = {x.out_channels for x in left if isinstance(x, tracing.Layer)}
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    tensors += (x for inner in left if (x := inner._buffers.get("running_var")) is not None)
    return any(tensor.numel() in channels for tensor in tensors)


def _rehearse(module: nn.Module, scope: tracing.Scope) -> fx.Graph:
    if "forward" in vars(module):
        raise Refusal("its `forward` has been replaced")
    # Calls under a mode are not captured, and a profiler that is written in C can't be put back.
    if _torch.has_function_mode() or not callable(sys.getprofile() or id):
        raise Refusal("a mode or a profiler is active")
    first: Any = next(x for x in module.modules() if isinstance(x, nn.modules.conv._ConvNd))
    shape = _BATCH, first.in_channels, *[_SIDE] * len(first.kernel_size)
    args = tuple(first.weight.new_empty(()).expand(shape) for _ in tracing.inputs_of(module))
    dry = DryRun(module, scope)
    with interception.lock, interception.without_collection(), _torch.without_dispatch_modes():
        contextvars.copy_context().run(dry.run, (args, {}), calls.Arguments(args, {}))
        with _torch.without_torch_function():
            program.simplify(dry, assumes=True)
    return dry.recorder.graph
