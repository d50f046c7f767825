"""Shapes on which PyTorch or cuDNN has been wrong, slow or out of memory."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import torchconv
from benchmarks import large, workloads
from torchconv.problem import DIRECTIONS

CASES = workloads.read("hard_cases.json", "hard")
_ENTRIES = json.loads(Path(workloads.__file__).with_name("hard_cases.json").read_text())
LAYOUTS = {entry["name"]: entry.get("layout", "nchw") for entry in _ENTRIES}

HUGE = [name for name, case in CASES.items() if case.nbytes > 2**31]
SMALL = [name for name, case in CASES.items() if case.geometry.flops < 1e7]
EDGES = [name for name, case in CASES.items() if case.kind == "edge" and name not in HUGE]
GPU = torch.device("cuda", 0)


def layer_of(name, device, **changes):
    layer = large.Layer(replace(CASES[name], **changes), LAYOUTS[name], device)
    if name == "expanded_weight":
        layer.weight = layer.weight.flatten()[:1].expand(layer.weight.shape)
    return layer


def check(layer, direction, **options):
    with torchconv.record() as calls:
        call = layer.call(direction, **options)
        assert layer.error(direction, call) <= 1, calls[-1]
    assert calls[-1].direction == direction
    return call, calls[-1]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", SMALL)
def test_on_a_cpu(name, direction):
    # A CPU gives PyTorch's bits, and PyTorch adds up a float16 weight gradient in float16 there.
    wide = torch.promote_types(CASES[name].dtype, torch.float32)
    check(layer_of(name, torch.device("cpu"), dtype=wide), direction)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", [name for name in CASES if name not in HUGE])
def test_with_default_options(name, direction):
    # A gradient's test need not search for the forward pass as well.
    searches = direction == "forward" or CASES[name].deterministic
    options = {} if searches else {"algorithm": {"forward": "aten"}}
    check(layer_of(name, GPU), direction, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EDGES)
def test_without_pytorchs_kernels(name):
    layer = layer_of(name, GPU)
    for direction in DIRECTIONS:
        _, ran = check(layer, direction, workspace_limit=large.LIMIT, search="heuristic")
        assert ran.backend != "aten"


@pytest.mark.large
@pytest.mark.parametrize("name", HUGE)
def test_huge_tensors_within_two_gibibytes(name):
    layer = layer_of(name, GPU)
    for direction in DIRECTIONS:
        call, ran = check(layer, direction, workspace_limit=large.LIMIT)
        assert ran.backend != "aten"
        assert large.scratch_bytes(call) <= ran.workspace_bytes <= large.LIMIT
    del layer, call
    torch.cuda.empty_cache()


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_check_sees_a_fault_at_the_far_end(direction):
    layer = layer_of("short_sequences", torch.device("cpu"), dtype=torch.float32)
    call = layer.call(direction)
    assert layer.error(direction, call) <= 1

    def faulty():
        if direction == "grad_weight":
            layer.grad[-1, :, -1] = 0
            return call()
        result = call()
        result[-1, -1, -1] += result.std()
        return result

    assert layer.error(direction, faulty) > 1
