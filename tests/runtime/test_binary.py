"""The background build, with a script in the compiler's place."""

import atexit
import itertools
import os
import sys
import time

import pytest
import torch

from torchconv.runtime import native
from torchconv.runtime.native import binary, recipe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is built only on Linux")


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    """Sets the compiler's code, for a torch that has no binary yet. Its output is `argv[1]`."""
    assert native.load()
    monkeypatch.setenv("TORCHCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(binary, "_name", lambda: "_native_0123456789abcdef.so")
    monkeypatch.setattr(binary, "_calls", itertools.count())
    monkeypatch.setattr(binary, "_builder", None)
    monkeypatch.setattr(binary, "_failure", None)

    def set_code(code):
        command = lambda path: [sys.executable, "-c", code, str(path)]  # noqa: E731
        monkeypatch.setattr(recipe, "command", command)

    return set_code


def ask(times=257):
    return [found for _ in range(times) if (found := binary.find())]


def test_a_longer_run_builds_it_and_then_loads_it(compiler):
    compiler(f"import shutil, sys; shutil.copy({native.module.__file__!r}, sys.argv[1])")
    assert not ask(256)
    assert binary._builder is None
    assert not ask(1)
    binary._builder.wait(60)
    loaded = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(binary, "_load", loaded.append)
        ask()
    assert [path.stat().st_size for path in loaded] == [os.path.getsize(native.module.__file__)]


def test_a_failure_is_explained(compiler):
    compiler("import sys; sys.exit('no C++20 here')")
    ask()
    binary._builder.wait(60)
    assert not ask()
    log = binary._cached().with_suffix(".log")
    assert str(log) in binary.why_not()
    assert "no C++20 here" in log.read_text()


def test_a_damaged_binary_leaves_the_python_path(compiler):
    binary._cached().parent.mkdir()
    binary._cached().write_text("damaged")
    assert not ask()
    assert "did not load" in binary.why_not()


def test_the_compiler_ends_with_the_process(compiler):
    compiler("import sys, time; open(sys.argv[1], 'w').close(); time.sleep(600)")
    ask()
    draft, deadline = binary._cached().with_suffix(".draft"), time.monotonic() + 60
    while not draft.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert draft.exists()
    atexit.unregister(binary._stop)  # A killed process says nothing.
    binary._builder.stdin.close()
    binary._builder.wait(60)
    assert not draft.exists()
    assert not binary._cached().exists()


def test_another_torch_never_loads_this_ones_binary(monkeypatch):
    name = recipe.name()
    monkeypatch.setattr(torch.version, "git_version", "another")
    assert recipe.name() != name


def test_it_can_be_switched_off(compiler, monkeypatch):
    monkeypatch.setenv("TORCHCONV_NATIVE", "0")
    assert not ask()
    assert binary._builder is None
    assert "TORCHCONV_NATIVE" in binary.why_not()
