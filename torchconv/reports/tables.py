"""Lays reports out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from torchconv.text import wording
from torchconv.text.console import table

if TYPE_CHECKING:
    from torchconv.reports.results import Convolution, Profile, Report, Step

_MOST_NAMES = 3


def title(convolution: Convolution) -> str:
    c = convolution
    parts = [f"input {wording.shape(c.input_shape)}", f"weight {wording.shape(c.weight_shape)}"]
    for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1)):
        values = getattr(c, name)
        if isinstance(values[0], tuple):
            parts.append(f"{name} {values}")
        elif set(values) != {usual}:
            parts.append(f"{name} {wording.shape(values if len(set(values)) > 1 else values[:1])}")
    parts += [f"{c.groups} groups"] if c.groups > 1 else []
    kind = f"conv{'_transpose' if c.transposed else ''}{len(c.stride)}d"
    return f"{kind} {c.direction}: {', '.join([*parts, *c.epilogue])}"


def of_report(report: Report, top: int | None) -> RenderableType:
    c = report.convolution
    setting = (
        f"{c.dtype} tensors in {c.layout or 'no packed layout'}, multiplied in {c.precision} and "
        f"added in {c.accumulate}, on {report.device}"
    )
    sections: list[RenderableType | None] = [
        Text.assemble((title(c), "bold"), "\n", setting),
        _candidates(report, top),
        _list("Cannot run", list(_refusals(report))),
        _list(None, list(_summary(report))),
        _list("Advice", [("-", advice.text) for advice in report.advice]),
    ]
    return Group(*[part for section in sections if section for part in ("", section)][1:])


def _candidates(report: Report, top: int | None) -> RenderableType | None:
    supported = [c for c in report.candidates if c.supported]
    shown = [c for i, c in enumerate(supported) if top is None or i < top or c is report.chosen]
    if not shown:
        return None
    listing = table(
        "", "algorithm", "layout", ">time", ">workspace", ">error", "tensor cores", "deterministic"
    )
    for c in shown:
        listing.add_row(
            "*" if c is report.chosen else "!" if c.pinned_only else "",
            c.name,
            c.layout,
            _known(c.time_us, wording.duration),
            _known(c.workspace_bytes, wording.size),
            _known(c.relative_error, "{:.1e}".format),
            *(_known(b, lambda b: "yes" if b else "no") for b in (c.tensor_cores, c.deterministic)),
            style="bold green" if c is report.chosen else None,
        )
    notes = [f"{len(supported) - len(shown)} more not shown"] if shown != supported else []
    notes += ["* chosen"] if report.chosen else []
    notes += ["! rounds more, so it runs only on request"] * any(c.pinned_only for c in shown)
    notes += ["? not known"]
    if any(c.time_us is None for c in supported) and any(c.time_us for c in supported):
        notes.append("search='exhaustive' times all")
    return Group(listing, Text("; ".join(notes), "dim"))


def _refusals(report: Report) -> Iterator[tuple[str, str]]:
    """A line for each cause, as hundreds of cuDNN's engines share a few."""
    outcomes: dict[str, set[str | None]] = defaultdict(set)
    for c in report.candidates:
        outcomes[c.name].add(c.reason)
    by_cause: dict[str, dict[str, None]] = defaultdict(dict)
    # Classic algorithms first, since their names say more than an engine's number.
    for c in sorted(report.candidates, key=lambda c: ":" in c.name):
        if c.reason and c.backend not in report.absent_backends:
            label = c.name if len(outcomes[c.name]) == 1 else f"{c.name} ({c.layout})"
            by_cause[c.reason][label] = None
    for cause, labels in by_cause.items():
        names = [label for label in labels if ":" not in label]
        others = [label for label in labels if ":" in label]
        if len(others) > _MOST_NAMES:
            others = [f"{others[0]} and {len(others) - 1} more"]
        yield ", ".join(names + others), cause
    by_reason: dict[str, list[str]] = {}
    for backend, reason in report.absent_backends.items():
        by_reason.setdefault(reason, []).append(backend)
    yield from ((", ".join(backends), reason) for reason, backends in by_reason.items())


def _summary(report: Report) -> Iterator[tuple[str, str]]:
    chosen = report.chosen
    if chosen is None:
        yield "Chosen", "nothing; a call would raise an error"
    else:
        time = f"{wording.duration(chosen.time_us)}, " if chosen.time_us else ""
        yield "Chosen", f"{time}{chosen.name} in {chosen.layout}"
    ours = chosen.time_us if chosen else None
    if report.pytorch_time_us:
        ratio = f", {report.pytorch_time_us / ours:.2f} times as long" if ours else ""
        yield "PyTorch", wording.duration(report.pytorch_time_us) + ratio
    if report.floor_us:
        ratio = f"; the chosen plan takes {ours / report.floor_us:.2f} times that" if ours else ""
        yield "Floor", f"{wording.duration(report.floor_us)}, set by {report.bound}{ratio}"


def of_profile(profile: Profile, top: int | None) -> RenderableType:
    rows = profile.rows
    if top is not None:
        rows = sorted(rows, key=lambda row: -row.share)[:top]
    listing = table(
        "layer", "weight", ">share", ">time", "algorithm", "layout", ">speed-up", ">/ floor"
    )
    for row in rows:
        listing.add_row(
            row.name,
            wording.shape(row.convolution.weight_shape),
            f"{row.share:.1%}",
            wording.duration(row.time_us),
            row.algorithm,
            row.layout,
            _known(row.speedup, "{:.2f}".format),
            _known(row.times_floor, "{:.1f}".format),
        )
    time = wording.duration(profile.time_us)
    total = f"Convolutions on {profile.device}: {len(profile.rows)}, in {time}."
    if profile.pytorch_time_us:
        total += f" PyTorch takes {wording.duration(profile.pytorch_time_us)}."
    if profile.floor_us:
        total += f" The floor is {wording.duration(profile.floor_us)}."
    if stock := sum(not row.converted for row in profile.rows):
        total += f"\nNot converted: {stock}. Their rows show what torchconv would do."
    whole = ["", *_step(profile.step)] if profile.step else []
    return Group(listing, "", Text(total), *whole, *map(Text, profile.notes))


def _step(step: Step) -> list[RenderableType]:
    ways = (">forward", ">backward")[: 1 + step.with_backward]
    listing = table("kind", ">share", *ways, "largest", "to take it over")
    for part in step.parts:
        times = map(wording.duration, (part.forward_us, part.backward_us)[: len(ways)])
        listing.add_row(part.kind, f"{part.share:.1%}", *times, part.largest, part.hint)
    passes = "Forward and backward take" if step.with_backward else "Forward takes"
    total = f"{passes} {wording.duration(step.wall_us)}"
    if step.gpu_us is not None:
        total += f", in which the GPU works for {wording.duration(step.gpu_us)}"
    if step.host_bound:
        remedy = "CUDA graphs" if step.with_backward else "fuse(model, cuda_graphs=True)"
        total += f".\nThe host bounds it. Try a larger batch, or {remedy}"
    return [listing, "", Text(f"{total}.")]


def _list(heading: str | None, items: list[tuple[str, str]]) -> RenderableType | None:
    if not items:
        return None
    grid = Table.grid(
        Column(max_width=42, overflow="fold"), Column(overflow="fold"), padding=(0, 2)
    )
    for label, text in items:
        grid.add_row(Text(label, "" if heading else "bold"), Text(text))
    return Group(Text(heading, "bold"), grid) if heading else grid


def _known(value: Any, write: Callable[[Any], str]) -> str:
    return "?" if value is None else write(value)
