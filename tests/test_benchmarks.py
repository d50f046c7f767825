import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

import torchconv
from benchmarks import candidates, contenders, dense, families, layers, plain_fft, report, workloads
from torchconv.problem import DIRECTIONS, Geometry


def test_floors():
    known = workloads.load()
    assert sum(workload.suite == "main" for workload in known.values()) == 30
    assert known["upsample_depthwise_1d"].geometry.output == (16, 512, 32)
    assert round(known["full_window_7x7"].floor_us("forward")) == 578  # bound by TF32 arithmetic
    assert round(known["resnet_stem"].floor_us("backward")) == 81  # bound by memory


def make_rows(times):
    shared = {"workload": "w", "suite": "main", "kind": "dense", "floor_us": 1.0}
    return [
        shared | {"contender": contender, "layout": layout, "mode": mode, "us": us}
        for (contender, layout), three in times.items()
        for mode, us in zip(workloads.MODES, three, strict=True)
    ]


ROWS = make_rows(
    {
        ("default", "nchw"): (40, 20, 50),
        ("cudnn.benchmark", "nhwc"): (10, 80, None),
        ("torchconv", "nchw"): (20, 20, 25),
        ("torchconv", "nhwc"): (5, 10, 10),
    }
)


@pytest.mark.parametrize(
    ("mode", "layout", "ratio"),
    [("forward", None, 2), ("forward", "nchw", 2), ("training", None, 4), ("bias_relu", None, 5)],
)
def test_speed_up_is_over_the_best_right_result(mode, layout, ratio):
    assert report.speedup(ROWS, "w", mode, layout) == ratio


def test_the_compiled_peer_is_reported_apart_from_stock():
    rows = [*ROWS, ROWS[2] | {"contender": "max-autotune", "us": 30}]
    assert "| dense | 2.00 | 2.00 | 4.00 | 5.00 | 3.00 | 2.00 | 1.50 |" in report.summary(rows)


def test_a_pass_that_was_not_measured_does_not_count_as_free():
    rows = [
        row for row in ROWS if (row["contender"], row["mode"]) != ("cudnn.benchmark", "backward")
    ]
    assert report.speedup(rows, "w", "training") == 4
    assert (
        report.speedup([row for row in rows if row["mode"] == "forward"], "w", "training") is None
    )


def test_a_header_whose_lines_are_still_to_come_keeps_its_columns():
    assert report.table(("", "ms"), []) == "|  | ms |\n| --- | --: |"


