import os
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.kernels import offline
from torchconv.backends import depthwise
from torchconv.problem import Geometry


@pytest.fixture
def cache(kernel_device, monkeypatch, tmp_path):
    from torchconv.jit import cache

    monkeypatch.delenv("TRITON_CACHE_DIR")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TORCHCONV_CACHE_DIR", str(tmp_path / "ours"))
    return cache


def fetch(cache, description, code):
    """What comes back if compiling would give `code`."""
    return cache.fetch(description, lambda: cache.Binary(code, "kernel", 64, 128))


def files(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def test_a_kernel_is_compiled_once_for_each_description(cache, tmp_path):
    assert fetch(cache, "a", b"first\n") == fetch(cache, "a", b"second")
    assert fetch(cache, "b", b"third") == (b"third", "kernel", 64, 128)
    assert len(files(tmp_path / "ours" / "kernels")) == len(files(tmp_path)) == 2


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_damaged_file_is_replaced(cache, tmp_path, length):
    fetch(cache, "a", b"first")
    (path,) = files(tmp_path)
    path.write_bytes(path.read_bytes()[:length])
    assert fetch(cache, "a", b"second").code == fetch(cache, "a", b"third").code == b"second"


def test_it_works_where_nothing_can_be_written(cache, tmp_path):
    (tmp_path / "ours").write_text("a file, where a folder should be")
    assert [fetch(cache, "a", code).code for code in (b"first", b"second")] == [b"first", b"second"]


@pytest.mark.parametrize(("named", "used"), [("mine", "mine"), ("inductor/triton/0", "ours")])
def test_only_a_folder_that_the_user_named_is_followed(cache, monkeypatch, tmp_path, named, used):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / named))
    fetch(cache, "a", b"first")
    assert files(tmp_path / used) == files(tmp_path) != []


def test_the_longest_unused_kernels_go_when_the_folder_is_full(cache, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for age, name in enumerate("abc"):
        before = files(tmp_path)
        fetch(cache, name, name.encode() * 1000)
        os.utime(*set(files(tmp_path)) - set(before), (age, age))
    (mine := tmp_path / "ours" / "kernels" / "mine.cu").write_bytes(bytes(9000))
    os.utime(mine, (0, 0))
    fetch(cache, "a", b"")
    fetch(cache, "d", b"d" * 1000)
    assert [fetch(cache, name, b"").code[:1] for name in "abcd"] == [b"a", b"", b"c", b"d"]
    assert mine.exists()


def test_other_threads_keep_tritons_folder(cache, tmp_path):
    from triton import knobs
    from triton.runtime.cache import get_cache_manager

    used = []

    def note():
        used.append(Path(get_cache_manager("ab").cache_dir).is_relative_to(tmp_path / "home"))

    def compile():
        note()
        other = threading.Thread(target=note)
        other.start()
        other.join()
        raise KeyError

    with pytest.raises(KeyError):
        cache.fetch("a", compile)
    note()
    assert used == [False, True, True]
    assert knobs.cache.manager_class is None


def compile_without_a_home():
    import triton

    geometry = Geometry((2, 8, 16), (8, 1, 2), (1,), (0,), (1,), 8)
    problem = offline.problem_on_gpu(geometry, "forward", torch.float16, "nchw")
    kernel = offline.kernels_of(depthwise, problem)[0]
    with tempfile.TemporaryDirectory() as folder:
        del os.environ["TRITON_CACHE_DIR"]
        os.environ.update(TRITON_HOME=os.devnull, TORCHCONV_CACHE_DIR=folder)
        make_key = triton.compiler.compiler.get_cache_key
        binary = kernel.binary(90)
        assert triton.compiler.compiler.get_cache_key is make_key
        assert not triton.runtime.cache.triton_key.cache_info().misses
        assert binary.code.startswith(b"\x7fELF")
        triton.compile = None
        assert kernel.binary(90) == binary


def test_a_real_kernel_comes_back_without_the_compiler():
    offline.in_fresh_process(compile_without_a_home)


def compile_what_fails():
    import triton
    import triton.language as tl

    from torchconv.errors import Refusal
    from torchconv.jit import cache, launch

    @triton.jit
    def kernel(x, ASSEMBLY: tl.constexpr, PACK: tl.constexpr):
        at = x + tl.arange(0, 32)
        values = tl.inline_asm_elementwise(ASSEMBLY, "=r,r", [tl.load(at)], tl.float32, True, PACK)
        tl.store(at, values)

    signature = (("x", "*fp32"), ("ASSEMBLY", "constexpr"), ("PACK", "constexpr"))
    # The assembler rejects the first, and MLIR the second.
    for assembly, pack in (("nonsense.b32 $0, $1;", 1), ("mov.b32 $0, $1;", 3)):
        constants = (("ASSEMBLY", assembly), ("PACK", pack))
        with pytest.raises(Refusal, match="did not compile it"):
            launch.Specialisation(kernel, "kernel", signature, constants, (), 1, 1).binary(90)

    def meanwhile(failing):
        writer = (
            partial(print, "Python", file=sys.stderr) if failing else partial(os.write, 2, b"C ")
        )
        other = threading.Thread(target=writer)
        other.start()
        other.join()
        if failing:
            raise Refusal
        return cache.Binary(b"", "kernel", 32, 0)

    cache.fetch("working", partial(meanwhile, False))
    with pytest.raises(Refusal):
        cache.fetch("failing", partial(meanwhile, True))
    os.write(2, b"after")


def test_a_kernel_that_fails_prints_nothing_and_silences_no_one(request, tmp_path):
    pytest.importorskip("triton")
    code = f"from {__name__} import compile_what_fails as run; run()"
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path), "PYTHONWARNINGS": "ignore"}
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=request.config.rootpath,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.stderr) == ("", "C Python\nafter")
