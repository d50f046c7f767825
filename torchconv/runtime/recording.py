"""`record`: a list of the passes that really ran."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchconv import _torch
from torchconv.problem import Direction, Layout, Pairs, Shape
from torchconv.runtime import native


@dataclass(frozen=True)
class Call:
    """One executed pass. The shapes are those of the forward pass, whatever the direction."""

    direction: Direction
    algorithm: str
    backend: str
    workspace_bytes: int | None  # None for `aten`, whose use is unknown
    layout: Layout
    precision: str
    accumulate: str
    input_shape: Shape
    weight_shape: Shape
    output_shape: Shape
    stride: Shape
    padding: Shape | Pairs
    dilation: Shape
    groups: int
    transposed: bool
    final: bool = True  # False while tuning may still put another plan in its place
    # Or "batch_norm", "instance_norm", "group_norm", "upsample", "copy" or "chain".
    operation: str = "convolution"


Record = list[Call]


class Everything(Record):
    """A record that also gains the passes between convolutions."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.records: tuple[Record, ...] = ()


thread = _Thread()
# Every open record, by id.
_open: dict[int, Record] = {}


@contextlib.contextmanager
def record(*, everything: bool = False) -> Iterator[list[Call]]:
    """Yields a list that gains a `Call` for each pass that this thread runs in the block.

    The backward passes of a recorded forward are added too, even when they run after the block.
    It lists those of convolutions and, with `everything`, those of norms, upsampling and copies.
    """
    calls: Record = Everything() if everything else []
    _open[id(calls)] = calls
    try:
        with following([calls]):
            yield calls
    finally:
        del _open[id(calls)]


@contextlib.contextmanager
def following(records: Sequence[Record]) -> Iterator[None]:
    """Adds this thread's passes to `records` as well."""
    outer = thread.records
    thread.records = tuple({id(calls): calls for calls in (*outer, *records)}.values())
    native.pause(True)
    try:
        yield
    finally:
        native.pause(False)
        thread.records = outer


def is_open() -> bool:
    return bool(_open)


def of_unknown_forward() -> contextlib.AbstractContextManager[None]:
    """Autograd runs a GPU's backward on its own threads, and only our node carries a record there.

    A pass from compiled code or from PyTorch's node goes to every open record.
    """
    if _open and not thread.records and _torch.backward_id() != -1:
        return following(tuple(_open.values()))
    return contextlib.nullcontext()
