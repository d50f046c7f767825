"""`enable`, with our kernels in C++ and in Python."""

import contextlib
import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import torchconv
from tests.runtime import frames
from tests.runtime.test_native import assert_same, integers, with_gradients
from torchconv.frontend import everywhere
from torchconv.problem import DIRECTIONS
from torchconv.runtime import native


@pytest.fixture(autouse=True)
def switched(path, monkeypatch):
    native.load()  # Otherwise the patches would put back what was there before it loaded.
    for shortcut in (everywhere._FORWARD, everywhere._BACKWARD) if path == "python" else ():
        monkeypatch.setattr(shortcut, "native", None)
        monkeypatch.setattr(shortcut, "lesson", lambda *_: None)
    torchconv.set_options(search="heuristic")
    yield
    torchconv.disable()


@pytest.fixture
def tensors(device):
    return [integers(*shape, device=device) for shape in ((2, 8, 6, 6), (8, 8, 3, 3), (8,))]


def is_routed():
    with torchconv.record() as calls:
        F.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 3))
    return bool(calls)


CALLS = {
    "2d": lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1),
    "channels-last": lambda x, w, b: F.conv2d(x.to(memory_format=torch.channels_last), w, b),
    "1d": lambda x, w, b: F.conv1d(x[..., 0], w[..., 0], b, dilation=2),
    "3d": lambda x, w, b: torch.conv3d(x[:, :, None], w[:, :, None], b),
    "transposed": lambda x, w, b: F.conv_transpose2d(x, w, b, 2, output_padding=1),
    "depthwise": lambda x, w, b: F.conv2d(x, w[:, :1], b, groups=8),
    "unbatched": lambda x, w, b: F.conv2d(x[0], w, b),
    "uneven": lambda x, w, b: F.conv2d(x, w[..., 1:], b, padding="same"),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_pytorchs_functions_run_ours(tensors, path, name, autocast):
    def function(*given):
        with torch.autocast(tensors[0].device.type, torch.bfloat16, enabled=autocast):
            return CALLS[name](*given)

    expected = with_gradients(function, tensors)
    with torchconv.enable():
        with torchconv.record() as calls:
            assert_same(with_gradients(function, tensors), expected)
        found, names = frames.when_warm(lambda: with_gradients(function, tensors))
    assert [call.direction for call in calls] == list(DIRECTIONS)
    assert_same(found, expected)
    assert found[0].stride() == expected[0].stride()
    assert bool(names) == (path == "python")


def test_blocks_nest_and_disable_restores_the_dispatcher():
    table = lambda: torch._C._dispatch_dump_table("aten::convolution")  # noqa: E731
    before = table()
    torchconv.enable()
    with torchconv.enable(layout="nhwc"):
        assert is_routed()
    assert is_routed()
    torchconv.disable()
    torchconv.disable()
    with pytest.raises(KeyError), torchconv.enable():
        raise KeyError
    with pytest.raises(ValueError, match="layout"):
        torchconv.enable(layout="chwn")
    assert not is_routed()
    assert table() == before


def test_it_holds_on_other_threads():
    found = []
    with torchconv.enable():
        thread = threading.Thread(target=lambda: found.append(is_routed()))
        thread.start()
        thread.join()
    assert found == [True]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_options(tensors, mode):
    def is_channels_last():
        with mode():
            return {F.conv2d(*tensors).stride(1) == 1 for _ in range(3)}

    torchconv.set_options(layout="nchw")
    with torchconv.enable(layout="nhwc"):
        assert is_channels_last() == {True}
        with torchconv.options(layout="nchw"):
            assert is_channels_last() == {False}
    with torchconv.enable():
        assert is_channels_last() == {False}


def test_a_backward_keeps_its_forwards_options_after_the_end(tensors):
    with torchconv.enable(), torchconv.options(layout="nhwc"), torchconv.record() as calls:
        result = F.conv2d(*tensors)
    result.sum().backward()
    assert [call.layout for call in calls] == ["nhwc"] * 3


def test_our_own_calls_of_pytorch_stay_pytorchs(tensors):
    with torchconv.enable(algorithm="matmul:patches"), torchconv.record() as calls:
        torchconv.conv2d(*tensors, algorithm=dict.fromkeys(DIRECTIONS, "aten")).sum().backward()
    assert [call.algorithm for call in calls] == ["aten"] * 3


def tangent(x, w, b):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(F.conv2d(forward_ad.make_dual(x, x), w, b)).tangent


class Tagged(torch.Tensor):
    pass