def test_writes_a_table_and_a_chart(tmp_path):
    results = {"machine": {"GPU": "none"}, "rows": ROWS}
    assert "| w | 1 | 10 | 5 | 2.00 | 20 | 10 | 2.00 | 50 | 10 | 5.00 |" in report.markdown(results)
    assert "| w | 1 | 50.0 | wrong | 25.0 | 10.0 |" in report.markdown(results)
    report.chart(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_dense_suite_keeps_to_its_rows():
    suite = workloads.dense()
    counts = Counter(one.kind for one in suite.values())
    assert [*counts] == [*workloads.DENSE_KINDS] and min(counts.values()) >= 5
    assert not {*suite} & {*workloads.load()}
    for one in suite.values():
        narrowest, filter = min(one.geometry.weight[:2]), one.geometry.filter
        assert one.tf32 == (one.kind != "no_tf32")
        assert {
            "bfloat16_3d": narrowest >= 192 and filter == (3, 3, 3),
            "bfloat16_2d": one.geometry.input[1] == 512 and filter == (3, 3),
            "long_filters": math.prod(filter) >= 4000,
        }.get(one.kind, narrowest >= 128 and one.dtype == torch.float32)


def test_a_direct_convolution_with_a_long_filter_is_never_waited_for():
    suite = workloads.dense()

    def running(name):
        return {one: dense.layouts(one, suite[name]) for one in contenders.CONTENDERS}

    assert {one for one, ways in running("s4_16000").items() if ways} == {"torch.fft", "torchconv"}
    assert not running("wan_192")["torch.fft"]
    assert running("dynunet_128_no_tf32")["cudnn.benchmark"] == ("nchw", "nhwc")


def test_the_dense_report_gives_each_rows_mean_and_worst_layer(tmp_path):
    shared = {"suite": "dense", "kind": "long_filters", "layout": "nchw", "floor_us": 1.0}
    times = {("a", "torch.fft"): (80, 40), ("a", "torchconv"): (10, 50)}
    times |= {("b", "torch.fft"): (10, 70), ("b", "torchconv"): (20, 20)}
    rows = [
        shared | {"workload": name, "contender": contender, "mode": mode, "us": us}
        for (name, contender), pair in times.items()
        for mode, us in zip(("forward", "backward"), pair, strict=True)
    ]
    rows = [row | {"error": 2e-7, "plans": {"forward": row["contender"]}} for row in rows]
    results = {"machine": {"GPU": "none"}, "rows": rows}
    assert "`torch.fft` | 2.00 | 0.50, b | 2.00 | 2.00, a |" in report.markdown(results)
    assert "| a, forward | torch.fft | 2.0e-07 | torchconv | 2.0e-07 |" in report.markdown(results)
    report.chart(results, tmp_path / "chart.png")
    rows[-1]["us"] = None
    assert "| 0.50, b | wrong | b |" in report.dense_summary(rows)


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry((2, 3, 50), (3, 1, 22), (1,), (21,), (1,), 3, (0,)),
        Geometry((2, 3, 9, 14), (4, 3, 6, 9), (1, 1), (3, 4), (1, 1), 1, (2, 4)),
    ],
)
def test_plain_fft_and_the_sampled_reference_agree_with_us(geometry):
    workload = workloads.Workload("w", "long_filters", geometry, torch.float32)
    tensors = [
        torch.randn(shape) for shape in (geometry.input, geometry.weight, 1, geometry.output)
    ]
    forward, *backward = (dense.exact(workload, way, tensors) for way in DIRECTIONS)
    assert len(plain_fft.lengths(geometry)) > 1
    for mode, expected in (("forward", [forward]), ("backward", backward)):
        ours = contenders.call("torchconv", workload, mode, "nchw", tensors)()
        assert dense.error(ours, expected) < 1e-6
        for lengths in plain_fft.lengths(geometry):
            results = plain_fft.call(geometry, lengths, mode, tensors)()
            assert dense.error(plain_fft.as_torchs(results), expected) < 1e-6
    assert dense.error(results, backward) > 0.5  # with the weight's gradient still reversed


@pytest.mark.parametrize(("kernel", "searches"), [("native", False), ("cudnn", True)])
def test_depthwise_kernels_count_as_stock_where_torch_has_them(monkeypatch, kernel, searches):
    name, known = f"depthwise_kernel={kernel}", workloads.load()
    monkeypatch.setattr(torch.backends, "cudnn", cudnn := SimpleNamespace())
    assert not contenders.takes(name, known["convnext_dw7"])

    cudnn.depthwise_kernel = "auto"
    assert contenders.takes(name, known["convnext_dw7"])
    assert not contenders.takes(name, known["resnet_stem"])
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torchconv, "set_options", lambda **_: None)
    contenders.set_up(name, None)
    assert (cudnn.depthwise_kernel, cudnn.benchmark) == (kernel, searches)
    assert report.speedup([*ROWS, ROWS[0] | {"contender": name, "us": 5}], "w", "forward") == 1


@pytest.mark.parametrize(
    ("name", "direction", "family"),
    [
        ("cudnn:eng28_k2=0", "grad_weight", "cudnn"),
        ("matmul:flat_2", "forward", "matmul"),
        ("thin:padded_runs", "forward", "thin: whole windows"),
        ("thin:broad_strips", "forward", "thin: strips"),
        ("grouped:folded", "grad_weight", "grouped: tiles, weight gradient"),
        ("eight_bit:padded_stream_64x64", "forward", "eight_bit: stream"),
        ("rewrite:pad_cudnn_2", "grad_weight", "rewrite: pad"),
    ],
)
def test_tilings_of_one_kernel_are_one_family(name, direction, family):
    assert families.family(name, direction) == family


def test_a_family_loses_only_where_it_wins():
    results = [{"cudnn": 30, "matmul": 10, "aten": 40}, {"cudnn": 10, "matmul": 20}, {"aten": 5}]
    assert families.losses(results) == {"aten": [1], "cudnn": [1, 2], "matmul": [3, 1]}


def test_families_are_timed():
    geometry = Geometry((2, 8, 4, 4), (8, 8, 1, 1), (1, 1), (0, 0), (1, 1), 1)
    case = layers.Case("model", geometry, False, "forward", "nhwc", "float32", "residual")
    measured = candidates.measure_case(case, torch.device("cpu"))
    assert set(families.best_times(measured)) == {"aten", "matmul"}
