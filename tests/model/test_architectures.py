import copy

import pytest
import timm
import torch
import torchvision
from torch import nn
from transformers import MobileNetV2Config
from transformers.models.mobilenet_v2.modeling_mobilenet_v2 import MobileNetV2ConvLayer

import torchconv
from benchmarks import models_zoo
from tests.model.checks import assert_same, fusions, pickled, with_statistics

# The smallest member of each of torchvision's families, and the least size of image that it takes.
ARCHITECTURES = {
    "alexnet": 63,
    "convnext_tiny": 64,
    "densenet121": 64,
    "efficientnet_b0": 64,
    "efficientnet_v2_s": 64,
    "googlenet": 64,
    "inception_v3": 75,
    "maxvit_t": 224,
    "mnasnet0_5": 64,
    "mobilenet_v2": 64,
    "mobilenet_v3_small": 64,
    "regnet_x_400mf": 64,
    "regnet_y_400mf": 64,
    "resnet18": 64,
    "resnext50_32x4d": 64,
    "shufflenet_v2_x0_5": 64,
    "squeezenet1_1": 64,
    "swin_t": 64,
    "swin_v2_t": 64,
    "vgg11_bn": 32,
    "vit_b_32": 224,
    "wide_resnet50_2": 64,
}


def test_no_family_is_left_out():
    def families(names):
        return {torchvision.models.get_model_builder(name).__module__ for name in names}

    assert families(ARCHITECTURES) == families(torchvision.models.list_models(torchvision.models))


@torch.no_grad()
def enliven(model):
    """Weights under which the input reaches the output. Many start at zero, or die away."""
    pool = torch.randn(2**16 + 1)
    for module in model.modules():
        if isinstance(module, (nn.Conv2d, nn.Linear)):
            weight = module.weight.view(-1)
            for piece in weight.split(len(pool)):
                piece.copy_(pool[: len(piece)])
            weight *= module.weight[0].numel() ** -0.5
            pool = pool.roll(1234)
    for name, parameter in model.named_parameters():
        if name.endswith("layer_scale"):
            parameter.fill_(0.5)
    return with_statistics(model)


@torch.no_grad()
def check(model, call, count, tolerance=1e-4):
    """`count` convolutions must reach us. Returns the fused model."""
    expected, fused = call(model), torchconv.fuse(model)
    for ours in (fused, torchconv.convert(model)):
        with torchconv.record() as calls:
            assert_same(call(ours), expected, tolerance)
        assert len(calls) == count
    return fused


def count(model, kind):
    return sum(isinstance(m, kind) and "aux" not in n.lower() for n, m in model.named_modules())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_torchvision(name, monkeypatch):
    # Drawing weights that are about to be replaced would take most of the test's time.
    for draw in ("kaiming_uniform_", "kaiming_normal_", "normal_", "trunc_normal_"):
        monkeypatch.setattr(nn.init, draw, lambda tensor, *_, **__: nn.init.constant_(tensor, 0.1))
    model = torchvision.models.get_model(name, num_classes=10)
    monkeypatch.undo()
    x = torch.randn(1, 3, *[ARCHITECTURES[name]] * 2)
    with torch.no_grad():
        assert not torch.allclose(enliven(model)(x), model(-x), rtol=0, atol=1e-6)
    fused = check(model, lambda m: m(x), count(model, nn.Conv2d))
    assert len(fusions(fused)) >= count(model, nn.Conv2d)
    # These two have norms that follow no convolution.
    assert count(fused, nn.BatchNorm2d) == 0 or name in ("densenet121", "maxvit_t")


def test_timms_same_padding_layers():
    model, x = enliven(timm.create_model("tf_mobilenetv3_small_075")), torch.randn(1, 3, 65, 64)
    fused = check(model, lambda m: m(x), count(model, nn.Conv2d))
    assert "blocks.1.1.conv_dw + blocks.1.1.bn2 + relu" in fusions(fused)
    assert "conv_stem + padding + bn1 + hardswish" in fusions(fused)
    assert_same(pickled(fused)(x), model(x), 1e-4)


def test_transformers_same_padding():
    model = MobileNetV2ConvLayer(MobileNetV2Config(), 3, 8, kernel_size=3, stride=2)
    x = torch.randn(1, 3, 9, 8)
    fused = check(enliven(model), lambda m: m(x), 1)
    assert fusions(fused) == ["convolution + padding + normalization + relu6"]


def test_wav2vec2():
    model, x = models_zoo.Wav2Vec2Front().eval(), torch.randn(1, 1000)
    fused = check(model, lambda m: m(x), 8)
    assert sum(line.endswith("conv + gelu") for line in fusions(fused)) == 6


@pytest.mark.gpu
@pytest.mark.usefixtures("no_tf32")
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "convnext_tiny"])
@torch.no_grad()
def test_fused_in_float16_is_as_accurate_as_the_original(name):
    model = enliven(torchvision.models.get_model(name)).cuda().half()
    x = torch.randn(4, 3, 64, 64, device="cuda").half()
    exact = copy.deepcopy(model).float()(x.float())
    with torchconv.record() as calls:
        ours = torchconv.fuse(model, search="heuristic", workspace_limit="1GiB")(x)
    assert len(calls) == count(model, nn.Conv2d)
    assert (ours - exact).norm() < 2 * (model(x) - exact).norm()