WATCHED = {
    "grad": lambda x, w, b: func.grad(lambda w: F.conv2d(x, w, b).sum())(w),
    "vmap": lambda x, w, b: func.vmap(lambda x: F.conv2d(x, w, b))(torch.stack([x, -x])),
    "forward mode": tangent,
    "subclass": lambda x, w, b: F.conv2d(x.as_subclass(Tagged), w, b),
    "nn.grad": lambda x, w, b: nn.grad.conv2d_weight(x, w.shape, x, padding=1),
    "complex": lambda x, w, b: F.conv2d(x * 1j, w + 1j),
}


@pytest.mark.parametrize("name", WATCHED)
def test_transforms_and_subclasses(tensors, name):
    expected = WATCHED[name](*tensors)
    with torchconv.enable():
        with torchconv.record() as calls:
            WATCHED[name](*tensors)
        for _ in range(3):
            found = WATCHED[name](*tensors)
            assert type(found) is type(expected)
            assert_same(found, expected)
    assert calls


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_graph_gets_the_strides_that_it_traced(tensors, backend):
    def function(*given):
        return F.conv2d(*given).flatten(1).relu()

    expected, compiled = with_gradients(function, tensors), torch.compile(function, backend=backend)
    with torchconv.enable(layout="nhwc"):
        with torchconv.record() as calls:
            with_gradients(compiled, tensors)
        for _ in range(3):
            assert_same(with_gradients(compiled, tensors), expected)
    assert [call.direction for call in calls][-3:] == list(DIRECTIONS)


def test_what_we_leave_is_as_pytorch_has_it(tensors):
    x, w, _ = tensors
    with pytest.raises(RuntimeError) as theirs:
        F.conv2d(x[:, :3], w)
    with torchconv.enable():
        with pytest.raises(RuntimeError) as ours:
            F.conv2d(x[:, :3], w)
        assert F.conv2d(x[:0], w).shape == (0, 8, 4, 4)
        assert F.conv2d(x.to("meta"), w.to("meta")).is_meta
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("wanted", [0, 1])
def test_a_checkpoint_that_is_run_again_after_the_block(device, wanted):
    # With one shape for all, a checkpoint can't tell that it has mixed up the saved tensors.
    factors = [integers(4, 4, 3, 3, device=device).requires_grad_(i == wanted) for i in range(2)]

    def function(x, w):
        return F.conv2d(x, w, padding=1).relu().sum()

    expected = torch.autograd.grad(function(*factors), factors[wanted])
    for _ in range(4):
        with torchconv.enable():
            loss = checkpoint(function, *factors, use_reentrant=False)
        assert_same(torch.autograd.grad(loss, factors[wanted]), expected)


PROGRAM = """
import multiprocessing, sys, torch, torchconv, beside

def layout():
    with torchconv.record() as calls:
        torch.nn.Conv2d(2, 2, 3)(torch.ones(1, 2, 5, 5))
    print(calls[0].layout, flush=True)

if __name__ == "__main__":
    print(sys.argv[1:], flush=True)
    layout()
    child = multiprocessing.get_context("spawn").Process(target=layout)
    child.start()
    child.join()
    sys.exit(7)
"""


def test_the_command_runs_a_program_and_its_children(tmp_path, path, monkeypatch):
    monkeypatch.setenv("TORCHCONV_NATIVE", str(int(path == "native")))
    (tmp_path / "beside.py").touch()
    (tmp_path / "program.py").write_text(PROGRAM)
    line = ["run", "--layout", "nhwc", tmp_path / "program.py", "--layout", "-h"]
    done = subprocess.run(
        [sys.executable, "-m", "torchconv", *line], capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["['--layout', '-h']", "nhwc", "nhwc"], done.stderr
    assert done.returncode == 7


LATE = """
import atexit, os, pickle

class State: ...

print(os.path.isabs(__file__))
atexit.register(lambda: print(bool(pickle.dumps(State()))))
pickle.loads(b"")
"""


def test_a_program_ends_as_it_does_under_python(tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    script = os.path.relpath(tmp_path / "late.py")
    plain, ours = (
        subprocess.run([sys.executable, *line, script], capture_output=True, text=True)
        for line in ([], ["-m", "torchconv", "run"])
    )
    assert (ours.returncode, ours.stdout) == (1, "True\nTrue\n")
    assert ours.stderr.endswith(plain.stderr)


def test_what_is_compiled_after_disable_has_its_gradients(tensors):
    def function(x, w, b):
        return F.conv2d(x, w, b).relu()

    expected = with_gradients(function, tensors)
    for context in (torchconv.enable, contextlib.nullcontext):
        torch.compiler.reset()
        with context():
            found = with_gradients(torch.compile(function, backend="aot_eager"), tensors)
        assert_same(found, expected)
