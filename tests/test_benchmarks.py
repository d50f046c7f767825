import pytest
import torch

from benchmarks import candidates, families, layers, report, workloads
from torchconv.problem import Geometry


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


def test_writes_a_table_and_a_chart(tmp_path):
    results = {"machine": {"GPU": "none"}, "rows": ROWS}
    assert "| w | 1 | 10 | 5 | 2.00 | 20 | 10 | 2.00 | 50 | 10 | 5.00 |" in report.markdown(results)
    assert "| w | 1 | 50.0 | wrong | 25.0 | 10.0 |" in report.markdown(results)
    report.chart(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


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
