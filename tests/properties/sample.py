"""A few candidates that between them launch every one of our Triton kernels."""

import ast
import contextlib
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from tests.kernels import offline
from tests.properties import check, draws
from tests.reference import in_layout
from torchconv import extension, kernels
from torchconv.backends import BACKENDS, aten, cudnn, split
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.problem import Activation, Operand

_MOST_DRAWS = 3000
_NORMALISED, _GROUPS = Operand.packed((2, 72, 9, 15), "nhwc", torch.float32), 12
_NO_CUBLAS = mock.Mock(**{"GemmPlan.return_value.workspace_bytes": 0})


def every_kernel():
    """The names of the functions that are handed to `launch.prepare`."""
    root, names = Path(kernels.__file__).parent, set()
    for path in root.rglob("*.py"):
        module = ".".join([kernels.__name__, *path.relative_to(root).with_suffix("").parts])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "launch.prepare":
                used = (n.id for n in ast.walk(node.args[0]) if isinstance(n, ast.Name))
                names |= {f"{module}.{name}" for name in used if name.startswith("_")}
    return names


def sample(seed, times=1):
    """Draws and candidates' names that launch each kernel `times` times, and the kernels missed."""
    wanted, chosen = Counter(dict.fromkeys(every_kernel(), times)), []
    with offline.collecting() as found:
        _prepare_group_norm(offline.GPU)
    wanted -= Counter({kernel.name: times for kernel in found})
    own = [backend for backend in BACKENDS[:-1] if backend not in (cudnn, aten)]
    for number in range(1, 2 * _MOST_DRAWS, 2):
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
    from torchconv.kernels import group_norm

    return group_norm.prepare(device, _NORMALISED, None, None, _GROUPS, 1e-5, Activation())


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
