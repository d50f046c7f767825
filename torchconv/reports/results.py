"""What `explain` and `profile` return: plain values that print, display and convert to JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from torchconv.policy import Policy
from torchconv.problem import Direction, Layout, Pairs, Problem, Shape, user_direction
from torchconv.text import wording

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import RenderableType


@dataclass(frozen=True)
class Convolution:
    """A pass as it is computed. The shapes are those of the forward pass."""

    direction: Direction
    transposed: bool
    input_shape: Shape
    weight_shape: Shape
    output_shape: Shape
    stride: Shape
    padding: Shape | Pairs
    dilation: Shape
    groups: int
    epilogue: tuple[str, ...]
    dtype: str
    layout: Layout | None  # of the input or incoming gradient; None if packed in neither
    precision: str
    accumulate: str

    @staticmethod
    def of(problem: Problem, policy: Policy) -> Convolution:
        geometry, activation = problem.geometry, problem.activation.name
        input, output = geometry.input, geometry.output
        epilogue = [name for name in ("scale", "bias", "residual") if getattr(problem, name)]
        epilogue += [activation] if activation != "none" else []
        epilogue += [f"to {wording.dtype(problem.result.dtype)}"] if problem.quantized else []
        return Convolution(
            direction=user_direction(problem.direction, problem.transposed),
            transposed=problem.transposed,
            input_shape=output if problem.transposed else input,
            weight_shape=geometry.weight,
            output_shape=input if problem.transposed else output,
            stride=geometry.stride,
            padding=geometry.spelled_padding,
            dilation=geometry.dilation,
            groups=geometry.groups,
            epilogue=tuple(epilogue),
            dtype=wording.dtype(problem.dtype),
            layout=next(iter(problem.factors[0].layouts), None),
            precision=policy.precision,
            accumulate=policy.accumulate,
        )


@dataclass(frozen=True)
class Candidate:
    """One algorithm in one layout. None stands for what is not known."""

    name: str
    backend: str
    layout: Layout
    supported: bool
    reason: str | None = None  # why it cannot run
    time_us: float | None = None
    workspace_bytes: int | None = None
    relative_error: float | None = None
    tensor_cores: bool | None = None
    deterministic: bool | None = None
    pinned_only: bool = False  # It rounds more than others, so no search takes it.


@dataclass(frozen=True)
class Advice:
    topic: str
    text: str
    time_us: float | None = None  # measured with the change made


class _Printable:
    def renderable(self, top: int | None = None) -> RenderableType:
        """For a `rich` console."""
        raise NotImplementedError

    def text(self, top: int | None = None, width: int | None = None) -> str:
        """As `print` shows it. `top` keeps only that many rows."""
        from torchconv.text import console

        return console.as_text(self.renderable(top), width)

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.to_json())

    def to_json(self: Any) -> str:
        return json.dumps(asdict(self), indent=2, allow_nan=False)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        from torchconv.text import console

        return console.as_html(self.renderable())


@dataclass(frozen=True, repr=False)
class Report(_Printable):
    convolution: Convolution
    device: str
    options: dict[str, Any]
    chosen: Candidate | None  # what a call would run; None if it would raise
    pytorch_time_us: float | None
    floor_us: float | None
    bound: str | None  # what sets the floor: "memory" or "arithmetic"
    advice: list[Advice]
    candidates: list[Candidate]  # fastest first, then the untimed, then the refused
    absent_backends: dict[str, str]  # those with no candidate, and why

    def renderable(self, top: int | None = None) -> RenderableType:
        from torchconv.reports import tables

        return tables.of_report(self, top)

    def plot(self) -> Figure:
        """Time against workspace, with PyTorch's time and the floor. Needs matplotlib."""
        from torchconv.reports import plot

        return plot.of_report(self)


@dataclass(frozen=True)
class Row:
    """One convolution that a model ran."""

    name: str  # of its layer, or of the innermost module that was running
    convolution: Convolution
    converted: bool  # False: PyTorch ran it, and the rest says what torchconv would do
    algorithm: str
    layout: Layout
    share: float  # of the time of all convolutions
    time_us: float
    pytorch_time_us: float | None
    speedup: float | None
    floor_us: float | None
    times_floor: float | None


@dataclass(frozen=True)
class Part:
    """One kind of work in a step. Its times are those of kernels, or on a CPU of operators."""

    kind: str
    share: float  # of all parts' time
    forward_us: float
    backward_us: float
    largest: str  # the operator that takes most of it, or "torchconv"
    hint: str  # what would take it over, if anything would


@dataclass(frozen=True)
class Step:
    """A whole call of the model as it is."""

    wall_us: float
    gpu_us: float | None  # None on a CPU
    host_bound: bool | None
    with_backward: bool
    parts: list[Part]  # the largest first


@dataclass(frozen=True, repr=False)
class Profile(_Printable):
    device: str
    time_us: float
    pytorch_time_us: float | None
    floor_us: float | None
    rows: list[Row]  # in the order in which they ran
    step: Step | None = None
    notes: list[str] = field(default_factory=list)  # why the step or its backward was not timed

    def renderable(self, top: int | None = None) -> RenderableType:
        from torchconv.reports import tables

        return tables.of_profile(self, top)
