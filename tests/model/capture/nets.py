import copy

import torch
from torch import nn

import torchconv
from tests.model.checks import assert_same, with_statistics

SHAPES = (2, 8, 6, 5), (2, 8, 6, 5), (3, 8, 9, 4), (2, 8, 6, 5)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.bare, self.batch = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)
        self.group, self.instance = nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)
        self.gain, self.row = nn.Parameter(torch.rand(8, 1, 1) + 1), nn.Parameter(torch.rand(8))
        self.register_buffer("steps", torch.tensor(2))
        self.factor, self.seen, self.table = 2.0, [], {}
        for norm in (self.group, self.instance):
            nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)

    def forward(self, x, *args, **kwargs):
        assert x.dim() == 4  # So that only a real call can be followed.
        return self.body(x, *args, **kwargs)


def net(body):
    return with_statistics(type("Net", (Net,), {"body": body})())


def graphs(module):
    return [found for kind in module._captures._kinds.values() for found in kind.programs]


def lines(module):
    return module.extra_repr().splitlines()


@torch.no_grad()
def compare(model, fused, shapes=SHAPES, tolerance=1e-5):
    """Results, what became of the inputs, and the random state."""
    for seed, shape in enumerate(shapes):
        x, found = torch.randn(shape).to(model.gain), []
        for one in (fused, model):
            torch.manual_seed(seed)
            found.append((one(mine := x.clone()), mine, torch.rand(1)))
        assert_same(*found, tolerance)


def check(body, count=1, device="cpu", **arguments):
    """`count` graphs must have served all the calls."""
    model = net(body).to(device)
    fused = torchconv.fuse(model, **arguments)
    compare(copy.deepcopy(model), fused)
    assert len(graphs(fused)) == count, lines(fused)
    assert any("not captured" in line for line in lines(fused)) == (count == 0), lines(fused)
    return fused
