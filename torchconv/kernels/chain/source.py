"""Writes the Triton source of a kernel for some pieces of a chain.

A block keeps to some columns (channels) of one sample, and takes every so many tiles of rows
(pixels) of the result. What is the same for all pixels is computed before that loop. A kernel that
sums over channels holds them all, in a few *segments* of one power of two: 96 are three of 32.
Names go by order of appearance, so chains that differ only in their numbering share a kernel.
"""

from __future__ import annotations

import functools
import math
import re
from typing import Literal, NamedTuple

import torch

from torchconv.chain import REDUCTIONS, Chain

# How the address goes along the channels, or along the pixels' last axis.
Step = Literal["none", "unit", "strided"]


class Access(NamedTuple):
    """A tensor's scalars are its strides by sample, channel and axis, less a unit or absent one."""

    channels: Step
    pixels: Step


class Form(NamedTuple):
    """All that the source depends on, which no size of the batch or of an axis is."""

    chain: Chain
    pieces: tuple[int, ...]
    reads: tuple[Access, ...]  # for the tensors that the pieces need, in order
    grouped: tuple[bool, ...]  # for their group norms: whether a group has several channels
    writes: Access
    modes: tuple[str | None, ...]  # of the padding, for each axis of the pixels
    rows: int
    columns: int  # of a segment
    segments: int
    ragged: bool  # whether some columns lie past the last channel
    whole_vectors: bool  # whether rows lie in aligned runs of eight, which Triton has to be told


_EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "quotient({0}, {1}, {exact})",
    "pow": "power({0}, {1}, {exact})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "neg": "{0} * -1.0",  # Triton's own subtracts from 0, and so never gives -0.
    "reciprocal": "quotient(1.0, {0}, {exact})",
    "sqrt": "sqrt({0}, {exact})",
    **{name: f"tl.{name}({{0}})" for name in ("abs", "rsqrt", "log", "sin", "cos", "erf")},
    "exp": "exp({0}, True)",
    "log1p": "log1p({0})",
    "tanh": "tanh({0})",
    "sigmoid": "gate(1.0, {0}, {exact})",
    "silu": "gate({0}, {0}, {exact})",
    "gelu": "0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",
    "gelu_tanh": "gelu_tanh({0}, {exact})",
    "mish": "mish({0}, {exact})",
    "hardswish": "{0} * hardsigmoid({0})",
    "hardsigmoid": "hardsigmoid({0})",
    "softplus": "softplus({0}, {1}, {2}, {exact})",
    "elu": "elu({0}, {1})",
    "leaky_relu": "tl.where({0} > 0, {0}, {0} * {1})",
    "float16": "{0}.to(tl.float16).to(tl.float32)",
    "bfloat16": "{0}.to(tl.bfloat16).to(tl.float32)",
}
_POWERS = {
    1.0: "{0}",
    2.0: "{0} * {0}",
    3.0: "{0} * {0} * {0}",
    4.0: "({0} * {0}) * ({0} * {0})",
    0.5: _EXPRESSIONS["sqrt"],
    -0.5: _EXPRESSIONS["rsqrt"],
    -1.0: _EXPRESSIONS["reciprocal"],
    -2.0: "quotient(1.0, {0} * {0}, {exact})",
}
_WAVES = {"sin": "wave({0}, False)", "cos": "wave({0}, True)"}
_FAR = 2.0**19  # A tile that has such an angle is computed again.
_LOCAL = re.compile(r"\b(?:(?:v|out|at)[\d_]+|exists|inside)\b")  # the variables of the loop
# From a coordinate that may lie in the padding, to the one that is read.
_FOLDS = {
    "constant": "{at}",
    "replicate": "tl.minimum(tl.maximum({at}, 0), {size} - 1)",
    "reflect": "{size} - 1 - tl.abs({size} - 1 - tl.abs({at}))",
    "circular": "tl.where({at} < 0, {at} + {size}, tl.where({at} < {size}, {at}, {at} - {size}))",
}


class _Value(NamedTuple):
    name: str  # If it goes by channel, each segment has a variable, whose number follows this.
    by_channel: bool = False
    by_pixel: bool = False

    def of(self, segment: int) -> str:
        return f"{self.name}_{segment}" if self.by_channel else self.name


@functools.lru_cache(maxsize=1024)
def write(form: Form) -> str:
    """A function `chain`, whose parameters are:

    - the tensors that it reads, each group norm's mean and rstd, and the result;
    - each tensor's strides, and each group norm's count of groups and reciprocal of their size;
    - the result's strides, and where in it each piece starts;
    - the channels, the pixels, the reciprocal of each axis but the first, and for each padded axis
      the padding before it and its own size.
    """
    return _Writer(form).source()


