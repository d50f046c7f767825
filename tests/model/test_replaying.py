import contextlib
import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from torchconv.model.fusion import replaying
from torchconv.model.fusion.replaying import IDLE_CALLS, Replayer
from torchconv.tuning import measure

_state = threading.local()


class HostPool:
    """Stands for a GPU's. A launch runs the work again, and writes where the capture's run did."""

    captures = 0
    bytes = 0

    def __init__(self, device):
        pass

    is_capturing = staticmethod(lambda device: False)
    allocating = turn = contextlib.nullcontext

    def capture(self, work):
        HostPool.captures += 1
        results = work()

        def launch(stream):
            _state.is_launching = True
            with replaying._without_shared_casts():
                fresh = work()
            _state.is_launching = False
            for old, new in zip(results, fresh, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.untyped_storage().copy_(new.untyped_storage())

        return results, launch

    def size(self):
        return self.bytes


@pytest.fixture
def on_host(monkeypatch):
    monkeypatch.setattr(replaying, "_Pool", HostPool)
    monkeypatch.setattr(replaying, "_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(HostPool, "captures", 0)


@pytest.fixture
def device(device, request):
    if device.type == "cpu":
        request.getfixturevalue("on_host")
    return device


class Caller:
    """Runs a function through a replayer, and counts the times that its Python runs."""

    def __init__(self, function, *held, replayer=None):
        self.plain, self.held, self.runs = function, held, 0
        self.replayer = replayer or Replayer()

    def function(self, *inputs):
        self.runs += not getattr(_state, "is_launching", False)
        return self.plain(*inputs)

    def __call__(self, *inputs):
        return self.replayer.run(self.function, inputs, self.held)

    def replays(self, *inputs):
        """Whether this call is replayed. Either way it has to give what the function does."""
        runs, results = self.runs, self(*inputs)
        torch.testing.assert_close(results, self.plain(*inputs), check_stride=True)
        return self.runs == runs

    def warm(self, *inputs):
        assert [self.replays(*inputs) for _ in range(3)] == [False, False, True], self.text
        return self

    @property
    def text(self):
        return self.replayer.describe(self.function)


def layer(device, **options):
    weight = nn.Parameter(torch.randn(8, 8, 3, 3, device=device) / 8, requires_grad=False)
    bias = torch.randn(8, device=device)

    def function(x):
        y = torchconv.conv2d(x, weight, bias, padding=1, activation="relu", **options)
        return (F.linear(y.mean((2, 3)), weight[:, :, 0, 0].contiguous(), bias), y + x)

    return Caller(function, weight, bias, bias)


def image(device, side=6):
    return torch.randn(2, 8, side, side, device=device)


def quick_layer(device):
    return layer(device, search="heuristic")


def test_results_stay_valid_and_follow_inputs_and_weights(device):
    caller = quick_layer(device)
    assert "has not run" in caller.text
    caller.warm(x := image(device))
    first, expected = caller(x), caller.plain(x)
    caller.held[0].data.mul_(2)
    assert caller.replays(image(device))
    caller.warm(image(device).contiguous(memory_format=torch.channels_last))
    assert caller.replays(image(device))
    torch.testing.assert_close(first, expected)
    assert caller.text == "2 shapes replay as a CUDA graph"


def test_results_keep_their_strides_and_aliasing(device):
    table = torch.randn(4, 5, device=device)

    def function(x, other):
        y, z = (x * other).transpose(0, 1), x + 1
        return y, y, y[1:], x, x[1, ::2], table, table.t()[1], z[1:], z[0].expand(3, 4), z[:0], 7

    def aliasing(*tensors):
        return [
            (a is b, a.data_ptr() - b.data_ptr() if shares(a, b) else None)
            for a in tensors
            for b in tensors
        ]

    def shares(a, b):
        return a.untyped_storage() is b.untyped_storage() and a.numel() and b.numel()

    def inputs(start):
        whole = torch.randn(64, device=device)
        return whole[start:][:24].view(3, 8)[:, ::2], whole[-1:].expand(3, 4)

    caller = Caller(function, table).warm(*inputs(1))
    given = inputs(5)
    assert caller.replays(*given)
    ours, theirs = caller(*given), function(*given)
    assert aliasing(*given, table, *ours[:-1]) == aliasing(*given, table, *theirs[:-1])
    assert not shares(ours[0], caller(*given)[0])


def test_inference_tensors_only_under_inference_mode(device):
    caller, x = Caller(lambda x: (x + 1, (x * 2)[1:])), image(device)
    with torch.inference_mode():
        assert all(result.is_inference() for result in caller.warm(x)(x))
    assert not any(result.is_inference() for result in caller.warm(x)(x))


@pytest.mark.parametrize("swap", [torch.randn_like, lambda weight: weight.transpose(2, 3)])
def test_swapped_memory_is_captured_again(device, swap):
    caller = quick_layer(device).warm(x := image(device))
    caller.held[0].data = swap(caller.held[0].data)
    caller.warm(x)


def test_autocast_has_its_own_graph_which_casts_the_weights_itself(device):
    caller, x = quick_layer(device), image(device)
    weight = caller.held[0].requires_grad_()
    with torch.no_grad():
        caller.warm(x)
        with torch.autocast(device.type, torch.bfloat16):
            caller.warm(x)
            assert torch.is_autocast_cache_enabled()
        weight.neg_()
        with torch.autocast(device.type, torch.bfloat16):
            assert caller.replays(x)
    assert not caller.replays(x)
    assert caller(x)[1].requires_grad


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (lambda x: x * x.sum().item(), "reads values on the host"),
        (lambda x: x[x > 0].sum(), "`index` reads values on the host"),
        (lambda x: x + torch.tensor([1.0], device=x.device), "copies between devices"),
        (lambda x: x.view(torch.int32), "a view as another type"),
    ],
)
def test_what_cannot_be_captured_runs_as_usual(device, operation, cause):
    caller = Caller(lambda x: (operation(x),))
    assert not any(caller.replays(image(device)) for _ in range(4))
    runs = caller.runs
    for _ in range(20):
        caller(image(device))
    assert (caller.runs, cause in caller.text) == (runs + 20, True)


