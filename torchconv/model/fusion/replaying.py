"""Replays a fused copy's graphs as CUDA graphs, one for each description of their inputs.

A shape that has come again runs under a record, until that shows only final plans. It is then
captured. A replay copies the inputs into the graph's memory, launches it, and copies the results
out. So nothing in that memory outlasts a call, and all graphs can share it if they take turns.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchconv import _torch, config, tuning
from torchconv.frontend import eager, everywhere
from torchconv.jit import extension
from torchconv.policy import raw_torch_flags
from torchconv.problem import ALIGNMENT
from torchconv.runtime import recording, sites
from torchconv.text import wording
from torchconv.tuning import measure, trials
from torchconv.tuning.memo import Memo

Results = tuple[Any, ...]
Function = Callable[..., Results]

MOST_GRAPHS, MOST_BYTES = 64, 2**30
# A graph that so many calls have not used may give way. Once there have been MOST_GRAPHS captures,
# it also takes so many calls to earn another.
IDLE_CALLS = 256
_MOST_FAILURES = 3  # Another thread can spoil a capture, by waiting for the whole GPU.
_LONGEST_TUNING_WAIT = 32  # calls
_REPLAYS_THAT_PAY = 32  # for a capture
_DEVICE_TYPE = "cuda"


class Replayer:
    """One for a fused copy. Its pickles and copies are empty."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._accounts: Memo[_Account] = Memo(4 * MOST_GRAPHS)
        self._shapes: Memo[_Shape] = Memo(16 * MOST_GRAPHS)
        self._graphs: dict[Hashable, _Graph] = {}
        self._pools: dict[torch.device, _Pool] = {}
        self._calls = self._spent = 0  # `_spent` is the count of calls that captures have used up
        self._generation = sites.generation

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, ()

    def run(self, function: Function, inputs: Sequence[Tensor], held: Sequence[Tensor]) -> Results:
        """What `function(*inputs)` returns. `held` are the other tensors that it reads.

        It must have no side effects and draw no random numbers. It may be run more than once.
        """
        if torch.compiler.is_compiling():
            return function(*inputs)
        account = self._accounts.get(function) or self._accounts.put_if_absent(function, _Account())
        if reason := account.refusal or _obstacle(inputs, held):
            account.reason = reason
            return function(*inputs)
        key = function, _state(), *map(_description, inputs)
        with self._lock:
            self._calls += 1
            if self._generation != sites.generation:  # Other plans have been loaded.
                self.clear()
            if (graph := self._graphs.get(key)) and graph.reads(held):
                graph.last_call = self._calls
                try:
                    return graph.replay(inputs)
                except torch.OutOfMemoryError:
                    self._release()
            shape = self._due(key, graph, account, inputs)
            del graph
        if shape is None:
            return function(*inputs)
        with _recording() as calls:
            results = function(*inputs)
        with self._lock:
            if not all(call.final for call in calls):
                account.reason = "tuning has not finished"
            elif key not in self._graphs and self._has_room() and not account.refusal:
                self._try_capture(key, shape, account, function, inputs, held)
        return results

    def clear(self) -> None:
        """Forgets every graph, and gives their memory back to PyTorch."""
        with self._lock:
            self._release()
            self._accounts.clear()
            self._shapes.clear()
            self._calls = self._spent = 0
            self._generation = sites.generation

    def describe(self, function: Function) -> str:
        with self._lock:
            count = sum(graph.function == function for graph in self._graphs.values())
        if count:
            return f"{wording.count(count, 'shape replays', 'shapes replay')} as a CUDA graph"
        return f"no CUDA graph, as {(self._accounts.get(function) or _Account()).reason}"

    def _due(
        self, key: Hashable, outdated: _Graph | None, account: _Account, inputs: Sequence[Tensor]
    ) -> _Shape | None:
        """Counts a call that is not replayed. Gives its shape if it is time to try a capture."""
        self._graphs.pop(key, None)
        shape = self._shapes.get(key)
        if shape is None:
            self._shapes.put(key, _Shape())
            account.reason = "no shape has come twice"
        elif outdated:
            account.reason = "its memory has been replaced or was needed"
            if outdated.replays >= _REPLAYS_THAT_PAY:
                shape.waits.clear()
            shape.put_off("replaced", 1, 4 * IDLE_CALLS)
        elif _bytes(inputs) >= account.too_large:
            account.reason = f"it needs over {wording.size(MOST_BYTES)}"
        elif shape.is_due():
            if self._has_room():
                shape.put_off("tuning", 1, _LONGEST_TUNING_WAIT)  # or a guard that fails
                return shape
            account.reason = "there are too many shapes"
        return None

    def _has_room(self) -> bool:
        if self._spent > self._calls + (MOST_GRAPHS - 1) * IDLE_CALLS:
            return False
        if len(self._graphs) < MOST_GRAPHS:
            return True
        return min(graph.last_call for graph in self._graphs.values()) < self._calls - IDLE_CALLS

    def _try_capture(
        self,
        key: Hashable,
        shape: _Shape,
        account: _Account,
        function: Function,
        inputs: Sequence[Tensor],
        held: Sequence[Tensor],
    ) -> None:
        # It keeps trials off the GPU, and tuning's thread from taking the interpreter.
        if not measure.lock.acquire(timeout=0.05):
            return
        self._spent = max(self._spent, self._calls) + IDLE_CALLS
        if len(self._graphs) >= MOST_GRAPHS:
            del self._graphs[min(self._graphs, key=lambda key: self._graphs[key].last_call)]
        device, is_cramped = inputs[0].device, False
        try:
            _check_held(held, device)
            if not account.is_inspected:
                _inspect(function, inputs)
                account.is_inspected = True
            if device not in self._pools:
                self._pools[device] = _Pool(device)
            self._graphs[key] = _Graph(self._pools[device], function, inputs, held, self._calls)
            account.failures = 0
            shape.waits.pop("tuning", None)
            if is_cramped := self._pools[device].size() > MOST_BYTES:
                self._bar_largest()
        except _Unfit as unfit:
            account.refusal = account.reason = str(unfit)
        except torch.OutOfMemoryError:
            account.reason, is_cramped = "memory ran out during its capture", True
            shape.put_off("memory", IDLE_CALLS, 16 * IDLE_CALLS)
        except Exception as error:  # The same call has just run, so it is the capture's fault.
            account.reason = "its capture failed: " + str(error).partition("\n")[0]
            account.failures += 1
            if account.failures >= _MOST_FAILURES:
                account.refusal = account.reason
            shape.put_off("failure", 4, IDLE_CALLS)
        finally:
            measure.lock.release()
        if is_cramped or not self._graphs:
            self._release()  # A pool can't shrink.
        if is_cramped:
            torch.cuda.empty_cache()

    def _bar_largest(self) -> None:
        """The largest inputs gain least from a graph."""
        largest = max(self._graphs.values(), key=lambda graph: graph.input_bytes)
        account = self._accounts.put_if_absent(largest.function, _Account())
        account.too_large = largest.input_bytes
        account.reason = f"it needs over {wording.size(MOST_BYTES)}"

    def _release(self) -> None:
        self._graphs.clear()
        self._pools.clear()


