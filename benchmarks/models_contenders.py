"""Checks and times one contender on one model."""

from __future__ import annotations

import contextlib
import gc
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchconv
from benchmarks import turns
from benchmarks.models_zoo import MODELS
from torchconv.model.fusion.capture.entry import Captures

PLAIN, TUNED, OURS = "NCHW", "channels-last, cudnn.benchmark", "torchconv"
# Each row's contenders, ours last.
ROWS = {
    "inference": (PLAIN, TUNED, OURS),
    "batch_1": (PLAIN, TUNED, OURS),
    "training": (PLAIN, TUNED, OURS),
    "compiled_inference": (TUNED, OURS),
    "compiled_training": (TUNED, OURS),
    "float32_inference": (PLAIN, TUNED, OURS),
    "float32_training": (PLAIN, TUNED, OURS),
}
KINDS = {
    "eager": ("inference", "batch_1", "training"),
    "compiled": ("compiled_inference", "compiled_training"),
    "float32": ("float32_inference", "float32_training"),
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SAMPLED = 2**16
_ROUND_SECONDS = 0.05
_MOST_ERROR = 0.25  # relative, however inexact stock PyTorch is


@dataclass(frozen=True)
class Job:
    model: str
    row: str
    contender: str
    folder: Path  # where `prepare` leaves references
    dry: bool  # on the CPU, with tiny inputs
    mode: str = "default"  # of `torch.compile`

    def __str__(self) -> str:
        return f"{self.model}, {self.row}, {self.contender}"

    @property
    def device(self) -> str:
        return "cpu" if self.dry else "cuda"

    @property
    def trains(self) -> bool:
        return self.row.endswith("training")

    @property
    def compiles(self) -> bool:
        return self.row in KINDS["compiled"]

    @property
    def eager_row(self) -> str:
        return self.row.removeprefix("compiled_")

    @property
    def dtype(self) -> torch.dtype:
        """Of inference, or of autocast in training."""
        if self.row in KINDS["float32"]:
            return torch.float32
        return MODELS[self.model].dtype or (torch.bfloat16 if self.trains else torch.float16)

    @property
    def reference(self) -> Path:
        return self.folder / f"{self.model}.{self.eager_row}.pt"


def _input(job: Job) -> Tensor:
    entry, generator = MODELS[job.model], torch.Generator().manual_seed(0)
    x = torch.randn(entry.tiny if job.dry else entry.model.input, generator=generator)
    return (x[:1] if job.row == "batch_1" else x).to(job.device)


def _model(job: Job) -> nn.Module:
    """With the same weights in every process."""
    entry = MODELS[job.model]
    torch.manual_seed(0)
    with torch.device(job.device):
        model = entry.model.build()
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        # A scale that starts at zero would keep its whole branch out of what is checked.
        norm.weight.data.masked_fill_(norm.weight == 0, 0.2)
        # Otherwise an untrained network is chaotic, and rounding swamps what is checked.
        norm.bias.data.copy_(2 * norm.weight.data)
    if norms and not job.trains:
        for norm in norms:
            norm.momentum = 1.0
        x = _input(replace(job, row="inference"))
        with turns.turn(), torch.no_grad(), _in_float32():
            entry.call(model.train(), x)
            _free()
    return model.train(job.trains)


def _in_float32() -> Any:
    return torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False)


