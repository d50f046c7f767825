"""A few candidates that between them launch every one of our Triton kernels."""

import ast
import contextlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import torchconv
from tests.kernels import offline
from tests.properties import check, draws
from tests.quantized import reference as quantized
from tests.reference import Case, in_layout
from torchconv import kernels
from torchconv.backends import BACKENDS, aten, cudnn, eight_bit, split
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.jit import extension
from torchconv.problem import Activation, Geometry, Operand

_MOST_DRAWS = 3000
_PREPARES = ("launch.prepare", "routines.prepare")
_NORMALISED, _GROUPS = Operand.packed((2, 72, 9, 15), "nhwc", torch.float32), 12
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
        _prepare_group_norm(offline.GPU)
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


def check_group_norm(device):
    """Fused models use these kernels, which are no candidate for a convolution."""
    input = in_layout(torch.randn(_NORMALISED.shape), "nhwc")
    result = _prepare_group_norm(device)(input.to(device), None, None).cpu()
    right = torch.allclose(result, F.group_norm(input, _GROUPS), atol=1e-4)
    return check.Tally(1, Counter(group_norm=1), failures=[] if right else ["group_norm is wrong"])


def _prepare_group_norm(device):
    from torchconv.kernels.norm import group_norm

    return group_norm.prepare(device, _NORMALISED, None, None, _GROUPS, 1e-5, Activation())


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
OTHERS = {"group_norm": check_group_norm, "eight_bit": check_eight_bit}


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