def test_indexing_by_integers_and_host_numbers_are_captured(device):
    index = torch.tensor([1, 0], device=device)
    half = torch.tensor(0.5)
    Caller(lambda x: (x[index] * half,), index).warm(image(device))


def test_attention_and_norms_are_captured(device, with_norms):
    norm = torchconv.convert(nn.GroupNorm(2, 8, device=device), search="heuristic")

    def function(x):
        y = norm(x).flatten(2).transpose(1, 2).contiguous()[:, None]
        return (F.scaled_dot_product_attention(y, y, y),)

    with torch.inference_mode():
        Caller(function, *norm.parameters()).warm(image(device))


def test_a_failed_guard_passes_through(device):
    def function(x):
        if x.shape[-1] != 6:
            raise LookupError
        return (x + 1,)

    caller = Caller(function).warm(image(device))
    for _ in range(4):
        with pytest.raises(LookupError):
            caller(image(device, 7))
    assert caller.replays(image(device))


def test_a_shape_waits_for_its_final_plans(device, in_background):
    caller, x = layer(device), image(device)
    with measure.lock:  # Tuning's thread takes no step.
        for _ in range(40):
            caller(x)
    assert caller.text == "no CUDA graph, as tuning has not finished"
    torchconv.finish_tuning()
    caller(x)
    assert caller.replays(x)


def test_on_a_cpu_it_runs_as_usual():
    caller = quick_layer("cpu")
    assert not any(caller.replays(image("cpu")) for _ in range(4))
    assert caller.text == "no CUDA graph, as its inputs are not on a GPU"


