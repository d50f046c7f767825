import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

import torchconv
from tests.kernels.offline import problem_on_gpu
from tests.reference import Case, relative_error
from torchconv.jit import extension
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, Geometry
from torchconv.tuning import entries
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


def test_an_old_second_gpu_is_no_obstacle(monkeypatch):
    def raise_as_pytorch_does():
        raise RuntimeError("cuDNN version 91900 is not compatible with devices with SM < 7.5.")

    if not torch.backends.cudnn.is_available():
        pytest.skip("needs a torch with cuDNN")
    version = torch.backends.cudnn.version()
    monkeypatch.setattr(torch.backends.cudnn, "_init", raise_as_pytorch_does)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "new")
    assert extension.load().cudnn_version() == version
    assert entries._machine.__wrapped__(torch.device("cuda", 0)) == ("new", version)


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs torch's cuBLAS"
)
@pytest.mark.parametrize("torch_has_the_stand_in", [False, True])
def test_cublas_is_that_of_torchs_cuda_though_another_is_loaded(tmp_path, torch_has_the_stand_in):
    other = 12 if torch.version.cuda.startswith("13") else 13
    library, source = tmp_path / f"libcublasLt.so.{other}", "long cublasLtGetVersion() {return 7;}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    code = (
        f"import ctypes, torch; ctypes.CDLL({str(library)!r}); from torchconv.jit import extension;"
        + f"torch.version.cuda = '{other}.0';" * torch_has_the_stand_in
        + "print(extension.load().cublas_version())"
    )
    version = int(subprocess.check_output([sys.executable, "-c", code]))
    assert (version == 7) == torch_has_the_stand_in


ALLOCATOR = """
#include <dlfcn.h>
#include <stddef.h>
static void* driver(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name); }
void* take(size_t size, int device, void* stream) {
  void *context, *address = 0;
  ((int (*)(void**, int))driver("cuDevicePrimaryCtxRetain"))(&context, device);
  ((int (*)(void*))driver("cuCtxSetCurrent"))(context);
  ((int (*)(void**, size_t))driver("cuMemAlloc_v2"))(&address, size);
  return address;
}
void give(void* address, size_t size, int device, void* stream) {
  ((int (*)(void))driver("cuCtxSynchronize"))();
  ((int (*)(void*))driver("cuMemFree_v2"))(address);
}
"""


def train_with_a_pluggable_allocator(library):
    memory = torch.cuda.memory
    memory.change_current_allocator(memory.CUDAPluggableAllocator(library, "take", "give"))
    case = Case((2, 8, 9, 9), (8, 8, 3, 3), dilation=2)
    tensors = case.tensors("cuda", torch.float64)
    assert torch.cuda.get_allocator_backend() == "pluggable"
    return max(
        relative_error(case.run(torchconv, way, tensors), case.exact(way, tensors))
        for way in DIRECTIONS
    )


@pytest.mark.gpu
def test_a_pluggable_allocator(tmp_path, in_fresh_processes):
    library = str(tmp_path / "allocator.so")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=ALLOCATOR, text=True, check=True)
    assert in_fresh_processes(partial(train_with_a_pluggable_allocator, library))[0] < 1e-13


def test_a_gpu_problem_without_the_extension_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchconv._C", None)
    geometry = Geometry((1, 1, 4), (1, 1, 2), (1,), (0,), (1,), 1)
    problem = problem_on_gpu(geometry, "forward", torch.float32, "nchw")
    policy = Policy.resolve({}, problem, TorchFlags.read())
    with pytest.raises(RuntimeError, match="pip install"):
        Survey(problem, policy)
    Survey(replace(problem, device=torch.device("cpu")), policy)


def test_a_cpu_convolution_does_without_triton(request):
    pytest.importorskip("triton")
    code = (
        "import sys, torch, torchconv; from torchconv.jit import versions;"
        "torchconv.conv1d(torch.ones(1, 1, 2), torch.ones(1, 1, 1)); found = versions.triton();"
        "assert 'triton' not in sys.modules; import triton; assert found == triton.__version__"
    )
    subprocess.run([sys.executable, "-c", code], cwd=request.config.rootpath, check=True)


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
