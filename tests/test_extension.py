import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.kernels.offline import problem_on_gpu
from torchconv import extension
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Geometry
from torchconv.tuning.survey import Survey


@pytest.fixture(autouse=True)
def unloaded():
    extension.load.cache_clear()
    yield
    extension.load.cache_clear()


def test_uses_the_cudnn_that_torch_loaded():
    if torch.backends.cudnn.is_available():
        assert extension.load().cudnn_version() == torch.backends.cudnn.version()
    else:
        with pytest.raises(RuntimeError, match="comes without cuDNN"):
            extension.load()


def test_a_gpu_problem_without_the_extension_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchconv._C", None)
    geometry = Geometry((1, 1, 4), (1, 1, 2), (1,), (0,), (1,), 1)
    problem = problem_on_gpu(geometry, "forward", torch.float32, "nchw")
    policy = Policy.resolve({}, problem, TorchFlags.read())
    with pytest.raises(RuntimeError, match="pip install"):
        Survey(problem, policy)
    Survey(replace(problem, device=torch.device("cpu")), policy)


def test_importing_is_light(request):
    code = (
        "import sys, torch; before = set(sys.modules); import torchconv;"
        "assert not torch.cuda.is_initialized(); print(*set(sys.modules) - before)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=request.config.rootpath)
    loaded = set(output.decode().split())
    assert "torchconv" in loaded
    assert not loaded & {"triton", "sympy", "torch._dynamo", "torchconv._C"}
    assert not loaded & {"click", "rich", "platformdirs", "matplotlib", "torchconv.reports"}
