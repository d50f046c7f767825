import contextlib
import importlib.util
import inspect
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import torchconv
from torchconv import policy
from torchconv.backends import MEMORY_BACKENDS
from torchconv.config import Options
from torchconv.frontend import memory_calls
from torchconv.problem import Operand
from torchconv.runtime import native
from torchconv.runtime.memory_passes import MemorySite
from torchconv.tuning import memo, predictor, survey

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

# Tests leave the user's cache alone and pass no choices to each other. Compiled kernels are no
# choice and take long to make, so they stay where Triton would keep them.
_CACHE = tempfile.TemporaryDirectory(prefix="torchconv-tests-")
os.environ["TORCHCONV_CACHE"] = "0"
os.environ["TORCHCONV_CACHE_DIR"] = _CACHE.name
os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
# With AVX512-FP16, PyTorch's own float16 convolution never returns for a long depthwise filter.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")

if HAS_TRITON and not HAS_GPU:
    # Triton decides at import whether its own library is interpreted. The variable is then unset,
    # so that only tests with the `kernel_device` fixture are offered interpreted kernels.
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.compiler.code_generator  # noqa: F401

    del os.environ["TRITON_INTERPRET"]

# A first call would otherwise test PyTorch's plan. Tests of that ask for `in_background`.
policy.TUNED_IN_BACKGROUND = set()
# An untimed call would otherwise compile a kernel for most shapes. Tests ask for `predicting`.
_KNOWS, predictor.knows = predictor.knows, lambda device: False

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="test every architecture and target")


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and any(map(item.get_closest_marker, ("gpu", "large"))):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def clean_state():
    torch.manual_seed(0)
    yield
    torchconv.set_options(**dict.fromkeys(Options.__annotations__))
    memo.clear_all()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def predicting(monkeypatch):
    """The predictor chooses on the GPUs that it knows, as it does for users."""
    monkeypatch.setattr(predictor, "knows", _KNOWS)


@pytest.fixture
def in_background(monkeypatch, predicting):
    """`search="auto"` does what it does for users on a GPU, and so it does on the CPU."""
    monkeypatch.setattr(policy, "TUNED_IN_BACKGROUND", {"cpu", "cuda"})


@pytest.fixture
def in_python():
    """No call is replayed, so a spy sees them all."""
    native.pause(True)
    yield
    native.pause(False)


@pytest.fixture(params=["python", "native"])
def path(request):
    """What serves a warm call."""
    if request.param == "native":
        assert native.load(), f"the tests need the native path, and {native.binary.why_not()}"
    else:
        request.getfixturevalue("in_python")
    return request.param


@pytest.fixture
def both_paths(path):
    """On the native path the test runs three times, and its calls are warm in the last."""


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    given = pyfuncitem.funcargs
    if "both_paths" in given and given["path"] == "native":
        for _ in range(2):
            pyfuncitem.obj(**{n: given[n] for n in inspect.signature(pyfuncitem.obj).parameters})
    return (yield)


@pytest.fixture
def kernel_device(monkeypatch):
    """Where Triton kernels run: the GPU, or else the CPU under Triton's interpreter."""
    pytest.importorskip("triton")
    if HAS_GPU:
        return torch.device("cuda", 0)
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang_tensor, set()

    def patch_index_too(tensor, scope):
        # Triton 3.6's interpreter calls int() on arrays of one element, which NumPy 2.4 forbids.
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def launch(executor, *args, plain=interpreter.GridExecutor.__call__, **kwargs):
        patched.clear()
        return plain(executor, *args, **kwargs)

    def patch_once(function, plain=interpreter._patch_lang):
        # It would patch the language again for each call inside a kernel, in a third of the time.
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return plain(function)

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cpu")


@pytest.fixture
def gpu_arithmetic(monkeypatch):
    """Triton's interpreter rounds inside a fused multiply-add, truncates to bfloat16, and takes the
    bits of that for integers in a matrix product. With this it does as a GPU does."""
    if HAS_GPU or not HAS_TRITON:
        return
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def fma(_, x, y, z):
        exact = x.data.astype(np.float64) * y.data + z.data
        return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    def cast(builder, source, type, plain=InterpreterBuilder.cast_impl):
        if type.scalar != tl.bfloat16:
            return plain(builder, source, type)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return TensorHandle(rounded.numpy(), tl.bfloat16)

    def dot(builder, a, b, *rest, plain=InterpreterBuilder.create_dot):
        if a.dtype.scalar == tl.bfloat16:
            wide = ((t.data.astype(np.uint32) << 16).view(np.float32) for t in (a, b))
            a, b = (TensorHandle(data, tl.float32) for data in wide)
        return plain(builder, a, b, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_fma", fma)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


@pytest.fixture
def no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def in_fresh_processes():
    """Calls each function in a process of its own, all at once, and returns what they return.

    The processes are forked from one that has done nothing but import torch and torchconv.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchconv"])

    def call(*functions):
        with contextlib.ExitStack() as stack:
            pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in functions]
            futures = [pool.submit(f) for pool, f in zip(pools, functions, strict=True)]
            return [future.result() for future in futures]

    return call


@pytest.fixture
def poisoned(monkeypatch):
    """Fresh memory holds NaN, so that an element that is read or left unwritten shows."""

    def poisoning(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(float("nan") if tensor.is_floating_point() else -1)

        return allocate_poisoned

    monkeypatch.setattr(torch, "empty", poisoning(torch.empty))
    monkeypatch.setattr(Operand, "empty", poisoning(Operand.empty))


@pytest.fixture
def with_norms(monkeypatch):
    """Norms and upsampling come to us on a CPU too, where users' go straight to PyTorch."""
    monkeypatch.setattr(memory_calls, "ON_CPU", True)


@pytest.fixture
def reaches_us(monkeypatch):
    """Fails if every pass between convolutions was left to PyTorch's own layer."""
    ran, compute = [], MemorySite.compute
    monkeypatch.setattr(MemorySite, "compute", lambda *call: ran.append(1) or compute(*call))
    yield
    assert ran


@pytest.fixture
def only(monkeypatch, reaches_us):
    """Leaves the passes between convolutions one backend."""

    def choose(name):
        backends = [backend for backend in MEMORY_BACKENDS if name == backend.NAME]
        monkeypatch.setattr(survey, "MEMORY_BACKENDS", backends)

    return choose
