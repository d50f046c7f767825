"""torch's private names are all in one module, and a torch that lacks one breaks nothing else."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchconv import _torch

_PRIVATE = re.compile(r"(torch|forward_ad)(\.\w+)*\._(?!_)")


def test_no_other_module_names_one():
    found = []
    for path in {*Path(_torch.__file__).parent.rglob("*.py")} - {Path(_torch.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                module = getattr(node, "module", None)
                names = [f"{module}.{a.name}" if module else a.name for a in node.names]
            found += [f"{path.name}: {name}" for name in names if _PRIVATE.match(name)]
    assert not found


def test_this_torch_has_them_all(monkeypatch):
    monkeypatch.setattr(_torch, "_STAND_INS", {})
    of_pools = [name for name in _torch.PATHS if name.endswith("_pool")]
    of_cuda = () if torch.version.cuda else ("current_gpu", "cudnn_version", *of_pools)
    for name in _torch.PATHS.keys() - of_cuda:
        assert _torch.__getattr__(name) is not None


def test_a_missing_one_is_named(monkeypatch):
    monkeypatch.setitem(_torch.PATHS, "gone", "torch._C:_gone")
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._gone, which torch .* lacks"):
        _torch.gone  # noqa: B018


LATER_TORCH = """
import torch, torch.nn.functional as F, torchconv
from torchconv import _torch
from torchconv.model import registration

vars(_torch).update(_torch._STAND_INS)
x, w = torch.ones(1, 2, 5, 5, requires_grad=True), torch.ones(2, 2, 3, 3, requires_grad=True)
for _ in range(3):
    torchconv.conv2d(x, w).sum().backward()
assert torch.equal(w.grad, 3 * torch.autograd.grad(F.conv2d(x, w).sum(), w)[0])

registration._ACTIONS[_torch.BACKEND_REGISTRY] = lambda module: module.gone
_torch.PATHS["inductor_config"] = _torch.PATHS["detect_fake_mode"] = "torch._gone"
vars(_torch).pop("detect_fake_mode", None)
assert torch.fx.symbolic_trace(torch.nn.Conv2d(2, 2, 3))(x).shape == (1, 2, 3, 3)
ours = torch.compile(lambda: torchconv.conv2d(x.detach(), w.detach()).relu())
assert torch.equal(ours(), F.conv2d(x, w))
"""


def test_a_later_torch_costs_only_speed():
    done = subprocess.run([sys.executable, "-c", LATER_TORCH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "cannot add itself" in done.stderr
