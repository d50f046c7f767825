"""The models in release_0_1_0.pt and captures_1.pt. Pickles name these classes: keep the names."""

import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchconv


class EveryKind(nn.Module):
    def __init__(self, lazy=False):
        super().__init__()
        names = [f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose") for rank in (1, 2, 3)]
        self.layers = nn.ModuleList(
            getattr(nn, f"Lazy{name}")(2, 2) if lazy else getattr(nn, name)(4, 2, 2)
            for name in names
        )

    def forward(self, x):
        inputs = 2 * [x.flatten(2), x, x.unflatten(2, (2, -1))]
        pairs = zip(self.layers, inputs, strict=True)
        return torch.cat([layer(input).flatten(1) for layer, input in pairs], 1)


class Padded(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 1, 1, 1)))


class Centred(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias)


class Shifted(torchconv.Conv2d):
    def forward(self, x):
        return super().forward(x) + 1


def subclassed():
    return nn.Sequential(
        Padded(4, 4, 3),
        Centred(4, 4, 1),
        Shifted(4, 4, 1, activation="silu"),
        torchconv.Conv2d(4, 4, 1, activation=nn.LeakyReLU(0.2), layout="nhwc"),
    )


class Branches(nn.Module):
    """Between them, its lines give a fused graph every kind of step."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(Conv2dSame(4, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU())
        self.left, self.right = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.shared, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.gain, self.group_norm = nn.Parameter(torch.rand(4, 1, 1) + 0.5), nn.GroupNorm(2, 4)
        self.standardised, self.up = StdConv2d(8, 4, 1), nn.ConvTranspose2d(4, 4, 2, groups=2)
        self.up_norm = nn.BatchNorm2d(4)

    def forward(self, x):
        y = F.max_pool2d(self.stem(x), 3, 1, 1).tanh()
        left, right = self.left(y), self.right(y) * self.gain
        z = self.norm(self.shared(F.max_pool2d(left, 3, 1, 1))) + self.shared(right)
        z += y
        z = torch.cat([F.silu(self.group_norm(z)), x[..., ::2, ::2]], 1)
        return self.up_norm(self.up(x[..., ::2, ::2] * self.standardised(z))).flatten(1)


class Branching(nn.Module):
    """Only a real call can follow it."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.rest = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), Branches()

    def forward(self, x):
        return self.rest(self.norm(self.first(x)).relu() if x.dim() == 4 else x)


def two_norms():
    return nn.Sequential(
        nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
    )


def reparametrised():
    return nn.Sequential(
        parametrizations.spectral_norm(nn.Conv2d(4, 4, 3)),
        nn.BatchNorm2d(4),
        nn.utils.weight_norm(nn.Conv2d(4, 4, 1)),
        prune.l1_unstructured(nn.Conv2d(4, 4, 1), "weight", 0.5),
    )


def fuse(model, **keywords):
    return torchconv.fuse(model.eval(), **keywords)


def quantize(dtype):
    def make(model, batches=None):
        return torchconv.quantized.convert(model.eval(), batches, dtype, only_if_faster=False)

    return make


def revert(make):
    return lambda *arguments: torchconv.revert(make(*arguments))


def _half():
    return two_norms().half()


# For each sample, what builds the model and what torchconv then does to it.
SAMPLES = {
    "converted": (EveryKind, lambda model: torchconv.convert(model, layout="nhwc")),
    "subclassed": (subclassed, torchconv.convert),
    "fused": (Branches, fuse),
    "fused_subclasses": (subclassed, fuse),
    "fused_reparametrised": (reparametrised, fuse),
    "fused_float16": (_half, fuse),
    "fused_with_a_small_scale": (two_norms, fuse),
    "fused_without_a_fold": (_half, fuse),
    "int8": (Branches, quantize(torch.int8)),
    "float8": (Branches, quantize(torch.float8_e4m3fn)),
    "reverted_subclasses": (subclassed, revert(torchconv.convert)),
    "reverted_fused": (Branches, revert(fuse)),
    "reverted_int8": (Branches, revert(quantize(torch.int8))),
}
# Those of captures_1.pt.
CAPTURING_SAMPLES = {
    "capturing": (Branching, fuse),
    "capturing_with_cuda_graphs": (Branching, lambda model: fuse(model, cuda_graphs=True)),
    "branching_int8": (Branching, quantize(torch.int8)),
}
