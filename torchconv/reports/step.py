"""Times a model's whole step as it really runs, and says what would take over each part of it."""

from __future__ import annotations

import dataclasses
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchconv import _torch
from torchconv.frontend import eager
from torchconv.reports import kinds
from torchconv.reports.results import Part, Row, Step
from torchconv.runtime import recording
from torchconv.tuning import trials

# The best of so many steps, or of as many as fit in the seconds. Early ones are not warm yet.
_MOST_STEPS, _SECONDS = 12, 2.0
_HOST_BOUND = 1.25  # wall time over GPU time


class Stepper:
    def __init__(
        self,
        entry: Callable[..., Any],
        model: nn.Module,
        arguments: tuple[Sequence[Any], Mapping[str, Any]],
        gpus: Collection[torch.device],
    ) -> None:
        self._entry, self._model, self._arguments, self._gpus = entry, model, arguments, gpus

    def measure(self, rows: Sequence[Row]) -> tuple[Step | None, list[str]]:
        """With a note for whatever could not be timed. The rows are worth having even then."""
        if _torch.is_profiling():
            return None, ["The whole step was not timed, as another profiler is running."]
        wanted = self._model.training or any(t.requires_grad for t in _tensors(self._arguments))
        notes: list[str] = []
        for trains in (True, False) if wanted and torch.is_grad_enabled() else (False,):
            try:
                with torch.set_grad_enabled(trains):
                    return self._measure(rows), notes
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                notes.append(f"{'Backward' if trains else 'The step'} was not timed. {cause}")
            finally:
                torch.clear_autocast_cache()
        return None, notes

    def _measure(self, rows: Sequence[Row]) -> Step:
        self._seconds()  # It tunes.
        times = [self._seconds()]
        while len(times) < _MOST_STEPS and sum(times) < _SECONDS:
            times.append(self._seconds())
        traces = [self._trace() for _ in range(max(1, len(times) // 4))]
        ahead, back = (min(way, key=_total) for way in zip(*traces, strict=True))
        wall_us, total = min(times) * 1e6, _total([*ahead, *back])
        if not total:
            raise RuntimeError("PyTorch's profiler saw no work, as happens without CUPTI")
        return Step(
            wall_us=wall_us,
            gpu_us=total if self._gpus else None,
            host_bound=wall_us > _HOST_BOUND * total if self._gpus else None,
            with_backward=bool(back),
            parts=_parts(ahead, back, partial(_hint, rows, bool(back), bool(self._gpus))),
        )

    def _prepared(self) -> Callable[[], Callable[[], object] | None]:
        """A forward pass, which gives its backward pass if it has one."""
        inputs, keywords = copied(self._arguments)
        leaves = [*self._model.parameters(), *_tensors((inputs, keywords))]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        torch.clear_autocast_cache()  # As it is in each step of a loop.

        def forward() -> Callable[[], object] | None:
            results = self._entry(*inputs, **keywords)
            roots = [tensor for tensor in _tensors(results) if tensor.grad_fn]

            def backward() -> object:
                # Unlike `backward`, it leaves each parameter's `grad` alone.
                with _torch.without_autocast():
                    grads = [*map(torch.ones_like, roots)]
                    return torch.autograd.grad(roots, leaves, grads, allow_unused=True)

            return backward if roots and leaves and torch.is_grad_enabled() else None

        return forward

    def _seconds(self) -> float:
        forward = self._prepared()
        self._wait()
        began = time.perf_counter()
        if backward := forward():
            backward()
        self._wait()
        return time.perf_counter() - began

    def _trace(self) -> tuple[list[kinds.Work], list[kinds.Work]]:
        """The work of forward and of backward."""
        forward = self._prepared()
        # Under a record the same kernels run, but not from a CUDA graph, which hides operators.
        with recording.following([[]]):
            backward, ahead = self._traced(forward)
            return ahead, self._traced(backward)[1] if backward else []

    def _traced(self, call: Callable[[], Any]) -> tuple[Any, list[kinds.Work]]:
        self._wait()
        device = "cuda" if self._gpus else None
        with torch.autograd.profiler.profile(use_device=device, use_kineto=True) as trace:
            result = call()
            self._wait()
        return result, [*kinds.of(trace.kineto_results.events(), bool(self._gpus))]

    def _wait(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)


def copied(arguments: Any) -> Any:
    """A model may write to its inputs or add to a list among them, and it runs more than once."""
    twins: dict[int, Tensor] = {}

    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
            return value
        if id(value) not in twins:
            twin = value.detach().clone()
            if eager.is_dense(value) and not value.is_nested and twin.stride() != value.stride():
                twin = trials.span(value.detach()).clone().as_strided(value.shape, value.stride())
            twins[id(value)] = twin.requires_grad_(value.requires_grad)
        return twins[id(value)]

    return _torch.tree_map(copy, arguments)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors(getattr(value, field.name, None))
    else:  # such as a distribution
        yield from (v for v in getattr(value, "__dict__", {}).values() if isinstance(v, Tensor))


def _total(works: Sequence[kinds.Work]) -> float:
    return sum(work.time_us for work in works)


def _parts(
    forward: Sequence[kinds.Work], backward: Sequence[kinds.Work], hint: Callable[[str, str], str]
) -> list[Part]:
    found: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for work in (*forward, *backward):
        found[work.kind][work.name] += work.time_us
    total, parts = _total([*forward, *backward]), []
    for kind, times in found.items():
        ahead, back = (sum(w.time_us for w in way if w.kind == kind) for way in (forward, backward))
        largest = max(times, key=times.__getitem__)
        parts.append(Part(kind, (ahead + back) / total, ahead, back, largest, hint(kind, largest)))
    return sorted(parts, key=lambda part: -part.share)


def _hint(rows: Sequence[Row], trains: bool, on_gpu: bool, kind: str, operator: str) -> str:
    """`operator` takes most of that kind's time."""
    # Only `fuse` and a layer's own `activation` put more than a bias in an epilogue.
    is_fused = any({*row.convolution.epilogue} - {"bias"} for row in rows)
    may_fuse = not (trains or is_fused)
    if kind in (kinds.PRODUCTS, kinds.OTHER):
        return ""
    if kind == kinds.CONVOLUTIONS:
        return "" if all(row.converted for row in rows) else "convert, or enable for F.conv*"
    if kind == kinds.COPIES:
        moves = not is_fused and any(row.convolution.layout == "nchw" != row.layout for row in rows)
        return ("convert(layout='nhwc')" if trains else "fuse") if moves else ""
    if may_fuse and (on_gpu or kind == kinds.ELEMENTWISE or "batch_norm" in operator):
        return "fuse" if on_gpu else "fuse, where they follow a convolution"
    is_taken = re.search("(batch|instance|group)_norm|nearest", operator)
    if on_gpu and is_taken and not any(row.converted for row in rows):
        return "convert, where they are layers"
    return "torch.compile may fuse them"
