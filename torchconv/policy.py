"""What the options demand of one pass, once "auto" has been looked up."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchconv import _torch
from torchconv.problem import LAYOUTS, Layout, Problem, user_direction

# The kinds of device on which search="auto" tunes in the background. A CPU compiles nothing.
TUNED_IN_BACKGROUND = {"cuda"}
# Ends the name of a plan whose epilogue takes statistics. A pin of it also serves a call without.
WITH_STATISTICS = "_statistics"


class TorchFlags(NamedTuple):
    """PyTorch's global switches that bear on a convolution."""

    tf32: bool
    deterministic: bool
    cudnn: bool = True

    @staticmethod
    def read() -> TorchFlags:
        precision, cudnn_deterministic, deterministic, cudnn, _ = raw_torch_flags()
        return TorchFlags(precision == "tf32", cudnn_deterministic or deterministic, cudnn)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Sets the switches that differ, for the whole process."""
        cudnn: Any = torch.backends.cudnn
        switches = (
            (cudnn.conv, "fp32_precision", "tf32" if self.tf32 else "ieee"),
            (cudnn, "deterministic", self.deterministic),
            (cudnn, "enabled", self.cudnn),
        )
        with contextlib.ExitStack() as undo:
            for (owner, name, value), mine, now in zip(switches, self, self.read(), strict=True):
                if mine != now:
                    undo.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, value)
            yield


def raw_torch_flags() -> tuple[str, bool, bool, bool, bool]:
    """The switches as a cache key. Their public properties are too slow for a warm call."""
    return (
        _torch.float32_precision("cuda", "conv"),
        _torch.is_cudnn_deterministic(),
        _torch.is_deterministic(),
        # These two bear on the strides of PyTorch's result.
        _torch.is_cudnn_enabled(),
        _torch.is_mkldnn_enabled(),
    )


@dataclass(frozen=True)
class Policy:
    algorithm: str | None  # None: any
    search: str
    layout: Layout | None  # None: any
    precision: str  # "tf32" or the name of a dtype
    accumulate: str
    tensor_cores: bool | None  # None: allowed
    workspace_limit: float | None  # None: a share of what is free; math.inf: unlimited
    deterministic: bool
    transforms: bool | None  # FFT and Winograd. None: where they are as precise as a direct sum
    torch_flags: TorchFlags  # what `aten` will obey
    # Whether PyTorch's own precision is the one to match. Tuning then settles if "tf32" stays.
    auto_precision: bool
    # Whether the user's own call to PyTorch may have been in the other layout.
    moved: bool

    @staticmethod
    def resolve(options: Mapping[str, Any], problem: Problem, flags: TorchFlags) -> Policy:
        def chosen(name: str) -> Any:
            value = options.get(name, "auto")
            if isinstance(value, dict):
                value = value.get(user_direction(problem.direction, problem.transposed), "auto")
            only_on_gpu = name in ("precision", "accumulate", "tensor_cores", "workspace_limit")
            return None if value == "auto" or (only_on_gpu and not problem.on_gpu) else value

        tensor_cores, limit = chosen("tensor_cores"), chosen("workspace_limit")
        deterministic = chosen("deterministic")
        precision = chosen("precision") or default_precision(
            problem, flags.tf32 and tensor_cores is not False
        )
        deterministic = flags.deterministic if deterministic is None else deterministic
        algorithm, search = chosen("algorithm"), options.get("search", "auto")
        if algorithm and not problem.mean:
            algorithm = algorithm.removesuffix(WITH_STATISTICS)
        waits = algorithm or deterministic or problem.device.type not in TUNED_IN_BACKGROUND
        return Policy(
            algorithm=algorithm,
            search="quick" if search == "auto" and waits else search,
            layout=chosen("layout"),
            precision=precision,
            accumulate=chosen("accumulate") or default_accumulate(precision),
            tensor_cores=tensor_cores,
            workspace_limit=math.inf if limit == "unlimited" else limit,
            deterministic=deterministic,
            transforms=chosen("transforms"),
            torch_flags=flags,
            auto_precision=chosen("precision") is None,
            moved=problem.on_gpu and bool(options.get("moved") or chosen("layout")),
        )

    def __hash__(self) -> int:
        return hash((self.algorithm, self.search, self.layout, self.precision, self.moved))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that a kernel's operands have."""
        return torch.float32 if self.precision == "tf32" else getattr(torch, self.precision)

    @property
    def may_use_tensor_cores(self) -> bool:
        """On operands as they are. Tensor cores would round float32 ones to TF32."""
        return self.tensor_cores is not False and self.precision != "float32"

    def layouts(self, problem: Problem) -> tuple[Layout, ...]:
        """The layouts that may be computed in, the one that needs the fewest copies first."""
        if self.layout:
            return (self.layout,)
        tensors = (*problem.factors, problem.result)
        copied = {way: sum(t.nbytes for t in tensors if way not in t.layouts) for way in LAYOUTS}
        return tuple(sorted(LAYOUTS, key=copied.__getitem__))


def default_precision(problem: Problem, tf32: bool) -> str:
    """What PyTorch may multiply in."""
    if tf32 and problem.on_gpu and problem.dtype == torch.float32:
        return "tf32"
    return str(problem.dtype).removeprefix("torch.")


def default_accumulate(precision: str) -> str:
    return {"float64": "float64", "int8": "int32"}.get(precision, "float32")
