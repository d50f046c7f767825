import gc
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import fx, nn

import torchconv
from tests.model.checks import assert_same, fusions, with_statistics
from tests.model.quantization.nets import BOUNDS, INT8, Net, error, images, reasons

pytestmark = pytest.mark.filterwarnings("error:.*runs unfused")

# What `Pausing` signals and waits on.
_entered, _resumed = threading.Semaphore(0), threading.Lock()


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def shared_state():
    return nn.Module.__call__, nn.Module.__getattr__, math.sqrt, gc.isenabled()


def test_several_threads_make_copies_of_the_same_models():
    models, x, before = [Net(), Net()], images(18), shared_state()
    expected = [model(x) for model in models]

    def work(index):
        model = models[index % 2]
        made = torchconv.fuse(model) if index < 4 else torchconv.quantized.convert(model, [x])
        count = len(fusions(made) if index < 4 else reasons(made))
        return count, error(made(x), expected[index % 2]), model(x)

    with ThreadPoolExecutor(6) as pool:
        for index, (count, found, plain) in enumerate(pool.map(work, range(6))):
            assert count == (6 if index < 4 else 1)
            assert found < (1e-5 if index < 4 else BOUNDS[INT8])
            assert_same(plain, expected[index % 2])
    assert shared_state() == before


class Pausing(nn.Sequential):
    def forward(self, x):
        _entered.release()
        _resumed.acquire(timeout=120)
        return super().forward(x)


def test_other_threads_use_pytorch_in_the_middle_of_a_trace():
    model, plain, x = (
        with_statistics(Pausing(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))),
        Net(),
        images(),
    )
    compiled = torch.compile(nn.Sequential(*list(plain)[:3]), backend="eager")
    fused = torchconv.fuse(plain)
    expected, call = (compiled(x), plain(x)), nn.Module.__call__
    with ThreadPoolExecutor(1) as pool:
        with _resumed:
            future = pool.submit(torchconv.fuse, model)
            assert _entered.acquire(timeout=120)
            assert nn.Module.__call__ is call
            assert_same((compiled(x), plain(x)), expected)
            assert_same(fused(x), expected[1])
            assert_same(fx.symbolic_trace(plain[4])(y := expected[0]), plain[4](y))
        assert fusions(future.result()) == ["0 + 1"]
    _resumed.release()


@pytest.mark.parametrize("quantizes", [False, True])
def test_several_threads_call_one_copy_from_its_first_call(quantizes):
    model, batches = Net(), [images(18 + 4 * (index % 2)) for index in range(4)]

    def make():
        return torchconv.quantized.convert(model, batches) if quantizes else torchconv.fuse(model)

    alone, shared, barrier = make(), make(), threading.Barrier(len(batches))

    def work(x):
        barrier.wait(60)
        return [(shared(x), shared[4].a.weight.data) for _ in range(3)]

    with ThreadPoolExecutor(len(batches)) as pool:
        for x, results in zip(batches, pool.map(work, batches), strict=True):
            assert_same(results, [(alone(x), alone[4].a.weight.data)] * 3)


def train_after_a_capture_on_a_thread_that_has_ended():
    fused, x = (
        torchconv.fuse(nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU()).eval()),
        torch.ones(1, 2, 2, 2),
    )
    for task in (torch.no_grad()(lambda: fused(x)), lambda: [bytes(n) for n in range(9999)]):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(task).result()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(x.requires_grad_().sum().backward).result()
    return x.grad.sum().item()


def test_a_capture_leaves_nothing_of_its_thread_behind(in_fresh_processes):
    assert in_fresh_processes(train_after_a_capture_on_a_thread_that_has_ended) == [8]
