"""`torchconv tune`."""

from __future__ import annotations

import contextlib
import itertools
import logging
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import torch
from torch import nn

import torchconv
from torchconv import _torch, config, tuning
from torchconv.cli import merging, parameters, terminal
from torchconv.problem import EIGHT_BIT, LAYOUTS, Operand, Shape
from torchconv.reports import interception
from torchconv.text import wording
from torchconv.tuning import store

_logger = logging.getLogger("torchconv")


@click.command()
@click.argument("path", metavar="MODEL")
@click.argument("shapes", metavar="SHAPE...", type=parameters.SHAPE, nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    type=parameters.OUTPUT,
    default="tuning.json",
    show_default=True,
    help="The tuning file. If it exists, its other entries are kept.",
)
@click.option("--train", is_flag=True, help="Tune in training mode, with the backward pass.")
@click.option("--fuse", is_flag=True, help="Tune the model as torchconv.fuse gives it.")
@click.option(
    "--autocast", is_flag=True, help="Keep the model in float32, and autocast to --dtype."
)
@parameters.common
def tune(
    path: str,
    shapes: Sequence[Shape],
    output: Path,
    train: bool,
    fuse: bool,
    autocast: bool,
    dtype: torch.dtype,
    device: torch.device,
    **options: Any,
) -> None:
    """Tune a model's convolutions, and write the choices to a tuning file.

    MODEL is the import path of a module, or of something that makes one with no arguments, such as
    torchvision.models:resnet50. It is run once on an input of each SHAPE, such as 64x3x224x224.
    """
    chosen = config.decode(config.encode(options))
    if chosen.get("search") == "heuristic" or chosen.get("deterministic") is True:
        raise click.UsageError(
            "--search heuristic and --deterministic time nothing, so there would be nothing to "
            "save. Tune without them: a loaded file serves such runs too."
        )
    if fuse and train:
        raise click.UsageError("--fuse is for inference, and cannot go with --train")
    if dtype in EIGHT_BIT:
        raise click.UsageError(
            "An 8-bit model needs calibration data. Run torchconv.quantized.convert and then "
            "torchconv.save_tuning."
        )
    if autocast and dtype.itemsize != 2:
        raise click.UsageError("--autocast needs --dtype float16 or --dtype bfloat16")
    # A model that computes in NHWC may be given its input in either layout.
    layouts = LAYOUTS if fuse or chosen.get("layout") == "nhwc" else LAYOUTS[:1]
    stored = torch.float32 if autocast else dtype

    with terminal.plain_errors(), terminal.progress(), tuning.waiting():
        interception.require_measurable(dtype, device)
        if output.exists():
            torchconv.load_tuning(output)
        adopt = torchconv.fuse if fuse else torchconv.convert
        model = adopt(_load(path).to(device, stored).train(train), **options)
        announcer = _Announcer()
        for shape, layout in itertools.product(shapes, layouts):
            input = interception.generate(Operand.packed(shape, layout, stored), device)
            casting = torch.autocast(device.type, dtype) if autocast else contextlib.nullcontext()
            with casting, announcer:
                _run(model, input, train)
        if not announcer.passes:
            raise ValueError(f"{path} ran no convolution that torchconv.convert can take over")
        entries = wording.count(len(merging.add(output, store.everything())), "entry", "entries")
    if cramped := store.cramped():
        click.echo(
            f"Warning: left out {wording.count(len(cramped), 'choice', 'choices')} made while "
            "memory was short. Tune again with more memory free, or with --workspace-limit.",
            err=True,
        )
    click.echo(f"Tuned on {wording.device(device)}. {output} has {entries}.")


def _load(path: str) -> nn.Module:
    _logger.info("loading %s", path)
    # As under `python -m`, so that a model in the working folder is found.
    if "" not in sys.path:
        sys.path.insert(0, "")
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"cannot import {path}: {error}. Write it as package.module:name."
        ) from None
    model = found() if callable(found) and not isinstance(found, nn.Module) else found
    if not isinstance(model, nn.Module):
        raise TypeError(f"{path} gives a {type(model).__name__}, and not a torch.nn.Module")
    return model


class _Announcer(interception.Interceptor):
    """Logs each pass before it runs. Hooks would miss gradients, and undo fusion."""

    passes = 0

    def handle(self, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if operator in interception.PASS_OPERATORS:
            self.passes += 1
            _logger.info(
                "%d: %s", self.passes, interception.task_of(operator, arguments)[0].problem
            )
        return operator(*arguments, **keywords)


def _run(model: nn.Module, input: torch.Tensor, train: bool) -> None:
    with torch.set_grad_enabled(train):
        results = _torch.tree_leaves(model(input))
    if train:
        results = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
        if not results:
            raise ValueError("--train needs a model that returns a tensor with a gradient")
        # A real loss gives a dense gradient, and the choice depends on its strides.
        torch.autograd.backward(results, [torch.ones_like(result) for result in results])