@dataclass
class _Account:
    """What is known of a function."""

    reason: str = "it has not run yet"  # why the latest call that was not replayed wasn't
    refusal: str = ""  # why none will be
    is_inspected: bool = False
    failures: int = 0  # in a row
    too_large: int = field(default_factory=lambda: MOST_BYTES)  # bytes of input


class _Shape:
    """When to try the next capture for one description of a function's inputs."""

    def __init__(self) -> None:
        self.waits: dict[str, int] = {}  # the latest for each cause, in calls
        self._left, self._finishes = 0, tuning.finishes()

    def is_due(self) -> bool:
        if self._finishes != tuning.finishes():
            self._left, self._finishes = 0, tuning.finishes()
        self._left -= 1
        return self._left <= 0

    def put_off(self, cause: str, least: int, most: int) -> None:
        """By twice as many calls as the last time."""
        self._left = self.waits[cause] = min(2 * self.waits.get(cause, 0) or least, most)


class _Unfit(Exception):
    """No graph can do what the function does."""


def _obstacle(inputs: Sequence[Tensor], held: Sequence[Tensor]) -> str:
    """What keeps this call from being replayed, if anything does."""
    if recording.is_open() or recording.thread.records or not eager.is_plain(*inputs):
        return "it ran under a record, a mode or a tracer, or on a tensor subclass"
    if not inputs or (device := inputs[0].device).type != _DEVICE_TYPE:
        return "its inputs are not on a GPU"
    for input in inputs:
        if input.device != device:
            return "its inputs are not on one GPU"
        if not sites.has_memory(input) or input.is_nested or input.is_conj() or input.is_neg():
            return "an input is empty, or is not plain memory"
    if torch.is_grad_enabled() and _torch.any_requires_grad(*inputs, *held):
        return "a gradient is needed"
    return "the caller is capturing one" if _Pool.is_capturing(device) else ""


