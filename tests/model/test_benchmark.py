from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import nn

import torchconv
from benchmarks import models
from benchmarks.models_contenders import OURS, PLAIN, TUNED, Job
from benchmarks.models_report import markdown
from benchmarks.models_zoo import MODELS, Entry
from benchmarks.published import Model


def results(times):
    shared = {"errors": [1e-3, 2e-2], "stock_errors": [3e-3, 4e-2], "first_call_s": 1.5}
    shared["capture_s"] = 0.5
    return [
        {"model": model, "row": row, "contender": name, "ms": ms, "peak_bytes": peak, **shared}
        for (model, row), three in times.items()
        for name, ms, peak in zip((PLAIN, TUNED, OURS), three, (2**23, 2**22, 2**21), strict=True)
    ]


TIMES = {
    ("dac", "inference"): (8, 9, 1),
    ("dynunet", "training"): (5, 4, 2),
    ("dac", "compiled_inference"): (1, 3, 2),
    ("hifigan", "inference"): (None, 7, 1),
}


def test_each_model_is_set_against_the_faster_stock_and_each_table_has_its_own_mean():
    eager, compiled, others = markdown(results(TIMES)).split("## ")[1:]
    assert "| dac | inference | NCHW | 8.00 | 1 / 8 |" in eager
    errors = "1.0e-03 / 3.0e-03, gradients 2.0e-02 / 4.0e-02"
    assert (
        f"| dynunet | training | {TUNED} | 2.00 | 2 / 4 | {errors} | 2 / 4 | 1.5 | 0.5 |" in eager
    )
    assert "2 of the 10 rows: **4.00**. The worst is dynunet, training: 2.00." in eager
    assert "1 of the 5 rows: **1.50**" in compiled
    assert "1 of the 6 rows: **7.00**" in others


def test_a_table_has_a_mean_only_where_every_result_is_right():
    table = markdown(
        results({("dac", "inference"): (8, 9, 1), ("yolo11n", "training"): (3, 3, None)})
    )
    assert "| ours wrong |" in table and "Geometric mean" not in table


def test_rows_are_selected_by_group_and_kind():
    assert len(models.selected(["headline", "eager"])) == 10
    assert models.selected(["dynunet", "float32"]) == [("dynunet", "float32_training")]
    assert models.selected(["dac", "others", "compiled"]) == [("dac", "compiled_inference")]


def small():
    layers = [nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(16, 16, 1))


@pytest.mark.parametrize(("row", "entry"), [("inference", "fuse"), ("training", "convert")])
def test_a_wrong_result_gets_no_time(device, tmp_path, monkeypatch, row, entry):
    monkeypatch.setitem(MODELS, "small", Entry(Model(small, (4, 16, 12, 12)), (4, 16, 12, 12)))
    torchconv.set_options(search="heuristic")
    job, right = Job("small", row, OURS, tmp_path, device.type == "cpu"), getattr(torchconv, entry)

    def measure():
        with ThreadPoolExecutor(1) as pool:
            models.tune_eager([row := [models.Contender(job, pool)]])
            (result,) = models.race(row)
        assert "failure" not in result
        return result

    result = measure()
    assert result["ms"] and (job.dry or result["peak_bytes"])
    assert (result["capture_s"] > 0) == (entry == "fuse")

    def wrong(model, **options):
        model[0].weight.data[0] *= -1
        return right(model, **options)

    monkeypatch.setattr(torchconv, entry, wrong)
    assert measure()["ms"] is None


@pytest.mark.parametrize(("later", "rounds"), [(1.0, 7), (1.2, 30)])
def test_unsteady_times_get_both_sides_more_rounds(later, rounds):
    class Scripted:
        def __init__(self, later):
            self.later, self.times = later, []

        def call(self, function):
            if function is models.contenders.time_a_round:
                self.times.append(self.later if self.times else 1.0)
            return self.times

        def result(self):
            return len(self.times)

    assert models.race([Scripted(1.0), Scripted(later)]) == [rounds, rounds]
