"""What spares a search: the cache, a loaded file, a neighbouring size."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torchconv
from tests.tuning.fake import chosen
from torchconv.backends import cudnn, rules
from torchconv.backends.protocol import Effort
from torchconv.errors import WrongResultWarning
from torchconv.jit import folders, versions
from torchconv.tuning import cache, entries, files, memo, store, survey, verify


def restart(backend):
    memo.clear_all()
    backend.timed.clear()


def saved(path, backend, **changes):
    """A file with the choice of a quick search, as `changes` alter it."""
    chosen()
    torchconv.save_tuning(path)
    files.write(path, [replace(entry, **changes) for entry in files.read(path)])
    restart(backend)
    return path


def test_the_cache_spares_the_search(backend, cache_folder):
    chosen()
    restart(backend)
    assert (chosen(), backend.timed) == ("fast", set())


def test_the_cache_can_be_switched_off(backend, cache_folder, monkeypatch):
    chosen()
    restart(backend)
    monkeypatch.setenv("TORCHCONV_CACHE", "0")
    chosen(), chosen(outputs=3)
    assert backend.timed
    assert [entry.problem["weight"][0] for entry in cache.entries()] == [8]


@pytest.mark.parametrize(
    "other", [{"outputs": 4}, {"batch": 7}, {"layout": "nchw"}, {"search": "exhaustive"}]
)
def test_another_question_gets_its_own_search(backend, cache_folder, other):
    chosen()
    restart(backend)
    chosen(**other)
    assert backend.timed


def test_an_exhaustive_choice_serves_a_quick_search(backend, cache_folder):
    chosen(), chosen(search="exhaustive")
    restart(backend)
    assert (chosen(), backend.timed) == ("fastest", set())


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torchconv, "__version__", "99.0"),
        (torch, "__version__", "99.0"),
        (versions, "triton", lambda: "99.0"),
    ],
)
def test_an_upgrade_searches_again(backend, cache_folder, monkeypatch, owner, name, value):
    chosen()
    restart(backend)
    monkeypatch.setattr(owner, name, value)
    chosen()
    assert backend.timed


@pytest.mark.parametrize("edited", ["kernels/thin/slide.py", "backends/thin.py"])
def test_a_change_to_the_source_searches_again(
    backend, cache_folder, tmp_path, monkeypatch, edited
):
    copy = shutil.copytree(Path(torchconv.__file__).parent, tmp_path / "torchconv")
    monkeypatch.setattr(versions, "__file__", copy / "jit" / "versions.py")
    monkeypatch.setattr(versions, "source", versions.source.__wrapped__)
    chosen()
    restart(backend)
    assert (chosen(), backend.timed) == ("fast", set())
    (copy / edited).write_text("")
    restart(backend)
    chosen()
    assert backend.timed


@pytest.mark.parametrize("options", [{"deterministic": True}, {"search": "heuristic"}])
def test_untimed_choices_follow_a_loaded_file_and_never_the_cache(backend, cache_folder, options):
    path = cache_folder.with_name("tuned.json")
    saved(path, backend)
    assert (chosen(), chosen(**options)) == ("fast", "likely")
    torchconv.load_tuning(path)
    assert (chosen(**options), backend.timed) == ("fast", set())


def test_a_loaded_file_replaces_a_choice_in_use(backend, tmp_path):
    path = saved(tmp_path / "tuned.json", backend, algorithm="fake:likely")
    assert chosen() == "fast"
    torchconv.load_tuning(path)
    assert chosen() == "likely"
    torchconv.save_tuning(path)
    assert [entry.algorithm for entry in files.read(path)] == ["fake:likely"]


@pytest.mark.parametrize("change", [{"device": "NVIDIA T4"}, {"cudnn": 90100}])
def test_entries_for_another_machine_are_kept_and_not_used(backend, tmp_path, change):
    path = saved(tmp_path / "tuned.json", backend, algorithm="fake:likely", **change)
    [foreign] = files.read(path)
    torchconv.load_tuning(path)
    assert chosen() == "fast"
    torchconv.save_tuning(path)
    assert foreign in files.read(path) and len(files.read(path)) == 2


@pytest.mark.parametrize("name", ["fake:gone", "gone:plan", "fake:fft", "fake:greedy", "os.system"])
def test_a_loaded_choice_that_may_not_run_gives_way_to_a_search(
    backend, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(survey.Survey, "workspace_limit", lambda _: 100)
    backend.add("fft", Effort.QUICK, 1e-6, loses_precision=True)
    backend.add("greedy", Effort.QUICK, 1e-6, workspace=101)
    torchconv.load_tuning(saved(tmp_path / "tuned.json", backend, algorithm=name))
    assert chosen() == "fast"


def test_a_loaded_choice_is_checked_before_its_first_use(backend, tmp_path):
    backend.add("wrong", Effort.EXHAUSTIVE, 1e-6, lambda y: y.flip(0))
    torchconv.load_tuning(saved(tmp_path / "tuned.json", backend, algorithm="fake:wrong"))
    with pytest.warns(WrongResultWarning, match="fake:wrong"):
        assert chosen() == "fast"


def test_a_choice_made_short_of_memory_is_not_cached(backend, cache_folder):
    def run_out(_):
        raise torch.OutOfMemoryError("made up")

    backend.add("greedy", Effort.QUICK, 1e-6, run_out)
    assert (chosen(), cache.entries(), store.everything()) == ("fast", [], [])


def test_nothing_is_borrowed_across_the_limit_of_32_bit_indexes(backend, monkeypatch):
    monkeypatch.setitem(rules.LARGE_BYTES, "cpu", 4 * 3 * 8 * 7 * 7)
    chosen(batch=2)
    backend.timed.clear()
    chosen(batch=3)
    assert backend.timed


def test_a_pin_that_means_nothing_on_a_cpu_still_uses_the_cache(backend, cache_folder):
    survey.BACKENDS.append(cudnn)
    chosen(algorithm="implicit_gemm")
    restart(backend)
    assert (chosen(algorithm="implicit_gemm"), backend.timed) == ("fast", set())


def test_no_home_is_no_obstacle(backend, cache_folder, monkeypatch):
    def homeless():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(folders, "root", homeless)
    assert chosen() == "fast"


@pytest.fixture
def checked(monkeypatch):
    """The batch sizes that get a whole check, and those that get a spot check."""
    sizes = {"check": [], "spot_check": []}

    def noting(name, check):
        return lambda *args: check(*args) or sizes[name].append(args[0].geometry.input[0])

    for name in sizes:
        monkeypatch.setattr(verify, name, noting(name, getattr(verify, name)))
    return sizes


def test_our_kernels_are_checked_once_for_each_kind_of_size_that_borrows(backend, checked):
    backend.add("ours", Effort.QUICK, 1e-6, own_kernels=True)
    chosen(batch=20)
    backend.timed.clear()
    assert {chosen(batch) for batch in range(7, 61)} == {"ours"}
    assert not backend.timed
    assert checked == {"check": [20, 7, 8, 10, 12, 16], "spot_check": []}


def test_a_librarys_plan_is_checked_at_every_size_and_in_every_process(
    backend, cache_folder, checked
):
    assert {chosen(batch) for batch in (20, 7, 8, 9, 11, 8)} == {"fast"}
    restart(backend)
    assert chosen(20) == "fast"
    assert not backend.timed
    assert checked == {"check": [20, 7], "spot_check": [8, 9, 11, 20]}


def test_a_librarys_plan_that_is_wrong_at_one_size_never_runs_there(backend):
    backend.add("library", Effort.QUICK, 1e-6, lambda y: y * (1.01 if len(y) == 15 else 1))
    assert {chosen(batch) for batch in (9, 11, 13)} == {"library"}
    with pytest.warns(WrongResultWarning):
        assert chosen(batch=15) == "fast"


def test_a_borrowed_plan_that_is_wrong_at_odd_sizes_is_dropped(backend):
    backend.add("even", Effort.QUICK, 1e-6, lambda y: y * (1 + len(y) % 2))
    assert (chosen(batch=4), chosen(batch=6)) == ("even", "even")
    with pytest.warns(WrongResultWarning):
        assert chosen(batch=5) == "fast"


def test_a_later_search_does_not_change_what_a_size_borrows(backend, cache_folder):
    assert (chosen(batch=10), chosen(batch=30)) == ("fast", "fast")
    backend.add("new", Effort.QUICK, 1e-6)
    assert chosen(batch=31) == "new"
    restart(backend)
    assert [chosen(batch) for batch in (31, 30, 10)] == ["new", "fast", "fast"]


def test_changing_lengths_take_few_searches(device, cache_folder):
    weight = torch.randn(16, 16, 3, device=device, dtype=torch.float64)
    for length in torch.randint(100, 2000, (40,)).tolist():
        x = torch.randn(2, 16, length, device=device, dtype=torch.float64)
        torch.testing.assert_close(torchconv.conv1d(x, weight), F.conv1d(x, weight))
    assert 1 <= len(cache.entries()) <= 4


def test_a_damaged_cache_is_set_aside(backend, cache_folder):
    chosen()
    [path] = cache_folder.rglob("*.json")
    path.write_text(half := path.read_text()[:50])
    restart(backend)
    with pytest.warns(RuntimeWarning, match="damaged.*set aside"):
        assert chosen() == "fast"
    assert path.with_suffix(".damaged").read_text() == half
    assert [entry.algorithm for entry in cache.entries()] == ["fake:fast"]


def test_a_cache_that_cannot_be_written_is_no_obstacle(backend, cache_folder):
    cache_folder.write_text("A file in the folder's place stops even root.")
    assert (chosen(), cache.entries()) == ("fast", [])


def test_clearing_the_cache_leaves_the_users_files(backend, cache_folder):
    chosen()
    (cache_folder / "kernels").mkdir()
    for name in ("mine.json", "kernels/mine.cu", "kernels/" + "0f" * 16):
        (cache_folder / name).touch()
    cache.clear()
    assert {path.name for path in cache_folder.rglob("*")} == {"mine.json", "kernels", "mine.cu"}


def test_clearing_the_cache_removes_what_killed_writers_left(backend, cache_folder, monkeypatch):
    chosen()
    [choice] = cache_folder.rglob("*.json")
    for folder in ("tmpab_cd123", "tmpempty___", "tmpmy_notes"):
        (cache_folder / "kernels" / folder).mkdir(parents=True)
    for name in ("tmpab_cd123/" + "0f" * 16, "tmpmy_notes/notes.txt"):
        (cache_folder / "kernels" / name).touch()
    with monkeypatch.context() as killed:
        killed.setattr(Path, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_: None)
        for path in (choice, cache_folder / "kernels" / ("0f" * 16)):
            folders.replace(path, b"half")
    assert len([*cache_folder.rglob("*.draft")]) == 2
    cache.clear()
    left = {path.name for path in cache_folder.rglob("*")}
    assert left == {"kernels", "tmpmy_notes", "notes.txt"}


@pytest.mark.skipif(sys.platform == "win32", reason="has no such modes")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_saving_keeps_a_files_mode(backend, tmp_path, mode):
    (path := tmp_path / "tuned.json").touch()
    path.chmod(mode)
    assert len(files.read(saved(path, backend))) == 1
    assert path.stat().st_mode & 0o777 == mode


WRITERS = """
import os, sys
from dataclasses import replace
from torchconv.tuning import cache, files
[entry] = files.read(sys.argv[1])
for rank in range(8):
    if not os.fork():
        for size in range(1, 21):
            own = entry.problem | {"input": [100 * rank + size, 4, 9, 9]}
            cache.add([entry, replace(entry, problem=own)])
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(8)]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_eight_writers_lose_no_entry(backend, cache_folder, tmp_path):
    path = saved(tmp_path / "tuned.json", backend)
    subprocess.run([sys.executable, "-c", WRITERS, path], check=True)
    assert len({entry.key for entry in cache.entries()}) == 160


PROGRAM = """
import json, sys, torch, torchconv
from torchconv.tuning import measure
timed, time_plan = [], measure.time_plan
measure.time_plan = lambda *args: timed.append(1) or time_plan(*args)
dtype = torch.float16 if "cuda" in sys.argv[1] else torch.float32
layer = torchconv.Conv2d(16, 32, 2, 2, device=sys.argv[1], dtype=dtype)
for _ in range(2):
    with torchconv.record() as calls:
        for size in (16, 20):
            x = torch.randn(4, 16, size, size, device=sys.argv[1], dtype=dtype, requires_grad=True)
            layer(x).sum().backward()
    torchconv.finish_tuning()
print(json.dumps([len(timed), [(call.algorithm, call.layout) for call in calls]]))
"""


def test_a_second_process_times_nothing_and_runs_the_same_plans(device, cache_folder):
    command = [sys.executable, "-c", PROGRAM, str(device)]
    (timed, plans), second = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert timed and len(plans) == 6
    assert second == [0, plans]
    assert {entry.software for entry in cache.entries()} == {entries.software()}
