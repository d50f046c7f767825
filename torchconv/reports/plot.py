"""Draws a report: each candidate's time against its workspace."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchconv.reports import tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from torchconv.reports.results import Report


def require() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise RuntimeError("a plot needs matplotlib: pip install matplotlib") from error


def of_report(report: Report) -> Figure:
    require()
    from matplotlib.figure import Figure

    # PyTorch's workspace is unknown, so `aten` has no place on that axis.
    points = [
        (c, c.workspace_bytes / 2**20, c.time_us)
        for c in report.candidates
        if c.time_us and c.workspace_bytes is not None
    ]
    if not any(c.time_us for c in report.candidates):
        raise ValueError("no candidate was timed, so there is nothing to plot")
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.add_subplot(xlabel="workspace (MiB)", ylabel="time (us)", yscale="log")
    axes.set_xscale("symlog", linthresh=1)
    axes.set_title(f"{tables.title(report.convolution)}\n{report.device}", size=10, wrap=True)
    for backend in dict.fromkeys(c.backend for c, _, _ in points):
        sizes, times = zip(*((x, y) for c, x, y in points if c.backend == backend), strict=True)
        axes.scatter(sizes, times, label=backend, alpha=0.7)

    least = float("inf")
    for c, x, y in points:
        # Name the classic algorithms, and each plan that needs far less than all faster ones.
        if c is report.chosen or x < least / 4 or (":" not in c.name and c.layout == "nchw"):
            weight = "bold" if c is report.chosen else "normal"
            axes.annotate(c.name, (x, y), (5, 4), textcoords="offset points", size=8, weight=weight)
        least = min(least, x)
    lines = (("PyTorch", report.pytorch_time_us, "--"), ("floor", report.floor_us, ":"))
    for label, time, style in lines:
        if time:
            axes.axhline(time, color="0.3", linestyle=style, label=label)
    axes.set_xlim(-0.1, 20 * max([1, *(x for _, x, _ in points)]))
    figure.legend(loc="outside right center")
    return figure