def _state() -> Hashable:
    """All that bears on what runs, besides the inputs."""
    cuda: Any = torch.backends.cuda
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(_DEVICE_TYPE) and torch.get_autocast_dtype(_DEVICE_TYPE),
        torch.get_default_dtype(),
        config.thread.options,
        config.process_options,
        everywhere.enabled_options(),
        raw_torch_flags(),
        _torch.float32_precision("cuda", "matmul"),
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_accumulation,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
    )


def _description(input: Tensor) -> Hashable:
    return input.shape, input.stride(), input.dtype, input.device, input.data_ptr() % ALIGNMENT


def _bytes(inputs: Sequence[Tensor]) -> int:
    return sum(trials.span(input).nbytes for input in inputs)


@contextlib.contextmanager
def _recording() -> Iterator[recording.Record]:
    """Unlike an open `record`, it leaves other threads their replays."""
    calls = recording.Everything()
    with recording.following([calls]):
        yield calls


def _check_held(held: Sequence[Tensor], device: torch.device) -> None:
    if not eager.is_plain(*held) or not all(map(_torch.has_storage, held)):
        raise _Unfit("a parameter or buffer is not a plain tensor")
    if any(tensor.device != device for tensor in held):
        raise _Unfit("a parameter or buffer is not on the inputs' GPU")


def _inspect(function: Function, inputs: Sequence[Tensor]) -> None:
    """Runs it once more, to find what would spoil a capture, or be left out of it unnoticed."""
    # A mode's `with` would also set flags for the whole process.
    _torch.push_mode(_Inspector(inputs[0].device))
    try:
        function(*inputs)
    finally:
        _torch.pop_mode()


class _Inspector(_torch.watcher()):  # type: ignore[misc]
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    @_torch.never_traced
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        given, made = (
            [leaf for leaf in _torch.tree_leaves(tree) if isinstance(leaf, Tensor)]
            for tree in ((args, kwargs), result)
        )
        if all(tensor.device != self._device for tensor in (*given, *made)):
            return result  # It works out a constant on the host.
        name, tags = operator.overloadpacket.__name__, operator.tags
        has_mask = any(tensor.dtype in (torch.bool, torch.uint8) for tensor in given[1:])
        is_sized = torch.Tag.dynamic_output_shape in tags and (name != "index" or has_mask)
        if is_sized or torch.Tag.data_dependent_output in tags:
            raise _Unfit(f"`{name}` reads values on the host")
        # A host's tensor without dimensions is a kernel's number, or attention's unused seed.
        is_copy = name in ("to", "_to_copy", "copy_")
        moved = [t for t in (*given, *made) if is_copy or (t.dim() and t.numel())]
        if name == "lift_fresh" or any(tensor.device != self._device for tensor in moved):
            raise _Unfit(f"`{name}` copies between devices")
        return result


class _View(NamedTuple):
    """A result, by the place of its base among the inputs and then the graph's other bases."""

    base: int
    # Shape, strides and offset from the base's. None for the base itself.
    geometry: tuple[torch.Size, tuple[int, ...], int] | None

    def of(self, bases: Sequence[Tensor]) -> Tensor:
        base = bases[self.base]
        if self.geometry is None:
            return base
        shape, strides, offset = self.geometry
        base = base.detach() if base.requires_grad else base
        return base.as_strided(shape, strides, int(base.storage_offset()) + offset)


