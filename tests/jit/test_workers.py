"""The background processes, under scripts that have no `__main__` guard."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytest.importorskip("triton")

START = """
import functools, operator, os, signal, sys, time
import torch
from torchconv.jit import server, workers
print("the script ran", flush=True)
"""


def launch(folder, body):
    (folder / "tmp").mkdir()
    (folder / "script.py").write_text(START + body)
    environment = {key: value for key, value in os.environ.items() if "TRITON" not in key}
    environment |= {"TORCHCONV_CACHE_DIR": str(folder / "cache"), "TMPDIR": str(folder / "tmp")}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, folder / "script.py"]
    return subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes)


def running_in(leader):
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, group = status.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        found += [status] * (int(group) == leader and state != "Z")
    return found


def test_kernels_compile_elsewhere_and_the_workers_end_with_the_program(tmp_path):
    script = launch(
        tmp_path,
        """
from unittest import mock
from tests.kernels import offline
from torchconv.backends import depthwise
from torchconv.errors import Refusal
from torchconv.jit import cache, launch, target
from torchconv.problem import Geometry
from dataclasses import replace

workers.start()
geometry = Geometry((2, 16, 64), (16, 1, 3), (1,), (1,), (1,), 16)
problem = offline.problem_on_gpu(geometry, "forward", torch.float16, "nhwc")
kernel = offline.kernels_of(depthwise, problem)[0]
broken = replace(kernel, warps=3)
with mock.patch.object(target, "of", lambda _: offline.TARGETS[90]):
    assert not launch._is_compiled(kernel, offline.GPU)
    orders = [launch.order(one, offline.GPU, 1) for one in (kernel, broken)]
    assert orders[0].result(120).code.startswith(b"\\x7fELF")
    assert isinstance(orders[1].exception(120), Refusal)
    assert cache.holds(kernel.description(90)) and not cache.holds(broken.description(90))

signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(0, signal.SIGINT)  # as a terminal does for Ctrl-C
crash = workers.submit(functools.partial(os._exit, 1), 0)
assert isinstance(crash.exception(60), workers.Unanswered)

# With every worker busy, the queue decides.
for _ in range(server.workers() - 1):
    workers.submit(functools.partial(time.sleep, 1000), 9)
workers.submit(functools.partial(time.sleep, 0.5), 8)
clocks = [workers.submit(time.monotonic, priority) for priority in (1, 3, 2)]
low, high, middle = (clock.result(60) for clock in clocks)
assert high < middle < low
print(workers._server.process.pid)
""",
    )
    output, errors = script.communicate(timeout=300)
    assert (script.returncode, errors) == (0, "")
    ran, server = output.splitlines()
    assert ran == "the script ran"
    assert not running_in(int(server))
    assert not [*(tmp_path / "tmp").glob("torchconv-*")]


def test_the_workers_of_a_killed_program_end_though_its_data_loader_lives(tmp_path):
    script = launch(
        tmp_path,
        """
workers.submit(functools.partial(time.sleep, 1000), 1)
time.sleep(1) if server.workers() == 1 else workers.submit(os.getpid, 0).result(120)
if os.fork() == 0:
    time.sleep(100)
print(workers._server.process.pid, flush=True)
time.sleep(100)
""",
    )
    try:
        server = int([script.stdout.readline() for _ in range(2)][1])
        assert running_in(server)
        script.kill()
        script.wait()
        deadline = time.monotonic() + 30
        while running_in(server):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert not [*(tmp_path / "tmp").glob("torchconv-*")]
    finally:
        os.killpg(script.pid, signal.SIGKILL)
        script.communicate()
