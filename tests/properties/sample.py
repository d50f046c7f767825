"""A few candidates that between them launch every one of our Triton kernels."""

import ast
import contextlib
import copy
import itertools
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import torchconv
from tests.kernels import offline
from tests.properties import check, draws
from tests.quantized import reference as quantized
from tests.reference import Case, in_layout, relative_error
from torchconv import kernels
from torchconv.backends import BACKENDS, aten, cudnn, eight_bit, memory, split
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.frontend import memory_calls
from torchconv.jit import extension
from torchconv.memory_problem import Settings
from torchconv.problem import LAYOUTS, Geometry, Operand

_MOST_DRAWS = 3000
_PREPARES = ("launch.prepare", "routines.prepare", "walk.prepare", "with_descriptors")
_NORMALISED = Operand.packed((2, 72, 9, 15), "nhwc", torch.float32)
_EIGHT_BIT = {
    "tiles": Case((2, 16, 7, 6), (48, 16, 3, 3), padding=1),
    "stream": Case((2, 32, 7, 6), (48, 32, 1, 1), padding=0),
}
_NO_CUBLAS = mock.Mock(
    GemmPlan=lambda *_, **__: mock.Mock(workspace_bytes=0, step=lambda _: (print, 0))
)


def every_kernel():
    """The names of the functions that are handed to a `prepare`."""
    root, names = Path(kernels.__file__).parent, set()
    for path in root.rglob("*.py"):
        module = ".".join([kernels.__name__, *path.relative_to(root).with_suffix("").parts])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in _PREPARES:
                used = (n.id for n in ast.walk(node.args[0]) if isinstance(n, ast.Name))
                names |= {f"{module}.{name}" for name in used if name.startswith("_")}
    return names


def sample(seed, times=1):
    """Draws and candidates' names that launch each kernel `times` times, and the kernels missed."""
    wanted, chosen = Counter(dict.fromkeys(every_kernel(), times)), []
    with offline.collecting() as found:
        _prepare_memory()
        _prepare_quantizer(offline.GPU)
        for case in _EIGHT_BIT.values():
            geometry = Geometry(case.input, case.weight, (1, 1), (case.padding,) * 2, (1, 1), 1)
            problem = offline.problem_on_gpu(geometry, "forward", torch.int8, "nhwc")
            scaled = replace(problem, scale=Operand((1,), (1,), torch.float32))
            found += offline.kernels_of(eight_bit, scaled)
    wanted -= Counter({kernel.name: times for kernel in found})
    own = [backend for backend in BACKENDS[:-1] if backend not in (cudnn, aten)]
    for number in range(1, 4 * _MOST_DRAWS, 4):
        draw = draws.draw(seed, number)
        if not wanted:
            break
        for name, launched in _launches(draw, [*own, split.Split(own)]):
            if launched & wanted.keys():
                chosen.append((number, name))
                wanted -= Counter(launched)
    return chosen, set(wanted)


def check_memory(device):
    """Norms and upsampling, which are no candidates for a convolution."""

    def step(model):
        y = model(x)
        return y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])

    tally = check.Tally(1)
    layers = nn.BatchNorm2d(72), nn.GroupNorm(12, 72), nn.Upsample(scale_factor=2)
    for layer, layout in itertools.product(layers, LAYOUTS):
        x = in_layout(torch.randn(_NORMALISED.shape, device=device), layout).requires_grad_()
        ours = torchconv.convert(copy.deepcopy(layer.to(device)), layout=layout, deterministic=True)
        with (
            mock.patch.object(memory_calls, "ON_CPU", True),
            torchconv.record(everything=True) as calls,
        ):
            found = step(ours)
        right = max(map(relative_error, found, step(layer))) < 1e-4
        tally.executions["memory"] += 1
        if not right or [call.backend for call in calls] != ["memory"] * 2:
            tally.failures.append(f"{layer} in {layout} is wrong")
    return tally


def _prepare_memory():
    """The layers of `check_memory`. A batch norm of that size has kernels of its own."""
    cases = [Settings("batch_norm", 72, True, 0.1, 1e-5), Settings("upsample", scales=(2, 2))]
    cases.append(Settings("group_norm", 12, True, eps=1e-5))
    for settings, direction in itertools.product(cases, ("forward", "grad_input")):
        problem = offline.memory_problem(settings, _NORMALISED.shape, direction, "nhwc")
        next(memory.candidates(problem, None, Effort.QUICK)).build()


def check_eight_bit(device):
    """The draws have no 8-bit problems. The quantizer is no candidate either."""
    tally = check.Tally(1)

    def note(name, right):
        tally.executions["eight_bit"] += 1
        tally.failures += [] if right else [f"{name} is wrong"]

    for name, case in _EIGHT_BIT.items():
        call = quantized.draw(case, torch.int8, device, terms=("bias", "residual"))
        with torchconv.record() as calls:
            result = torchconv.quantized.conv(**call, search="heuristic").double()
        ran = calls[-1].algorithm.startswith(f"eight_bit:{name}")
        note(name, ran and torch.allclose(result, quantized.expected(**call), rtol=1e-6, atol=0.1))
    input = in_layout(torch.randn(_NORMALISED.shape) * 20, "nhwc")
    result = _prepare_quantizer(device)(input.to(device), None).cpu()
    note("quantize", torch.equal(result, quantized.rounded(input, torch.int8)))
    return tally


def _prepare_quantizer(device):
    from torchconv.kernels.eight_bit import quantize

    target = replace(_NORMALISED, dtype=torch.int8)
    return quantize.prepare(device, _NORMALISED, target, False, None)


# What the sanitizer runs beside the draws.
OTHERS = {"memory": check_memory, "eight_bit": check_eight_bit}


def _launches(draw, backends):
    """Nothing is compiled or run, so this needs no GPU."""
    problem, policy = check.pose(draw, offline.GPU)
    limited = draw.options.get("workspace_limit", "unlimited") != "unlimited"
    if limited or draw.dtype not in kernels.DTYPES:
        return []
    launches = []
    with (
        check.lowered_threshold(draw, problem, policy),
        mock.patch.object(cudnn, "candidates", lambda *_: iter(())),
        mock.patch.object(extension, "load", lambda: _NO_CUBLAS),
        offline.collecting() as found,
    ):
        for backend in backends:
            with contextlib.suppress(Refusal):
                for candidate in backend.candidates(problem, policy, Effort.EXHAUSTIVE):
                    found.clear()
                    with contextlib.suppress(Refusal):
                        candidate.build()
                        launches.append((candidate.name, {kernel.name for kernel in found}))
    return launches
