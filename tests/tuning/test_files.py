import json
import multiprocessing
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import torchconv
from torchconv.tuning import entries, files, store

SAMPLE = Path(__file__).parents[1] / "data" / "tuning_1.json"
TEXT = SAMPLE.read_text()


def test_version_1_opens_whole_and_is_written_back_unchanged(tmp_path):
    torchconv.load_tuning(SAMPLE)
    torchconv.save_tuning(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == TEXT


def test_version_1_still_describes_todays_problems(monkeypatch):
    monkeypatch.setattr(entries, "_machine", lambda _: ("cpu x86_64 AVX2", None))
    torchconv.load_tuning(SAMPLE)
    x, w = torch.randn(2, 3, 8, 8), torch.randn(16, 3, 4, 4)
    with torchconv.record() as calls:
        torchconv.conv2d(x, w, torch.randn(16), stride=4, activation="relu", search="heuristic")
    assert calls[0].backend == "matmul"


def test_version_1_still_serves_a_layer_whose_padding_is_uneven(monkeypatch):
    """Release 0.1 padded the input first, and so described another problem."""
    monkeypatch.setattr(entries, "_machine", lambda _: ("cpu x86_64 AVX2", None))
    torchconv.load_tuning(SAMPLE.with_name("tuning_1_uneven.json"))
    x, w = torch.randn(2, 4, 9, 8), torch.randn(4, 4, 2, 4)
    with torchconv.record() as calls:
        torchconv.conv2d(x, w, padding="same", search="quick")
    assert [(call.algorithm, call.padding) for call in calls] == [("aten", ((0, 1), (1, 2)))]
    assert len(store.everything()) == 1  # A search would have added its own.


REWRITTEN = {
    "bom_crlf": ("\ufeff" + TEXT.replace("\n", "\r\n")).encode(),
    "utf_16": TEXT.encode("utf-16"),
    "indented_and_sorted": json.dumps(json.loads(TEXT), indent="\t", sort_keys=True).encode(),
    "whole_floats": TEXT.replace('"slope": 0.0', '"slope": 0').encode(),
}


@pytest.mark.parametrize("way", REWRITTEN)
def test_reads_what_editors_write(tmp_path, way):
    (tmp_path / "edited.json").write_bytes(REWRITTEN[way])
    found, original = files.read(tmp_path / "edited.json"), files.read(SAMPLE)
    assert found == original
    assert [entry.key for entry in found] == [entry.key for entry in original]


def last_changed(**fields):
    document = json.loads(TEXT)
    document["entries"][-1] |= fields
    return json.dumps(document)


BAD = {
    "damaged.*line 1": "",
    "damaged.*line 2": TEXT[:100],
    "damaged.*decode": b"\x80\x04pickle",
    "'version' must be": "[]",
    "'version' must be a positive integer, and is '1'": '{"version": "1", "entries": []}',
    "version 2.*Upgrade": '{"version": 2}',
    "no list of 'entries'": '{"version": 1}',
    "entry 1 has no 'device'": '{"version": 1, "entries": [3]}',
    "'layout' must be": last_changed(layout=["chw"]),
    "'problem' must be": last_changed(problem={"input": [0, 3, 8]}),
    "damaged.*(recursion|Stack)": "[" * 1_000_000,
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_names_the_cause_and_loads_nothing(tmp_path, cause):
    content = BAD[cause]
    (tmp_path / "bad.json").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ValueError, match=f"bad.json.*{cause}"):
        torchconv.load_tuning(tmp_path / "bad.json")
    assert store.everything() == []


def test_a_file_over_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    with pytest.raises(ValueError, match="over 64 MiB"):
        torchconv.load_tuning(tmp_path / "huge.json")


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.tuned\.json"):
        torchconv.save_tuning(tmp_path / "absent" / "tuned.json")


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_in_mid_write_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "tuned.json"
    path.write_text(TEXT)

    def write_and_die():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        files.write(path, [replace(entry, device="other") for entry in files.read(SAMPLE)])

    writer = multiprocessing.get_context("fork").Process(target=write_and_die)
    writer.start()
    writer.join()
    assert (writer.exitcode, path.read_text()) == (-signal.SIGKILL, TEXT)
