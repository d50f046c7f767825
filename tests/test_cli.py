import io
import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import torchconv
from torchconv.cli import doctor, main, merging, terminal
from torchconv.cli import tune as tune_command
from torchconv.jit import extension, versions
from torchconv.tuning import cache, files, measure, memo, survey


def model():
    return nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 2, stride=2))


MODEL = f"{__name__}:model"


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("TORCHCONV_CACHE")
    monkeypatch.setenv("TORCHCONV_CACHE_DIR", str(tmp_path / "cache"))


def run(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def tune(line):
    memo.clear_all()  # as in a new process
    return run(f"tune {MODEL} --device cpu {line}")


def test_explain_makes_8_bit_tensors_from_shapes():
    result = run(
        "explain 2x8x9 4x8x3 --dtype fp8 --scale 4 --bias --residual --residual-scale 1 "
        "--out-scale 1 --out-dtype fp8 --search heuristic --device cpu --json"
    )
    found = json.loads(result.stdout)["convolution"]
    assert found["epilogue"] == ["scale", "bias", "residual", "to float8_e4m3fn"]


def test_explain_passes_every_argument_on():
    result = run(
        "explain 2x4x9x9 4,3,3,3 --transposed --stride 2x3 --padding 1 --output-padding 0,2 "
        "--dilation 2 --groups 2 --bias --residual --activation silu --dtype bf16 --layout nhwc "
        "--device cpu --search heuristic --workspace-limit 1MiB --deterministic --json"
    )
    report = json.loads(result.stdout)
    found = report["convolution"]
    assert (found["output_shape"], found["dtype"]) == ([2, 6, 19, 29], "bfloat16")
    assert (found["epilogue"], found["layout"]) == (["bias", "residual", "silu"], "nhwc")
    assert (report["options"]["workspace_limit"], report["options"]["deterministic"]) == (
        2**20,
        True,
    )
    assert result.stderr == ""


def test_explain_prints_a_table_and_draws_a_plot(tmp_path):
    result = run(
        "explain 2x8x6x6 8x8x1x1 --device cpu --direction grad_input --algorithm matmul:flat "
        "--no-advice --plot plans"
    )
    assert "*  matmul:flat" in result.stdout
    assert "Wrote plans.png" in result.stderr
    assert (tmp_path / "plans.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("explain 2x3x 4x3x1", 2, "joined by 'x' or commas"),
        ("explain 2x3x5 4x2x1", 1, "takes 2 channels"),
        ("explain 2x3x5 4x3x1 --layout hwcn", 2, "'nhwc'"),
        ("explain 2x3x5 4x3x1 --dtype int16", 2, "'bfloat16'"),
        ("explain 2x3x5 4x3x1 --scale 4", 1, "scale is for int8 and float8"),
        (f"tune {MODEL} 1x4x8x8 --dtype int8", 2, "quantized.convert"),
        ("explain 2x3x5 4x3x1 --plot absent/plot.png", 2, "absent is not a folder"),
        ("tune absent.module:net 1x3x8", 1, "cannot import absent.module:net"),
        ("tune math:pi 1x3x8", 1, "gives a float"),
        ("tune torch.nn:ReLU 1x3x8", 1, "ran no convolution"),
        (f"tune {MODEL} 1x3x8x8", 1, "takes 4 channels"),
        (f"tune {MODEL} 1x4x8x8 --search heuristic", 2, "nothing to save"),
        (f"tune {MODEL} 1x4x8x8 --autocast", 2, "--dtype float16"),
        (f"tune {MODEL} 1x4x8x8 --fuse --train", 2, "for inference"),
        ("cache merge absent.json", 2, "does not exist"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(line, status, message, tmp_path):
    assert message in run(line, status).stderr
    assert not (tmp_path / "tuning.json").exists()


@pytest.mark.parametrize(
    "flags", ["", "--train", "--layout nhwc", "--fuse", "--autocast --dtype bfloat16 --train"]
)
def test_a_tuned_model_times_nothing(flags, monkeypatch):
    monkeypatch.setenv("TORCHCONV_CACHE", "0")
    tune(f"2x4x6x6 2x4x30x30 {flags}")
    memo.clear_all()
    monkeypatch.delattr(measure, "time_plan")
    torchconv.load_tuning("tuning.json")
    adopt = torchconv.fuse if "fuse" in flags else torchconv.convert
    converted = adopt(model(), layout="nhwc" if "nhwc" in flags else None)
    for size in (6, 30):
        with torchconv.record() as calls, torch.autocast("cpu", enabled="autocast" in flags):
            result = converted(torch.randn(2, 4, size, size))
        if "train" in flags:
            result.square().sum().backward()
        assert len(calls) == (5 if "train" in flags else 2)


def test_tune_finds_a_model_in_the_working_folder(tmp_path):
    (tmp_path / "my_network.py").write_text("import torch\nnet = torch.nn.Conv1d(2, 2, 1)")
    assert "has 1 entry" in run("tune my_network:net 1x2x8 --device cpu").stdout


def test_tune_keeps_other_entries_and_spares_a_file_that_is_not_its_own(tmp_path):
    tune("2x4x6x6")
    files.write("tuning.json", [replace(e, device="another") for e in files.read("tuning.json")])
    tune("2x4x6x6")
    assert [e.device == "another" for e in files.read("tuning.json")].count(True) == 2
    assert len(files.read("tuning.json")) == 4
    (tmp_path / "notes.txt").write_text("mine")
    assert "notes.txt is damaged" in run(f"tune {MODEL} 2x4x6x6 -o notes.txt", 1).stderr
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_tune_keeps_what_another_adds_meanwhile(monkeypatch):
    tune("2x4x6x6 -o first.json")
    others = [replace(entry, device="another") for entry in files.read("first.json")]

    def add_then_run(*arguments, run=tune_command._run):
        files.write("tuning.json", others)
        run(*arguments)

    monkeypatch.setattr(tune_command, "_run", add_then_run)
    assert "has 4 entries" in tune("2x4x6x6").stdout


def test_merges_at_once_lose_nothing(tmp_path):
    tune("2x4x6x6")
    entry = files.read("tuning.json")[0]
    with ThreadPoolExecutor(8) as pool:
        path = tmp_path / "all.json"
        list(pool.map(lambda i: merging.add(path, [replace(entry, device=str(i))]), range(16)))
    assert len(files.read(path)) == 16


def test_tune_warns_of_choices_made_short_of_memory(monkeypatch):
    monkeypatch.setattr(survey.Survey, "was_cramped", lambda _: True)
    assert "left out 2 choices" in tune("2x4x6x6").stderr


def test_cache_shows_merges_and_clears():
    tune("2x4x6x6 -o small.json")
    tune("2x4x30x30 -o large.json")
    shown = run("cache show").stdout
    assert ": 4 entries" in shown and "2x4x30x30" in shown
    run("cache clear")
    assert ": 0 entries" in run("cache").stdout

    run("cache merge small.json large.json small.json -o both.json")
    assert len(json.loads(run("cache show both.json --json").stdout)) == 4
    assert not cache.entries()
    run("cache merge both.json")
    assert len(cache.entries()) == 4


def test_cache_shows_an_edited_file():
    tune("2x4x6x6")
    entry = files.read("tuning.json")[0]
    files.write("odd.json", [replace(entry, problem={"input": [7]}, algorithm="[red]\x1b[2J")])
    assert "[red]?[2J" in run("cache show odd.json").stdout


def test_doctor(request):
    command = [sys.executable, "-m", "torchconv", "doctor", "--json"]
    findings = json.loads(subprocess.check_output(command, cwd=request.config.rootpath))
    assert torch.__version__ in findings["torch"]["found"]
    if torch.backends.cudnn.is_available():
        assert extension.cudnn_folders()[0] in findings["cuDNN"]["found"]


@pytest.mark.gpu
def test_doctor_on_a_gpu():
    output = run("doctor").stdout
    assert torch.cuda.get_device_name() in output
    assert "implicit_precomp_gemm ran on cuda" in output


def test_doctor_reports_each_fault_and_goes_on(monkeypatch):
    def load():
        raise RuntimeError("it was not built")

    monkeypatch.setattr(doctor, "_has_gpu", lambda: True)
    monkeypatch.setattr(extension, "load", load)
    monkeypatch.setattr(extension, "cudnn_folders", lambda: ["/one", "/other"])
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    monkeypatch.setattr(versions, "cudnn", lambda: 91900)
    output = run("doctor", 1).stdout
    assert "Problem with extension: it was not built" in output
    assert "9.19.0 from /one and /other" in output
    assert "more than one cuDNN" in output


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    logger = logging.getLogger("torchconv")
    before = logger.level, list(logger.handlers)
    with terminal.progress():
        logger.info("timing fft", extra={"progress": (1, 2)})
    assert ("timing fft" in stream.getvalue()) == is_terminal
    assert (logger.level, logger.handlers) == before
