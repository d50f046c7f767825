"""Threads, streams, devices and interrupts."""

import inspect
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import torchconv
from torchconv.tuning import memo

pytestmark = pytest.mark.usefixtures("no_tf32")

# Each thread's options, and what they demand of its forward passes on a GPU.
THREADS = [
    ({}, {"precision": "float32"}),
    ({"layout": "nhwc"}, {"layout": "nhwc", "precision": "float32"}),
    ({"layout": "nchw", "workspace_limit": 0}, {"layout": "nchw", "workspace_bytes": 0}),
    ({"precision": "float16", "layout": "nhwc"}, {"precision": "float16", "layout": "nhwc"}),
    ({"precision": "bfloat16", "search": "heuristic"}, {"precision": "bfloat16"}),
    ({"precision": "tf32", "search": "heuristic"}, {"precision": "tf32"}),
    ({"algorithm": "implicit_gemm"}, {"algorithm": "implicit_gemm", "precision": "float32"}),
    ({"deterministic": True, "layout": "nhwc"}, {"backend": "cudnn", "layout": "nhwc"}),
]


def integers(taps=3):
    """An input, a weight and a result's gradient, whose sums are exact in every precision."""
    shapes = ((2, 8, 8, 8), (8, 8, taps, taps), (2, 8, 9 - taps, 9 - taps))
    return [torch.randint(-1, 2, shape).float() for shape in shapes]


def passes(library, x, w, grad, **options):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    result = library.conv2d(x, w, **options)
    return result.detach(), *torch.autograd.grad(result, (x, w), grad)


def assert_exact(results, tensors):
    expected = passes(F, *(t.double() for t in tensors))
    torch.testing.assert_close([t.cpu().double() for t in results], expected, atol=0, rtol=0)


def test_eight_threads_keep_to_their_streams_and_options(device):
    together, on_gpu = threading.Barrier(len(THREADS), timeout=60), device.type == "cuda"

    def work(options, demands):
        data = [integers() for _ in range(20)]
        stream = torch.cuda.Stream() if on_gpu else None
        with torch.get_device_module(device).stream(stream):
            uploaded, results = [[t.to(device) for t in tensors] for tensors in data], []
            with torchconv.options(**options), torchconv.record() as calls:
                together.wait()
                for tensors in uploaded:
                    if on_gpu:
                        # A kernel on any other stream would overtake the copies.
                        torch.cuda._sleep(2_000_000)
                    results.append(passes(torchconv, *(t.clone() for t in tensors)))
            for result, tensors in zip(results, data, strict=True):
                assert_exact(result, tensors)
                assert result[0].is_contiguous() == (options.get("layout") != "nhwc")
        assert len(calls) == 3 * len(data)
        for call in calls[::3] if on_gpu else ():
            assert {name: getattr(call, name) for name in demands} == demands

    with ThreadPoolExecutor(len(THREADS)) as pool:
        list(pool.map(work, *zip(*THREADS, strict=True)))


def test_warm_calls_keep_to_their_streams(device, path):
    on_gpu = device.type == "cuda"

    def work(layout):
        data = [integers() for _ in range(10)]
        with torch.get_device_module(device).stream(torch.cuda.Stream() if on_gpu else None):
            uploaded, results = [[t.to(device) for t in tensors] for tensors in data], []
            for tensors in uploaded:
                if on_gpu:
                    torch.cuda._sleep(2_000_000)
                copies = (t.clone() for t in tensors)
                results.append(passes(torchconv, *copies, layout=layout, search="heuristic"))
            for result, tensors in zip(results, data, strict=True):
                assert_exact(result, tensors)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, ["nchw", "nhwc"] * 2))


def test_a_thread_takes_the_processs_options_and_not_its_parents():
    x, w, _ = integers()
    with ThreadPoolExecutor(1) as pool, torchconv.options(layout="nhwc"):
        assert pool.submit(torchconv.conv2d, x, w).result().is_contiguous()
        torchconv.set_options(layout="nhwc")
        assert not pool.submit(torchconv.conv2d, x, w).result().is_contiguous()


@pytest.mark.gpu
def test_plans_run_on_their_tensors_device_whichever_is_current(path):
    """With one GPU this leaves the CPU, and a thread that has no CUDA context yet."""
    tensors, gpus = integers(), range(torch.cuda.device_count())
    for device, current in itertools.product(["cpu", *gpus], gpus):
        moved = [t.to(device) for t in tensors]
        with torch.cuda.device(current), ThreadPoolExecutor(1) as pool:
            results = passes(torchconv, *moved, search="heuristic")
            for _ in range(2):
                torchconv.conv2d(*moved[:2], search="heuristic")
            again = pool.submit(torchconv.conv2d, *moved[:2], search="heuristic").result()
            assert torch.cuda.current_device() == current
        assert {t.device for t in results} == {moved[0].device}
        assert_exact(results, tensors)
        assert torch.equal(again, results[0])


def interrupted(function, at):
    """Raises KeyboardInterrupt as torchconv enters its `at`th function. Returns how many it did."""
    entered = 0

    def count(frame, event, _):
        nonlocal entered
        if event == "call" and frame.f_globals.get("__name__", "").startswith("torchconv"):
            # Python drops an exception that is raised while a generator is collected.
            entered += not frame.f_code.co_flags & inspect.CO_GENERATOR
            if entered == at:
                raise KeyboardInterrupt

    memo.clear_all()
    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return entered


def test_ctrl_c_during_a_search_leaves_everything_usable(device):
    tensors = integers(taps=1)
    x, w, grad = (t.to(device) for t in tensors)

    def search():
        with torchconv.options(layout="nhwc"), torchconv.record() as calls:
            torchconv.conv2d(x, w)
        assert len(calls) == 1

    search()
    length, points = interrupted(search, None), 40 if device.type == "cpu" else 5
    state, interrupts = torch._C._dispatch_tls_local_exclude_set(), 0
    for point in range(1, points):
        try:
            interrupted(search, length * point // points)
        except KeyboardInterrupt:
            interrupts += 1
        assert torch.is_grad_enabled() and torch._C._dispatch_tls_local_exclude_set() == state
        assert torchconv.conv2d(x, w, search="heuristic").is_contiguous()
        # On another thread, which a lock that is still held would stop.
        thread = threading.Thread(target=search, daemon=True)
        thread.start()
        thread.join(60)
        assert not thread.is_alive()
        assert torch.equal(torchconv.conv2d(x, w, layout="nhwc").cpu(), F.conv2d(*tensors[:2]))
    # A search's length depends on its timings, so one may end before a late interrupt.
    assert interrupts >= points // 2
    assert_exact(passes(torchconv, x, w, grad, layout="nhwc", search="heuristic"), tensors)