def _step(job: Job, exact: bool = False) -> Callable[[bool], list[Tensor]]:
    """A function that takes a step. If told to, it returns samples of the output and gradients."""
    model, x = _model(job), _input(job)
    if not (job.trains or exact):
        model, x = nn.Module.to(model, job.dtype), x.to(job.dtype)
    fuses = job.contender == OURS and not (job.trains or job.compiles)
    if job.contender != PLAIN and not fuses and x.dim() > 3:
        # One at a time, as a model may have weights of both ranks.
        for tensor in (x, *model.parameters()):
            if layout := _CHANNELS_LAST.get(tensor.dim()):
                tensor.data = tensor.data.contiguous(memory_format=layout)

    entry = MODELS[job.model]
    if job.compiles:
        backend = "torchconv" if job.contender == OURS else "inductor"
        method = getattr(model, name := entry.model.method)
        setattr(model, name, torch.compile(method, backend=backend, mode=job.mode, dynamic=False))
    elif fuses:
        model = torchconv.fuse(model, cuda_graphs=entry.cuda_graphs)
    elif job.contender == OURS:
        model = torchconv.convert(model, layout="nhwc")
    run = partial(entry.call, model)
    if job.trains:
        return _training(job, run, [p for p in model.parameters() if p.requires_grad], x, exact)

    @torch.no_grad()
    def infer(sample: bool) -> list[Tensor]:
        output = run(x)
        return [_sample(output)] if sample else []

    return infer


def _training(job: Job, run: Any, parameters: list[Any], x: Tensor, exact: bool) -> Any:
    # With no learning rate it does the same work, and every step has the result that is checked.
    optimiser = torch.optim.SGD(parameters, lr=0.0, momentum=0.9, fused=not job.dry)
    targets: list[Tensor] = []
    in_float32 = exact or job.dtype == torch.float32

    def train(sample: bool) -> list[Tensor]:
        optimiser.zero_grad()
        with contextlib.nullcontext() if in_float32 else torch.autocast(job.device, job.dtype):
            output = run(x)
        if not targets:
            generator = torch.Generator(job.device).manual_seed(1)
            targets.append(torch.randn(output.shape, device=job.device, generator=generator))
        # Without a scale, float16 gradients would underflow.
        scale = output.numel() ** 0.5 if job.dtype == torch.float16 else None
        loss = F.mse_loss(output.float(), targets[0])
        (loss * scale if scale else loss).backward()
        optimiser.step()
        if not sample:
            return []
        grads = [p.grad.flatten() for p in parameters if p.grad is not None]
        return [_sample(output), _sample(torch.cat(grads))]

    return train


def _sample(tensor: Tensor) -> Tensor:
    index = torch.randint(tensor.numel(), (_SAMPLED,), generator=torch.Generator().manual_seed(0))
    return tensor.detach().take(index.to(tensor.device)).float().cpu()


def _errors(found: list[Tensor], exact: list[Tensor]) -> list[float]:
    return [((a - b).norm() / b.norm()).item() for a, b in zip(found, exact, strict=True)]


def set_up(job: Job, gpu: Any) -> None:
    """`gpu` is the lock of `turns`. An eager row tunes as it does for users."""
    (turns.join if job.compiles else turns.share)(gpu)
    os.environ.setdefault("TORCHCONV_CACHE_DIR", str(job.folder))
    torch.backends.cudnn.benchmark = job.contender == TUNED
    torch.set_num_threads(1)


def prepare(job: Job) -> None:
    """Saves results in full float32, and the errors of stock PyTorch in 16 bits or TF32."""
    stock = replace(job, row=job.eager_row, contender=PLAIN)
    steps = _step(stock, exact=True), _step(stock)
    with turns.turn():
        with _in_float32():
            exact = steps[0](True)
        errors = _errors(steps[1](True), exact)
        del steps
        _free()
    torch.save((exact, errors), job.reference)


