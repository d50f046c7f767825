import pytest
import torch

from benchmarks import quantized as benchmark
from benchmarks.workloads import Workload
from tests.quantized.reference import DTYPES
from torchconv.problem import Geometry
from torchconv.quantized import conv

DENSE = ["resnet_3x3_14", "diffusion_unet_32", "vae_1024", "deeplab_dilated", "vocoder_dilated_1d"]


def results(times):
    return [
        {"name": name, "dtype": dtype, "us": us}
        for name, three in times.items()
        for dtype, us in zip(("baseline", "int8", "float8_e4m3fn"), three, strict=True)
    ]


def test_the_mean_takes_each_dense_workload_in_its_better_type():
    assert [workload.name for workload in benchmark.dense()] == DENSE
    times = dict.fromkeys(DENSE, (8, 8, 16)) | {"vae_1024": (64, 4, 2), "resnet50": (9, 3, 4)}
    table = benchmark.markdown(results(times))
    assert "| vae_1024 | our float16 | 64.0 | 4.0 | 2.0 | 32.00 |" in table
    assert table.endswith("mean** | our float16 |  |  |  | 2.00 |")
    assert benchmark.markdown(results(times | {"vae_1024": (64, 4, None)})).endswith("| wrong |")
    assert "mean" not in benchmark.markdown(results(times)[3:])


@pytest.mark.parametrize("dtype", DTYPES, ids=["int8", "float8"])
def test_the_check_sees_a_scale_that_is_slightly_off(device, dtype):
    geometry = Geometry((2, 32, 50), (32, 32, 3), (1,), (2,), (2,), 1)
    call = benchmark.operands(Workload("w", "dense", geometry, torch.half), dtype, device.type)
    for factor, right in ((1, True), (1.02, False)):
        scaled = call | {"scale": call["scale"] * factor}
        result = conv(**scaled, out_dtype=dtype, search="heuristic")
        assert benchmark.is_right(result, **call) == right
