"""`torchconv explain`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import torchconv
from torchconv import activations
from torchconv.cli import parameters, terminal
from torchconv.problem import DIRECTIONS
from torchconv.reports import plot
from torchconv.text import console


@click.command()
@click.argument("input", type=parameters.SHAPE)
@click.argument("weight", type=parameters.SHAPE)
@click.option(
    "--stride", type=parameters.SIZES, default="1", help="One size, or one for each axis."
)
@click.option("--padding", type=parameters.PADDING, default="0", help="Sizes, same or valid.")
@click.option("--dilation", type=parameters.SIZES, default="1")
@click.option("--groups", type=int, default=1)
@click.option("--transposed", is_flag=True)
@click.option("--output-padding", type=parameters.SIZES, default="0")
@click.option("--bias", is_flag=True)
@click.option("--residual", is_flag=True)
@click.option("--activation", metavar="NAME", help=", ".join(activations.NAMES) + ".")
@click.option("--scale", type=parameters.SHAPE, help="For 8 bits: 1, or the output channels.")
@click.option("--residual-scale", type=parameters.SHAPE, help="As --scale.")
@click.option("--out-scale", type=parameters.SHAPE, help="As --scale.")
@click.option("--out-dtype", type=parameters.DTYPE, help="For 8 bits; float32 by default.")
@click.option("--direction", type=click.Choice(DIRECTIONS), default="forward")
@parameters.common
@click.option("--advice/--no-advice", default=True, help="Measure other layouts, dtypes and sizes.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="Show only the N fastest.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
@click.option(
    "--plot",
    "image",
    type=parameters.OUTPUT,
    is_flag=False,
    flag_value="explain.png",
    help="Draw time against workspace, into this file or explain.png.",
)
def explain(top: int | None, as_json: bool, image: Path | None, **keywords: Any) -> None:
    """Time every algorithm for one convolution, and say why others can't run.

    INPUT and WEIGHT are shapes in PyTorch's order, such as 9000x256x7x7 or 1024,256,7,7.
    """
    for name in ("algorithm", "accumulate"):
        if keywords[name] is not None:
            keywords[name] = {keywords["direction"]: keywords[name]}
    with terminal.plain_errors():
        if image:
            plot.require()
            image = image if image.suffix else image.with_suffix(".png")
        with terminal.progress():
            report = torchconv.explain(**keywords)
        if as_json:
            click.echo(report.to_json())
        else:
            console.show(report.renderable(top))
        if image:
            report.plot().savefig(image, dpi=150)
            click.echo(f"Wrote {image}.", err=True)