class Trial:
    """A contender's step, from its first call to its time. A wrong result gets no time."""

    def __init__(self, job: Job) -> None:
        if job.compiles:
            _before_compiling(job)
        self._job, self._step = job, _step(job)
        self._result: dict[str, Any] = {}
        self._times: list[float] = []
        self._count = 1

    def warm_up(self) -> None:
        """Poses every problem, so that tuning can compile in the background."""
        job = self._job
        if not job.compiles:
            # From now on one process is called at a time, and a crash must leave no lock held.
            turns.share(contextlib.nullcontext())
        with torchconv.record() as calls, _timing_captures() as captures:
            self._result["first_call_s"] = self._seconds(1)
            self._result["capture_s"] = sum(captures)
            # A second compiled step may capture a CUDA graph, which is not to be recorded.
            if not job.compiles:
                self._step(False)
        if bool(calls) != (job.contender == OURS):
            raise RuntimeError(f"{job.contender} made {len(calls)} calls to torchconv")
        self._step(False)  # After a graph break, Dynamo compiles again.
        with turns.turn():
            self._release()

    @turns.turn()
    def tune(self) -> None:
        # A final plan may lead to a problem that an interim one did not.
        for _ in range(2):
            torchconv.finish_tuning()
            self._step(False)
        self._release()

    @turns.turn()
    def check(self) -> None:
        """Measures a warm step's errors and memory."""
        job = self._job
        for _ in range(2):
            self._step(False)
        exact, stock_errors = torch.load(job.reference)
        self._result |= {
            "peak_bytes": None if job.dry else _peak_bytes(self._step),
            "errors": _errors(self._step(True), exact),
            "stock_errors": stock_errors,
        }
        if not job.dry:
            self._count = max(2, round(_ROUND_SECONDS / self._seconds(1)))

    @turns.turn()
    def time_a_round(self) -> list[float]:
        """Gives all its rounds' times."""
        self._times.append(1e3 * self._seconds(self._count))
        return self._times

    def result(self) -> dict[str, Any]:
        pairs = zip(self._result["errors"], self._result["stock_errors"], strict=True)
        right = all(error <= min(2 * stock, _MOST_ERROR) for error, stock in pairs)
        return {"ms": min(self._times) if right else None, "rounds": self._times, **self._result}

    def _release(self) -> None:
        """Leaves the GPU's memory to the other processes."""
        # A CUDA graph goes on using the workspace that cuBLAS had when it was captured.
        _free(workspaces=not self._job.compiles)

    def _seconds(self, count: int) -> float:
        """Wall time, host included."""
        synchronize = torch.get_device_module(self._job.device).synchronize
        synchronize()
        began = time.perf_counter()
        for _ in range(count):
            self._step(False)
        synchronize()
        return (time.perf_counter() - began) / count


# A process holds one trial, which these functions run from outside it.
_trial: list[Trial] = []


def load(job: Job) -> None:
    _trial[:] = [Trial(job)]


def warm_up() -> None:
    _trial[0].warm_up()


def tune() -> None:
    _trial[0].tune()


def check() -> None:
    _trial[0].check()


def time_a_round() -> list[float]:
    return _trial[0].time_a_round()


def end() -> dict[str, Any]:
    result = _trial.pop().result()
    _free()
    return result


@contextlib.contextmanager
def _timing_captures() -> Iterator[list[float]]:
    """In the thread's own time, as other processes are compiling on the same cores."""
    seconds, capture = [], Captures._capture

    def timed(*args: Any) -> None:
        began = time.thread_time()
        capture(*args)
        seconds.append(time.thread_time() - began)

    with mock.patch.object(Captures, "_capture", timed):
        yield seconds


def _before_compiling(job: Job) -> None:
    from torch._inductor import config

    # Among torch.compile's `options` it would come too late for Dynamo, and freeze nothing.
    config.freezing = not job.trains
    if not job.dry:
        turns.include_inductor(int(os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", 1)))
        turns.share_kernel_times(job.folder / "kernel_times")
    if job.contender == TUNED:
        # `cudnn.benchmark` keeps what it finds here, while the GPU is ours alone.
        step = _step(replace(job, row=job.eager_row))
        with turns.turn():
            step(False)
            del step
            _free()


def _peak_bytes(step: Callable[[bool], list[Tensor]]) -> int:
    torch.cuda.reset_peak_memory_stats()
    step(False)
    # What a CUDA graph works in counts as free, though nothing else can have it.
    pooled = [s for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"])]
    spare = sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)
    return torch.cuda.max_memory_allocated() + spare


def _free(workspaces: bool = True) -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        if workspaces:
            # Each thread that has called cuBLAS keeps 32 MiB, which would count against a step.
            torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