class _Writer:
    def __init__(self, form: Form, is_careful: bool = False) -> None:
        self.form, self.chain, self.is_careful = form, form.chain, is_careful
        self.angles: list[str] = []  # the largest that each quick sine is given in a tile
        self.segments, self.axes = range(form.segments), range(len(form.modes))
        # The lines before the loop, those that it starts with, and its others.
        self.before: list[str] = []
        self.loading: list[str] = []
        self.loop: list[str] = []
        self.values: dict[int, _Value] = {}
        self.norms = self.names = 0

    def source(self) -> str:
        form = self.form
        self._tile("first", form.rows)
        before, loop = self.before, self.loop
        if self.angles:
            # Libdevice's sine needs many registers, unless a thread has only a few values.
            rows, careful = max(128 // form.columns, 1), _Writer(form, is_careful=True)
            careful._tile("again", min(rows, form.rows))
            again = [*careful.loading, *careful.loop]
            loop += [
                f"if {' | '.join(f'({angle} >= {_FAR})' for angle in self.angles)}:",
                "    tl.debug_barrier()",
                f"    for again in range(first, first + {form.rows}, {rows}):",
                *(8 * " " + _LOCAL.sub(r"\g<0>_again", line) for line in again),
            ]
        # It always holds. In one basic block, ptxas would put off each load until its use.
        loop = [*self.loading, "if first != -channels:", *(f"    {line}" for line in loop)]
        tensors, norms = range(len(form.reads)), range(self.norms)
        parameters = [
            *(f"tensor{at}" for at in tensors),
            *(f"{name}{at}" for at in norms for name in ("mean", "rstd")),
            "result",
            *(f"strides{at}" for at in tensors),
            *(f"{name}{at}" for at in norms for name in ("groups", "group")),
            *("strides", "starts", "channels", "pixels"),
            *(f"extent{axis}" for axis in self.axes[1:]),
            *(f"padding{axis}" for axis in self.axes if form.modes[axis]),
        ]
        steps = f"tl.program_id(1) * {form.rows}, pixels, tl.num_programs(1) * {form.rows}"
        body = [*before, f"for first in range({steps}):", *(f"    {line}" for line in loop)]
        return "\n    ".join([f"def chain({', '.join(parameters)}):", *body]) + "\n"

    def _tile(self, first: str, rows: int) -> None:
        self._locate(first, rows)
        values, count = self.chain.needed(*self.form.pieces), len(self.form.reads)
        loaded = [self._load(place) for place in range(count)]
        self.loading, self.loop = self.loop, []
        for value, raw in zip(values, loaded, strict=False):
            wide = [f"{raw.of(segment)}.to(tl.float32)" for segment in self.segments]
            self.values[value] = self._define(wide, *raw[1:])
        for value in values[count:]:
            self.values[value] = self._compute(value)
        for place, piece in enumerate(self.form.pieces):
            self._store(place, self.values[piece])

    def _locate(self, first: str, rows: int) -> None:
        """Defines each row's coordinates in the result (`out`) and in the tensors (`at`)."""
        form, loop = self.form, self.loop
        self.before.append("sample = tl.program_id(2)")
        for segment in self.segments:
            block = segment if form.segments > 1 else "tl.program_id(0)"
            column = f"{block} * {form.columns} + tl.arange(0, {form.columns})"
            self.before.append(f"column{segment} = {column}")
        loop += [f"out0 = {first} + tl.arange(0, {rows})", "exists = out0 < pixels"]
        for axis in reversed(self.axes[1:]):
            loop.append(f"out0, out{axis} = divide(out0, extent{axis})")
        loop.append("inside = exists")
        for axis, mode in enumerate(form.modes):
            at, size = f"at{axis}", f"padding{axis}[1]"
            loop.append(f"{at} = out{axis}" + (f" - padding{axis}[0]" if mode else ""))
            if mode == "constant":
                loop.append(f"inside = inside & within({at}, {size})")
            elif mode:
                loop.append(f"{at} = {_FOLDS[mode].format(at=at, size=size)}")

    def _define(self, expressions: list[str], by_channel: bool, by_pixel: bool) -> _Value:
        """Takes one for each segment."""
        value = _Value(f"{'v' if by_pixel else 'c'}{self.names}", by_channel, by_pixel)
        self.names += 1
        lines = self.loop if by_pixel else self.before
        for segment in self.segments if by_channel else [0]:
            lines.append(f"{value.of(segment)} = {expressions[segment]}")
        return value

    def _place(
        self, access: Access, strides: str, at: str, rows: str, segment: int, turned: bool = False
    ) -> tuple[str, str]:
        """A tile's offsets and its mask, which `rows` is part of."""
        down, across = ("[None, :]", "[:, None]") if turned else ("[:, None]", "[None, :]")
        factors = (f" * {strides}[{place}]" for place in range(5))
        terms, masks = [f"sample{next(factors)}"], []
        if access.channels != "none":
            factor = "" if access.channels == "unit" else next(factors)
            terms.append(f"column{segment}{across}{factor}")
            masks += [f"(column{segment} < channels){across}"] * self.form.ragged
        if access.pixels != "none":
            steps = [f"{at}{axis}{next(factors)}" for axis in self.axes]
            steps[-1] = f"{at}{self.axes[-1]}" if access.pixels == "unit" else steps[-1]
            pixel = f"({' + '.join(steps)})"
            if access.pixels == "unit" and self.form.whole_vectors and not self.is_careful:
                pixel = f"tl.max_contiguous(tl.multiple_of({pixel}, 8), 8)"
                rows = f"tl.max_constancy({rows}, 8)"
            terms.append(f"{pixel}{down}")
            masks.append(f"{rows}{down}")
        return f"({' + '.join(terms)})", " & ".join(masks)

    def _load(self, place: int) -> _Value:
        access, loads = self.form.reads[place], []
        # Where Triton can't tell which way a tile is contiguous, it takes the last for it.
        turned = access == ("strided", "unit")
        for segment in self.segments:
            offsets, mask = self._place(access, f"strides{place}", "at", "inside", segment, turned)
            load = f"tl.load(tensor{place} + {offsets}{f', {mask}, 0.0' if mask else ''})"
            loads.append(f"tl.trans({load})" if turned else load)
        return self._define(loads, access.channels != "none", access.pixels != "none")

    def _compute(self, value: int) -> _Value:
        name, *given = self.chain.op(value)
        if name == "channels":
            return self.values[given[0]]
        if name in REDUCTIONS:
            return self._reduce(self.values[given[0]], name == "channel_mean")
        if name == "group_norm":
            return self._normalise(self.values[given[0]])
        expression = _EXPRESSIONS[name]
        if name == "pow" and isinstance(given[1], float) and given[1] in _POWERS:
            expression = _POWERS[given.pop()]
        operands = [self.values[x] if isinstance(x, int) else self._constant(x) for x in given]
        by_channel, by_pixel = (any(x[kind] for x in operands) for kind in (1, 2))
        if name in _WAVES and by_pixel and not self.is_careful:
            expression = _WAVES[name]
            sizes = {f"tl.abs({operands[0].of(segment)})": None for segment in self.segments}
            largest = functools.reduce("tl.maximum({}, {})".format, sizes)
            self.angles.append(f"angle{len(self.angles)}")
            self.loop.append(f"{self.angles[-1]} = tl.max({largest})")
        exact = self.chain.dtype == torch.float32
        spelled = [
            expression.format(*(x.of(segment) for x in operands), exact=exact)
            for segment in self.segments
        ]
        return self._define(spelled, by_channel, by_pixel)

    def _constant(self, number: float) -> _Value:
        rounded = torch.tensor(number, dtype=torch.float64, device="cpu").float().item()
        literal = repr(rounded) if math.isfinite(rounded) else f'float("{rounded}")'
        return self._define([f"tl.full((), {literal}, tl.float32)"], False, False)

    def _reduce(self, x: _Value, averages: bool) -> _Value:
        if not x.by_channel:
            return x
        masked = "tl.where((column{1} < channels)[None, :], {0}, 0.0)"
        term = masked if self.form.ragged else "{0}"
        terms = (term.format(x.of(segment), segment) for segment in self.segments)
        total = f"tl.sum({' + '.join(terms)}, 1)[:, None]"
        mean = f"quotient({total}, channels * 1.0, {self.chain.dtype == torch.float32})"
        return self._define([mean if averages else total], False, x.by_pixel)

    def _normalise(self, x: _Value) -> _Value:
        norm, self.norms = self.norms, self.norms + 1
        group = "divide(column{0}, group{1})[0]" if self.form.grouped[norm] else "column{0}"
        place = f" + {group}[None, :], (column{{0}} < channels)[None, :], 0.0" * x.by_channel
        moments = []
        for name in ("mean", "rstd"):
            load = f"tl.load({name}{norm} + sample * groups{norm}{place})"
            loads = [load.format(segment, norm) for segment in self.segments]
            moments.append(self._define(loads, x.by_channel, False))
        normal = [
            "({} - {}) * {}".format(*(part.of(segment) for part in (x, *moments)))
            for segment in self.segments
        ]
        return self._define(normal, x.by_channel, x.by_pixel)

    def _store(self, place: int, value: _Value) -> None:
        for segment in self.segments if value.by_channel else [0]:
            offsets, mask = self._place(self.form.writes, "strides", "out", "exists", segment)
            stored = value.of(segment)
            if "constant" in self.form.modes:
                stored = f"tl.where(inside[:, None], {stored}, 0.0)"
            self.loop.append(f"tl.store(result + starts[{place}] + {offsets}, {stored}, {mask})")
