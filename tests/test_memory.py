"""Running short of memory, and not leaking it."""

import contextlib
import gc
import mmap
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torchconv
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Inputs
from torchconv.runtime.passes import Pass
from torchconv.tuning import memo
from torchconv.tuning.survey import Survey

MIB = 2**20


@contextlib.contextmanager
def room_for(nbytes):
    """Has the allocator act as if only this much of the GPU were free."""
    gc.collect()
    torch.cuda.empty_cache()
    # What lives on from other tests, as cuBLAS's workspace does, can hold a half-empty segment.
    stream = torch.cuda.current_stream().cuda_stream
    segments = [
        segment
        for segment in torch.cuda.memory_snapshot()
        if segment["stream"] == stream and not any(segment["segment_pool_id"])
    ]
    free = [b["size"] for s in segments for b in s["blocks"] if b["state"] == "inactive"]
    ballast = [torch.empty(n, dtype=torch.uint8, device="cuda") for n in free if n > 20 * MIB]
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        ballast.clear()


@pytest.fixture
def layer():
    """In NCHW, the fast plans for this copy its 256 MiB into NHWC."""
    shapes = ((32, 64, 256, 256), (64, 64, 3, 3))
    x, w = (torch.randint(-1, 2, shape, device="cuda", dtype=torch.float16) for shape in shapes)
    yield x, w, F.conv2d(x, w, padding=1)
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("search", "warm"), [("heuristic", True), ("quick", True), ("quick", False)]
)
def test_moves_to_a_plan_that_needs_less(layer, search, warm):
    (x, w, expected), spare = layer, 128 * MIB
    options = {"search": search, "workspace_limit": "1GiB"}
    with torchconv.record() as calls:
        if warm:
            torchconv.conv2d(x, w, padding=1, **options)
        with room_for(expected.nbytes + spare):
            result = torchconv.conv2d(x, w, padding=1, **options)
    assert torch.equal(result, expected)
    assert calls[-1].workspace_bytes <= spare
    if search == "heuristic":
        assert calls[0].workspace_bytes > spare


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False])
def test_raises_when_nothing_fits_and_the_next_call_works(layer, warm):
    x, w, expected = layer
    if warm:
        torchconv.conv2d(x, w, padding=1)
    with room_for(expected.nbytes // 2):
        held = torch.cuda.memory_allocated()
        with pytest.raises(torch.OutOfMemoryError):
            torchconv.conv2d(x, w, padding=1)
        assert torch.cuda.memory_allocated() <= held
        assert torch.equal(torchconv.conv2d(x[:1], w, padding=1, search="heuristic"), expected[:1])
    assert torch.equal(torchconv.conv2d(x, w, padding=1), expected)


@pytest.fixture
def no_collector():
    """Tensors that a cycle holds stay allocated until a collection, so a cycle counts as a leak."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("search", ["heuristic", "quick"])
def test_a_search_does_not_hold_on_to_the_callers_tensors(device, search, no_collector):
    def step():
        x, w = torch.randn(2, 8, 9, 9, device=device), torch.randn(8, 8, 3, 3, device=device)
        return weakref.ref(x), weakref.ref(torchconv.conv2d(x, w, search=search))

    # The first also imports modules, and their frames may live on.
    step()
    memo.clear_all()
    assert [tensor() is None for tensor in step()] == [True, True]


def test_a_plan_that_fails_frees_its_scratch(no_collector):
    def run_out_of_memory():
        scratch = torch.empty(8)
        references.append(weakref.ref(scratch))
        raise torch.OutOfMemoryError("made up")

    spec = Pass("forward", False, (1, 1, 1), "nchw", (1,), (0,), (1,), 1, "none", 0.0, "")
    problem = spec.problem(Inputs(torch.ones(1, 1, 1), torch.ones(1, 1, 1)))
    survey, references = Survey(problem, Policy.resolve({}, problem, TorchFlags.read())), []
    with survey.trying(next(survey.likeliest())):
        run_out_of_memory()
    assert references[0]() is None


def usage(device):
    """Python's objects, the process's resident bytes, and the GPU's bytes."""
    on_gpu = 0
    if device.type == "cuda":
        torch.cuda.synchronize()
        on_gpu = torch.cuda.memory_allocated() + torch.cuda.memory_reserved()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return torch.tensor([sys.getallocatedblocks(), resident, on_gpu])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_100_000_calls_leak_nothing(device, no_collector):
    layer = torchconv.Conv2d(2, 2, 3, activation="relu", search="heuristic", device=device)
    x = torch.randn(1, 2, 4, 4, device=device, requires_grad=True)

    def call(times):
        for i in range(times):
            result = layer(x)
            if i % 20 == 0:
                result.sum().backward()

    call(2_000)
    # A collection also empties Python's free lists, which hold thousands of tuples.
    gc.collect()
    before = usage(device)
    call(100_000)
    in_cycles = gc.collect()
    objects, resident, on_gpu = (usage(device) - before).tolist()
    # Less than one object per backward pass, and than malloc's smallest block per call.
    assert objects + in_cycles < 1_000 and resident < 2 * MIB and on_gpu <= 0
