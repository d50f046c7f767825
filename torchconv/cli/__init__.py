"""The `torchconv` command."""

from __future__ import annotations

import click

import torchconv
from torchconv.cli import cache, doctor, explain, run, tune


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(torchconv.__version__, prog_name="torchconv")
def main() -> None:
    """Run a program's convolutions, see how they run, and tune them once."""


for _command in (run.run, explain.explain, tune.tune, cache.cache, doctor.doctor):
    main.add_command(_command)
