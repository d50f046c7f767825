"""Advice: what a change to the layout, the dtype or the channels gains, found by making it."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from typing import Any

import torch

from torchconv.errors import UnsupportedError
from torchconv.problem import Geometry, Layout, Operand, Problem, Shape, user_direction
from torchconv.reports import floor, timing
from torchconv.reports.candidates import Census
from torchconv.reports.interception import Task
from torchconv.reports.results import Advice
from torchconv.text import wording
from torchconv.tuning import measure
from torchconv.tuning.measure import Timing

_logger = logging.getLogger("torchconv")
# A smaller ratio of times is within noise, or not worth a change.
_GAIN = 1.1
# Half the bytes and twice the rate should give 2. Less than this calls for an explanation.
_EXPECTED_OF_FLOAT16 = 1.3
_NEAR = 1.3
# Seconds that a call can take however little it does.
_FIXED_COST = 20e-6


class Adviser:
    """Each change is tuned as a call with it would be, and compared with the chosen plan."""

    def __init__(self, task: Task, census: Census, now: Timing, least: floor.Floor | None) -> None:
        self._task, self._census, self._now, self._floor = task, census, now, least
        self._problem, self._policy = task.problem, task.policy
        # The layout that the caller keeps its tensors in.
        fewest_copies = replace(self._policy, layout=None).layouts(self._problem)[0]
        self._layout = _layout_of(self._problem.factors[0], fewest_copies)
        self._other_layout: Layout = "nchw" if self._layout == "nhwc" else "nhwc"
        self._times: dict[Problem, Timing | None] = {}

    def advise(self) -> list[Advice]:
        others = (self._widen,) if self._problem.quantized else (self._pad, self._halve)
        steps = (self._search, self._change_layout, *others, self._limit)
        return [advice for step in steps if (advice := step())]

    def _search(self) -> Advice | None:
        usable = (c for c in self._census.candidates if not c.pinned_only)
        best = next(usable, None)
        if not (best and best.time_us) or self._now.device * 1e6 < _GAIN * best.time_us:
            return None
        direction = user_direction(self._problem.direction, self._problem.transposed)
        pin = best.name if direction == "forward" else {direction: best.name}
        text = f"With algorithm={pin!r} {self._outcome(best.time_us * 1e-6)}."
        return Advice("algorithm", text, best.time_us)

    def _change_layout(self) -> Advice | None:
        problem, layout = self._problem, self._other_layout
        if all(layout in t.layouts for t in (*problem.factors, problem.result)):
            return None
        measured = self._time(layout=layout)
        if measured is None:
            return None
        text = f"With its tensors in {layout.upper()} {self._outcome(measured.device)}."
        if self._now.device > _GAIN * measured.device and not problem.quantized:
            text += f" convert(model, layout={layout!r}) keeps a model in that layout."
        return Advice("layout", text, measured.device * 1e6)

    def _pad(self) -> Advice | None:
        measured = self._time(padded=True) if _is_ragged(self._problem) else None
        if measured is None:
            return None
        channels = self._problem.geometry.weight[:2]
        changes = " and ".join(dict.fromkeys(f"{n} to {_round_up(n)}" for n in channels if n % 8))
        text = f"With the channels padded from {changes} {self._outcome(measured.device)}."
        return Advice("channels", text, measured.device * 1e6)

    def _widen(self) -> Advice | None:
        """What 8 bits gain. A CPU's 8-bit path is there for its numbers, so it is not compared."""
        measured = self._time(dtype=torch.float16) if self._problem.on_gpu else None
        if measured is None:
            return None
        text = f"With float16 tensors {self._outcome(measured.device)}."
        return Advice("precision", text, measured.device * 1e6)

    def _halve(self) -> Advice | None:
        """Compares 16 bits with more, whichever of them the caller has."""
        dtype = self._problem.dtype
        has_half = dtype.itemsize == 2
        narrow, other = (dtype, torch.float32) if has_half else (torch.float16, torch.float16)
        name, speedup = wording.dtype(narrow), self._arithmetic_speedup(narrow) or math.inf
        rate = f"this device multiplies {name} matrices at {speedup:.2f} times its float32 rate"
        if speedup < 0.5 and not has_half:
            # Emulated float16 can be a hundred times as slow, which is not worth waiting for.
            return Advice("precision", f"float16 will not help: {rate}.")
        measured = self._time(dtype=other)
        if measured is None:
            return None
        text = f"With {wording.dtype(other)} tensors {self._outcome(measured.device)}."
        half, full = (self._now, measured) if has_half else (measured, self._now)
        if not has_half and self._policy.dtype.itemsize == 2:
            text += " As it is, each call casts the operands and the result."
        elif _wall(full) < _EXPECTED_OF_FLOAT16 * _wall(half):
            as_the_rate_predicts = half.device * speedup < _NEAR * full.device
            lacking = speedup < _EXPECTED_OF_FLOAT16 and as_the_rate_predicts
            cause = rate if lacking else self._why_no_gain(narrow, half)
            text += f" Here {name} gains little or nothing, because {cause}."
        return Advice("precision", text, measured.device * 1e6)

    def _arithmetic_speedup(self, dtype: torch.dtype) -> float | None:
        try:
            half, full = (
                floor.flops_per_second(self._problem.device, self._variant(dtype=d).policy)
                for d in (dtype, torch.float32)
            )
        except torch.OutOfMemoryError:
            return None
        return half / full if half and full else None

    def _why_no_gain(self, dtype: torch.dtype, half: Timing) -> str:
        if half.host > half.device:
            return "the host takes longer to launch it than the GPU takes to run it"
        layout = self._other_layout
        trials = [(layout, False, f"the layout holds it back: in {layout.upper()}")]
        if _is_ragged(self._problem):
            cause = "the fast kernels need channels in multiples of 8: padded and in NHWC"
            trials.append(("nhwc", True, cause))
        for layout, padded, cause in trials:
            measured = self._time(dtype, layout, padded)
            if measured and half.device > _EXPECTED_OF_FLOAT16 * measured.device:
                time = wording.duration(measured.device * 1e6)
                return f"{cause}, {wording.dtype(dtype)} takes {time}"
        variant = self._variant(dtype=dtype)
        least = floor.floor(variant.problem, variant.policy)
        if least and half.device * 1e6 > 2 * least.time_us:
            if half.device < _FIXED_COST:
                return "it is so small that the fixed cost of a call is most of its time"
            return (
                f"it takes {half.device * 1e6 / least.time_us:.1f} times its floor: the time "
                "goes on neither the arithmetic nor the bytes that a narrower type saves"
            )
        if self._variant(dtype=torch.float32).policy.precision == "tf32":
            return "float32 may use tensor cores too, as TF32"
        return "no kernel for this shape makes use of the narrower type"

    def _limit(self) -> Advice | None:
        now, least = self._now, self._floor
        if now.host > now.device:
            return Advice(
                "launch",
                f"The host takes {wording.duration(now.host * 1e6)} to launch it, longer than the "
                "GPU takes to run it. A larger batch or a CUDA graph gains more than any kernel.",
            )
        # Far below the floor, the tensors are in a cache and the floor says nothing.
        if least is None or not 1 / _NEAR < now.device * 1e6 / least.time_us < _NEAR:
            return None
        if least.bound == "memory":
            moved = wording.size(floor.least_bytes(self._problem))
            text = f"It is bound by memory: copying its {moved} would take"
            remedy = "moving fewer bytes"
        else:
            text = "It is bound by arithmetic: at the rate of a large matrix product it would take"
            remedy = "fewer operations" + ("" if self._problem.quantized else " or a narrower type")
        time = wording.duration(least.time_us)
        return Advice(least.bound, f"{text} {time}. Nothing but {remedy} will gain much.")

    def _outcome(self, seconds: float) -> str:
        ratio = self._now.device / seconds
        verdict = "about the same"
        if ratio > _GAIN:
            verdict = f"{ratio:.1f} times as fast"
        elif ratio < 1 / _GAIN:
            verdict = f"{1 / ratio:.1f} times as long"
        return f"it takes {wording.duration(seconds * 1e6)}, {verdict}"

    def _variant(
        self, dtype: torch.dtype | None = None, layout: Layout | None = None, padded: bool = False
    ) -> Task:
        problem = self._problem
        geometry = _padded(problem.geometry) if padded else problem.geometry
        shapes = geometry.shapes(problem.direction)
        shapes |= {"bias": shapes["result"][1:2], "residual": shapes["result"]}

        def like(operand: Operand, shape: Shape) -> Operand:
            order = layout or _layout_of(operand, self._layout)
            return Operand.packed(shape, order, dtype or operand.dtype)

        given = ((name, getattr(problem, name)) for name in shapes)
        operands: Any = {name: operand and like(operand, shapes[name]) for name, operand in given}
        changed = replace(problem, geometry=geometry, **operands)
        if dtype:
            changed = replace(changed, scale=None, residual_scale=None, out_scale=None)
        dropped = ["algorithm"]
        dropped += ["layout"] if layout else []
        dropped += ["precision", "accumulate", "tensor_cores"] if dtype else []
        return Task(changed, {k: v for k, v in self._task.options.items() if k not in dropped})

    def _time(
        self, dtype: torch.dtype | None = None, layout: Layout | None = None, padded: bool = False
    ) -> Timing | None:
        """None if the changed problem cannot run."""
        task = self._variant(dtype, layout, padded)
        if task.problem not in self._times:
            _logger.info("trying %s", task.problem)
            try:
                _, measured = timing.of_choice(task, measure.rotation(task.operands()))
            except (UnsupportedError, torch.OutOfMemoryError):
                return None
            self._times[task.problem] = measured
        return self._times[task.problem]


def _wall(measured: Timing) -> float:
    """What a call takes in a loop of eager calls."""
    return max(measured.device, measured.host)


def _is_ragged(problem: Problem) -> bool:
    return problem.geometry.groups == 1 and any(n % 8 for n in problem.geometry.weight[:2])


def _round_up(channels: int) -> int:
    return -(-channels // 8) * 8


def _padded(geometry: Geometry) -> Geometry:
    (batch, inputs, *size), (outputs, _, *filter) = geometry.input, geometry.weight
    return replace(
        geometry,
        input=(batch, _round_up(inputs), *size),
        weight=(_round_up(outputs), _round_up(inputs), *filter),
    )


def _layout_of(operand: Operand, otherwise: Layout) -> Layout:
    """A tensor with one channel has both layouts, and one with gaps has neither."""
    return operand.layouts[0] if len(operand.layouts) == 1 else otherwise