class _Graph:
    def __init__(
        self,
        pool: _Pool,
        function: Function,
        inputs: Sequence[Tensor],
        held: Sequence[Tensor],
        call: int,
    ) -> None:
        self.function, self.input_bytes = function, _bytes(inputs)
        self.last_call, self.replays = call, 0
        self._pool, self._addresses = pool, [*map(Tensor.data_ptr, held)]
        self._held = [*{id(tensor): tensor for tensor in held}.values()]
        self._guards = _torch.TensorGuards(
            *self._held, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        with pool.allocating(), _recording() as calls, _without_shared_casts():
            stand_ins = [*map(_stand_in, inputs)]
            # The extension keeps each plan and kernel that it launches here.
            results, self._launch = pool.capture(lambda: function(*stand_ins))
        if not all(call.final for call in calls):
            raise RuntimeError("a plan changed meanwhile")
        self._spans = [*map(trials.span, stand_ins)]
        self._sort(results, stand_ins)

    def _sort(self, results: Results, inputs: Sequence[Tensor]) -> None:
        """Finds what each result is a view of: an input, a held tensor, or memory to copy out."""
        tensors = {id(result): result for result in results if isinstance(result, Tensor)}
        if not eager.is_plain(*tensors.values()) or not all(
            _torch.has_storage(t) and t.device == inputs[0].device for t in tensors.values()
        ):
            raise _Unfit("a result is not a plain tensor on the GPU")
        storages = {t.untyped_storage() for t in tensors.values()}
        self._kept = [t for t in self._held if t.untyped_storage() in storages]
        storages -= {t.untyped_storage() for t in (*inputs, *self._kept)}
        self._owners = [_owner(storage, [*tensors.values()]) for storage in storages]
        bases = [*inputs, *self._kept, *self._owners]
        self._views = [_view(tensor, bases) for tensor in tensors.values()]
        self._places = [
            [*tensors].index(id(result)) if isinstance(result, Tensor) else None
            for result in results
        ]
        self._values = [None if isinstance(result, Tensor) else result for result in results]

    def reads(self, held: Sequence[Tensor]) -> bool:
        """Whether they lie where and as they did."""
        return [*map(Tensor.data_ptr, held)] == self._addresses and self._guards.check(*self._held)

    def replay(self, inputs: Sequence[Tensor]) -> Results:
        self.replays += 1
        with self._pool.turn() as stream:
            for span, input in zip(self._spans, inputs, strict=True):
                span.copy_(input.as_strided(span.shape, (1,)))
            self._launch(stream)
            bases = [*inputs, *self._kept, *map(Tensor.clone, self._owners)]
        tensors = [view.of(bases) for view in self._views]
        pairs = zip(self._places, self._values, strict=True)
        return tuple([value if place is None else tensors[place] for place, value in pairs])


def _stand_in(input: Tensor) -> Tensor:
    """An unwritten tensor with its strides and alignment, so that the same plans run on it."""
    start = input.data_ptr() % 256 // input.itemsize
    memory = input.new_empty(start + trials.span(input).numel())
    return memory.as_strided(input.shape, input.stride(), start)


def _owner(storage: torch.UntypedStorage, results: Sequence[Tensor]) -> Tensor:
    """A tensor whose clone has all of `storage`: one of the results, if one will do."""
    views = [result for result in results if result.untyped_storage() is storage]
    for view in views:
        axes = sorted(range(view.dim()), key=view.stride().__getitem__, reverse=True)
        if 0 < view.nbytes == storage.nbytes() and view.permute(axes).is_contiguous():
            return view
    return views[0].as_strided((storage.nbytes() // views[0].itemsize,), (1,), 0)


def _view(result: Tensor, bases: Sequence[Tensor]) -> _View:
    storage = result.untyped_storage()
    places = [at for at, base in enumerate(bases) if base.untyped_storage() is storage]
    place = next((at for at in places if bases[at] is result), places[0])
    base = bases[place]
    if any(t.is_conj() or t.is_neg() or t.dtype != result.dtype for t in (base, result)):
        raise _Unfit("a result is a view as another type")
    offset = int(result.storage_offset() - base.storage_offset())
    return _View(place, None if base is result else (result.shape, result.stride(), offset))


@contextlib.contextmanager
def _without_shared_casts() -> Iterator[None]:
    """Autocast's copy of a weight ends with its block, and misses a write to the weight."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


class _Pool:
    """The memory that graphs share on one GPU.

    It captures through the driver. `torch.cuda.CUDAGraph` makes every thread's random numbers raise
    while it captures, and after a failed capture leaves the generator and the allocator that way.
    """

    def __init__(self, device: torch.device) -> None:
        if torch.version.hip or torch.cuda.get_allocator_backend() != "native":
            raise _Unfit("it needs CUDA, and PyTorch's own allocator")
        self._index, self._id = device.index, torch.cuda.graph_pool_handle()
        try:
            self._lane = _idle_lanes[device.index].pop()
        except IndexError:
            self._lane = _Lane(device.index)
        with self._lane.allocating(self._id):
            pass  # This makes the pool, and counts as its first user.
        weakref.finalize(self, self._lane.retire, self._id).atexit = False

    @staticmethod
    def is_capturing(device: torch.device) -> bool:
        with torch.cuda.device(device.index):
            return torch.cuda.is_current_stream_capturing()

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        self._lane.make_workspaces()
        with self._lane.allocating(self._id):
            _torch.release_pool(self._index, self._id)  # It would count as a further user.
            with self.turn():  # Deterministic mode fills new memory, which other graphs share.
                yield

    def capture(self, work: Callable[[], Results]) -> tuple[Results, Callable[[int], None]]:
        """Inside `allocating`. Also gives a function that launches the graph on a stream."""
        stream = ctypes.c_void_p(self._lane.stream.cuda_stream)
        graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
        try:
            try:
                _call("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL)
                results = work()
            finally:
                status = _driver().cuStreamEndCapture(stream, ctypes.byref(graph))
            _check("cuStreamEndCapture", status)
            no_flags = ctypes.c_ulonglong(0)
            _call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, no_flags)
        finally:
            if graph:
                _destroy("cuGraphDestroy", graph)

        def launch(stream: int) -> None:
            _call("cuGraphLaunch", executable, ctypes.c_void_p(stream))

        weakref.finalize(launch, _destroy, "cuGraphExecDestroy", executable).atexit = False
        return results, launch

    @contextlib.contextmanager
    def turn(self) -> Iterator[int]:
        """Has the current stream, which it yields, wait for the turn before."""
        with torch.cuda.device(self._index):
            stream, done = torch.cuda.current_stream(self._index), self._lane.done
            done.wait(stream)
            try:
                yield stream.cuda_stream
            finally:
                done.record(stream)

    def size(self) -> int:
        segments = torch.cuda.memory_snapshot(self._id, include_traces=False)
        return sum(segment["total_size"] for segment in segments)


class _Lane:
    """A stream to capture on. Any of PyTorch's may also have been handed to another thread.

    PyTorch keeps cuBLAS's workspaces for each stream for good, so a lane goes from pool to pool.
    """

    def __init__(self, index: int) -> None:
        stream = ctypes.c_void_p()
        with torch.cuda.device(index):
            _call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        self.stream = torch.cuda.ExternalStream(stream.value, index)
        self.done = torch.cuda.Event()  # of the latest replay
        self._index, self._workspaces = index, torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def allocating(self, pool: Any) -> Iterator[None]:
        with torch.cuda.device(self._index), torch.cuda.stream(self.stream):
            _torch.begin_allocating_in_pool(self._index, pool)
            try:
                yield
            finally:
                _torch.end_allocating_in_pool(self._index, pool)

    def make_workspaces(self) -> None:
        """In a pool that is never released, as graphs point to them and Inductor may drop them."""
        with torch.cuda.device(self._index), torch.cuda.stream(self.stream):
            ones, out = torch.ones(2, 16, 16, dtype=torch.float32, device="cuda")
            with self.allocating(self._workspaces):
                torch.mm(ones, ones, out=out)
                torch.addmm(ones[0], ones, ones, out=out)  # This one is cuBLASLt's.

    def retire(self, pool: Any) -> None:
        with extension.load().RelaxedCapture(), torch.cuda.device(self._index):
            self.done.wait(self.stream)  # The allocator takes the memory to be this stream's.
        _torch.release_pool(self._index, pool)
        _idle_lanes[self._index].append(self)


_idle_lanes: dict[int, list[_Lane]] = defaultdict(list)
# As in cuda.h.
_NON_BLOCKING, _THREAD_LOCAL, _OUT_OF_MEMORY = 1, 1, 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_driver(), name)(*arguments))


def _check(name: str, status: int) -> None:
    if status:
        kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{name} gave CUDA error {status}")


def _destroy(name: str, handle: ctypes.c_void_p) -> None:
    """A collection may get here during anybody's capture. A launch under way still ends."""
    with extension.load().RelaxedCapture():
        getattr(_driver(), name)(handle)
