"""Compiles kernels for GPUs that aren't there."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from torchconv import kernels
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Operand, Problem

GPU = torch.device("cuda", 0)


@contextlib.contextmanager
def collecting():
    """Yields a list that gains each kernel that is prepared. None is compiled or loaded."""
    from torchconv.kernels import launch

    found = []
    with (
        mock.patch.object(kernels, "require", lambda device: None),
        mock.patch.object(kernels, "multiprocessors", lambda device: 132),
        mock.patch.object(launch, "bind", lambda kernel, *_: found.append(kernel) or print),
    ):
        yield found


def problem_on_gpu(geometry, direction, dtype, layout):
    operands = (Operand.packed(shape, layout, dtype) for shape in geometry.shapes(direction))
    return Problem(direction, geometry, GPU, *operands)


def kernels_of(backend, problem, effort=Effort.QUICK, **options):
    """The distinct kernels that a search would compile for the backend's candidates."""
    policy = Policy.resolve(options, problem, TorchFlags(tf32=True, deterministic=False))
    with collecting() as found:
        for candidate in backend.candidates(problem, policy, effort):
            if candidate.effort <= effort:
                with contextlib.suppress(Refusal):
                    candidate.build()
    return list(dict.fromkeys(found))


def compile_all(specialisations, capabilities=(80, 90)):
    from torchconv.kernels import launch, miscompiles

    assert specialisations
    for specialisation in specialisations:
        for capability in capabilities:
            compiled = specialisation.compile(capability)
            assert launch.parameter_count(compiled) == specialisation.parameters
            assert not compiled.metadata.global_scratch_size
            assert not miscompiles.find(compiled)


def in_fresh_process(function):
    """A process that has imported Triton's interpreter can no longer compile."""
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    code = f"from {function.__module__} import {function.__name__} as run; run()"
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
