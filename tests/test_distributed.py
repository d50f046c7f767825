"""Two ranks over gloo, which unlike NCCL lets them share one GPU."""

import copy
import datetime
import os
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import torchconv
from torchconv.tuning.survey import Survey

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


def as_rank(rank, folder, function):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", TORCHCONV_CACHE="1", TORCHCONV_CACHE_DIR=str(folder / "cache")
    )
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    store = dist.FileStore(str(folder / "store"), 2)
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    try:
        return function(rank)
    finally:
        dist.destroy_process_group()


@pytest.fixture
def on_two_ranks(in_fresh_processes, tmp_path):
    return lambda function: in_fresh_processes(
        *(partial(as_rank, rank, tmp_path, function) for rank in range(2))
    )


def make_model(device):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.Tanh(),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.Conv2d(8, 4, 1),
        nn.ConvTranspose2d(4, 2, 2, stride=2),
    ).to(device)


def train(model, rank, device):
    generator = torch.Generator().manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(4):  # The last two are warm.
        optimizer.zero_grad()
        x = torch.randn(2, 1, 8, 8, generator=generator).to(device)
        (model(x) - 1).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def with_ddp(model, rank, device):
    # PyTorch's own depthwise gradient draws the warning on a GPU, in channels-last.
    converted = isinstance(model[0], torchconv.Conv2d)
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if converted else "ignore", "Grad strides do not match")
        weights = train(nn.parallel.DistributedDataParallel(model), rank, device)
    # The warning comes once per process, so its cause is checked too.
    assert not converted or all(p.grad.stride() == p.stride() for p in model.parameters())
    return weights


def with_fsdp(model, rank, device):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device.type)
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    return [shard.to_local() for shard in train(model, rank, device)]


def compare_training(device, wrap, memory_formats, rank):
    for memory_format in memory_formats:
        original = make_model(device).to(memory_format=getattr(torch, memory_format))
        converted = [
            torchconv.convert(copy.deepcopy(original), layout=layout, search="heuristic")
            for layout in ("auto", "nhwc", "nhwc")
        ]
        with torchconv.record() as calls:
            results = [wrap(model, rank, device) for model in converted[:2]]
        assert len(calls) == 2 * 4 * 11
        results.append(wrap(converted[2], rank, device))  # Unrecorded, so it is replayed.
        torch.testing.assert_close(results, [wrap(original, rank, device)] * 3)


def test_ddp(device, on_two_ranks):
    memory_formats = ["contiguous_format", "channels_last"]
    on_two_ranks(partial(compare_training, device, with_ddp, memory_formats))


def test_fsdp(device, on_two_ranks):
    on_two_ranks(partial(compare_training, device, with_fsdp, ["contiguous_format"]))


def convolve_dtensors(rank):
    from torch.distributed.tensor import distribute_tensor

    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, "cpu")
    torch.manual_seed(0)
    tensors = torch.randn(2, 3, 6, 6), torch.randn(4, 3, 1, 1), torch.randn(4)
    result = torchconv.conv2d(*(distribute_tensor(t, mesh) for t in tensors))
    torch.testing.assert_close(result.full_tensor(), F.conv2d(*tensors))


def test_dtensors(on_two_ranks):
    on_two_ranks(convolve_dtensors)


def searched(device, dilation, meanwhile=lambda: None):
    """Whether a convolution needs a search, and what it then runs."""
    x, w = torch.randn(2, 8, 9, 9, device=device), torch.randn(8, 8, 3, 3, device=device)
    searches, build_all = [], Survey.build_all

    def spy(*arguments):
        if not searches:
            meanwhile()
        searches.append(True)
        return build_all(*arguments)

    with mock.patch.object(Survey, "build_all", spy), torchconv.record() as calls:
        torchconv.conv2d(x, w, dilation=dilation, search="quick")
    return bool(searches), calls[0].algorithm


def take_turns(device, rank):
    if rank == 0:
        first = searched(device, 1)
        # This rank stalls inside its search for as long as the other needs for the same problem.
        return first, searched(device, 2, lambda: (dist.barrier(), dist.barrier()))
    dist.barrier()
    outcomes = searched(device, 1), searched(device, 2)
    dist.barrier()
    return outcomes


def test_ranks_share_choices_and_never_wait_for_them(device, on_two_ranks):
    (leader, stalled), (follower, overtaking) = on_two_ranks(partial(take_turns, device))
    assert (leader[0], follower) == (True, (False, leader[1]))
    assert stalled[0] and overtaking[0]