@pytest.mark.usefixtures("on_host")
class TestDecisions:
    @pytest.mark.parametrize(
        "setting",
        [
            lambda: torchconv.options(layout="nhwc"),
            lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
            lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
            torchconv.enable,
            torch.no_grad,
        ],
    )
    def test_a_setting_has_its_own_graph(self, setting):
        caller = quick_layer("cpu").warm(x := image("cpu"))
        with setting():
            caller.warm(x)
        assert caller.replays(x)

    @pytest.mark.parametrize("watcher", [torchconv.record, lambda: torch.device("cpu")])
    def test_a_watched_call_is_not_replayed(self, watcher):
        caller = quick_layer("cpu").warm(x := image("cpu"))
        with watcher():
            assert not any(caller.replays(x) for _ in range(3))
        assert caller.replays(x)

    @pytest.mark.parametrize("input", [torch.ones(0), torch.ones(2, dtype=torch.cfloat).conj()])
    def test_odd_inputs(self, input):
        caller = Caller(lambda x: (x * 2,))
        assert not any(caller.replays(input) for _ in range(3))

    def test_loaded_plans_are_followed(self, tmp_path):
        caller = quick_layer("cpu").warm(x := image("cpu"))
        torchconv.save_tuning(tmp_path / "tuning.json")
        torchconv.load_tuning(tmp_path / "tuning.json")
        caller.warm(x)

    def test_copies_are_empty(self):
        caller = quick_layer("cpu").warm(x := image("cpu"))
        for other in (copy.deepcopy(caller.replayer), pickle.loads(pickle.dumps(caller.replayer))):
            assert "has not run" in other.describe(caller.function)
        assert caller.replays(x)
        caller.replayer.clear()
        caller.warm(x)

    def test_more_shapes_than_graphs_do_not_thrash(self, monkeypatch):
        monkeypatch.setattr(replaying, "MOST_GRAPHS", 4)
        caller = Caller(lambda x: (x + 1,))
        for call in range(4 * IDLE_CALLS):
            caller(torch.ones(1 + call % 6))
        assert (HostPool.captures, caller.text) == (4, "4 shapes replay as a CUDA graph")
        # Those that no longer come give way.
        assert [caller.replays(torch.ones(9)) for _ in range(IDLE_CALLS + 3)][-1]
        assert (HostPool.captures, caller.text) == (5, "4 shapes replay as a CUDA graph")

    def test_shapes_that_keep_changing_are_seldom_captured(self, monkeypatch):
        monkeypatch.setattr(replaying, "MOST_GRAPHS", 4)
        caller = Caller(lambda x: (x + 1,))
        for call in range(8 * IDLE_CALLS):
            caller(torch.ones(1 + call // 2))
        assert HostPool.captures <= 4 + 8

    def test_weights_that_keep_moving_are_seldom_captured(self):
        weight, x = torch.ones(3), torch.ones(3)
        caller, kept = Caller(lambda x: (x * weight,), weight), []
        for _ in range(IDLE_CALLS):
            kept.append(weight.data)
            weight.data = torch.randn(3)
            assert not caller.replays(x)
        assert HostPool.captures <= 9

    def test_the_largest_shape_gives_way_when_the_pool_is_too_large(self, monkeypatch):
        caller = Caller(lambda x: (x + 1,)).warm(large := torch.ones(100))
        caller(small := torch.ones(2))
        with monkeypatch.context() as patch:
            patch.setattr(HostPool, "bytes", replaying.MOST_BYTES + 1)
            caller(small)
        assert caller.text == "no CUDA graph, as it needs over 1.00 GiB"
        assert [caller.replays(small) for _ in range(2)] == [False, True]
        assert not any(caller.replays(large) for _ in range(4))

    @pytest.mark.parametrize(("error", "tries"), [(torch.OutOfMemoryError, 1), (RuntimeError, 3)])
    def test_a_failed_capture_falls_back(self, monkeypatch, error, tries):
        def fail(*_):
            failures.append(1)
            raise error("no good")

        caller, x, failures = Caller(lambda x: (x + 1,)), torch.ones(2), []
        with monkeypatch.context() as patch:
            patch.setattr(HostPool, "capture", fail)
            assert not any(caller.replays(x) for _ in range(100))
        assert len(failures) == tries
        recovers = any(caller.replays(x) for _ in range(IDLE_CALLS))
        assert recovers == (error is torch.OutOfMemoryError)


def test_threads_on_their_own_streams(device):
    caller = quick_layer(device).warm(image(device))
    batches = [[image(device) for _ in range(50)] for _ in range(3)]
    expected, runs = [[*map(caller.plain, batch)] for batch in batches], caller.runs

    def work(batch):
        if device.type == "cpu":
            return [*map(caller, batch)]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)  # The replays queue up, and would then overlap.
            results = [*map(caller, batch)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(3) as threads:
        torch.testing.assert_close([*threads.map(work, batches)], expected)
    assert caller.runs == runs


def pools():
    """The bytes in the allocator's private pools."""
    gc.collect()
    torch.cuda.empty_cache()
    return sum(s["total_size"] for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"]))


def during_capture(action):
    def function(x):
        y = x + 1
        if torch.cuda.is_current_stream_capturing():
            action()
        return (y * 2,)

    return Caller(function)


@pytest.mark.gpu
class TestOnGpu:
    def test_another_thread_works_during_a_capture(self):
        other, x = quick_layer("cuda").warm(image("cuda")), image("cuda")

        def work():
            assert other.replays(image("cuda"))
            return torch.rand(2**25, device="cuda").mean().item()

        means = []
        with ThreadPoolExecutor(1) as thread:
            thread.submit(work).result()
            during_capture(lambda: means.append(thread.submit(work).result())).warm(x)
        assert means == [pytest.approx(0.5, abs=0.01)]

    @pytest.mark.parametrize(
        ("action", "cause"),
        [
            (lambda: torch.cuda.current_stream().synchronize(), "its capture failed"),
            (lambda: torch.empty(2**40, device="cuda"), "memory ran out"),
        ],
    )
    def test_a_spoiled_capture_harms_nothing(self, action, cause):
        Caller(lambda x: (x + 1,)).warm(image("cuda"))
        before, caller = pools(), during_capture(action)
        assert not any(caller.replays(image("cuda")) for _ in range(20))
        assert cause in caller.text
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        assert pools() == before
        quick_layer("cuda").warm(image("cuda"))

    @pytest.mark.parametrize(
        "operation", [lambda x: x.cpu(), lambda x: x + torch.ones(6).pin_memory().cuda(0, True)]
    )
    def test_copies_to_and_from_the_host(self, operation):
        caller = Caller(lambda x: (operation(x),))
        assert not any(caller.replays(image("cuda")) for _ in range(3))
        assert "copies between devices" in caller.text

    def test_inside_the_callers_capture(self):
        caller, graph = quick_layer("cuda").warm(x := image("cuda")), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = caller(x)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(results, caller.plain(x))
        assert caller.replays(x)

    def test_graphs_share_a_bounded_pool_which_is_given_back(self, monkeypatch):
        monkeypatch.setattr(replaying, "MOST_BYTES", 96 * 2**20)
        caller = Caller(lambda x: (x.repeat(2**16).amax(),))  # 64 MiB for 256 numbers
        caller.warm(torch.randn(1, device="cuda")).replayer.clear()
        before = pools()
        for size in (256, 255, 254):
            caller.warm(torch.randn(size, device="cuda"))
        assert 64 * 2**20 <= pools() - before <= 96 * 2**20
        assert not any(caller.replays(torch.randn(512, device="cuda")) for _ in range(4))
        assert pools() == before
