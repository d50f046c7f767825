"""Forked workers, and results that repeat in another process."""

import hashlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import torchconv
from tests.reference import Case
from torchconv.problem import DIRECTIONS

pytestmark = pytest.mark.usefixtures("predicting")

# Long sums onto few weights, where cuDNN's fastest gradients add atomically.
CASES = {
    "dense": (Case((8, 16, 24, 24), (16, 16, 3, 3), stride=2, padding=1), torch.float32),
    "half": (Case((8, 16, 24, 24), (16, 16, 3, 3), padding=1), torch.bfloat16),
    "depthwise": (Case((8, 16, 24, 24), (16, 1, 3, 3), groups=16), torch.float32),
    "transposed": (Case((4, 8, 6, 6, 6), (8, 4, 3, 3, 3), 2, output_padding=1), torch.float32),
}


def passes(name, device, repeats=1):
    """For each direction, the results of its repeats."""
    case, dtype = CASES[name]
    torch.manual_seed(0)
    tensors = [t.to(device) for t in case.tensors("cpu", dtype)]
    run = partial(case.run, torchconv, tensors=tensors, epilogue=["bias"], deterministic=True)
    return [torch.stack([run(direction) for _ in range(repeats)]) for direction in DIRECTIONS]


@pytest.mark.parametrize("name", CASES)
def test_deterministic_results_repeat(device, name):
    with torchconv.record() as calls:
        results = passes(name, device, repeats=100)
    assert all((call.backend == "aten") == (device.type == "cpu") for call in calls)
    for repeats in results:
        bits = repeats.view(torch.uint8)
        assert (bits == bits[0]).all()


def digests(device, threads):
    # On a CPU, the order of a sum follows the number of threads.
    torch.set_num_threads(threads)
    results = [result.cpu() for name in CASES for result in passes(name, device)]
    return [hashlib.sha256(bytes(t.view(torch.uint8).flatten().tolist())).digest() for t in results]


def test_deterministic_results_repeat_in_fresh_processes(device, in_fresh_processes):
    compute = partial(digests, device, torch.get_num_threads())
    assert in_fresh_processes(compute, compute) == [compute()] * 2


def blur(images):
    return torchconv.conv2d(torch.stack(images), torch.ones(1, 1, 2, 2))


def load_while_convolving(device):
    assert not torch.cuda.is_initialized()
    images, weight = torch.randint(9, (4, 1, 6, 6)).float(), torch.ones(1, 1, 2, 2)
    loader = DataLoader(
        images, 2, num_workers=2, collate_fn=blur, multiprocessing_context="fork", timeout=60
    )
    # The second epoch's workers are forked from a process that has used the device.
    for _epoch in range(2):
        results = [torchconv.conv2d(batch.to(device), weight.to(device)).cpu() for batch in loader]
        assert torch.equal(torch.cat(results), F.conv2d(F.conv2d(images, weight), weight))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_forked_data_loaders(device, in_fresh_processes):
    in_fresh_processes(partial(load_while_convolving, device))
