"""Models as their libraries publish them, with random weights. Each library loads on first use."""

from __future__ import annotations

import importlib
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

Shape = tuple[int, ...]


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    input: Shape
    method: str = "forward"


def create(library: str, kind: str, /, **settings: Any) -> Any:
    return getattr(importlib.import_module(library), kind)(**settings)


def create_transformer(kind: str, part: str = "", /, **settings: Any) -> nn.Module:
    model = getattr(importlib.import_module("transformers"), kind)
    return model(model.config_class(**settings)).get_submodule(part)


def ultralytics_tasks() -> Any:
    """On import it would look for a network, write its settings, and replace `torch.save`."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, YOLO_OFFLINE="1", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=folder),
        mock.patch.object(torch, "save", torch.save),
        torch._tensor_str.printoptions(),
    ):
        return importlib.import_module("ultralytics.nn.tasks")


def torchvision(name: str, input: Shape = (64, 3, 224, 224), **settings: Any) -> Model:
    return Model(partial(create, "torchvision.models", "get_model", name=name, **settings), input)


def _timm(name: str, input: Shape = (64, 3, 224, 224)) -> Model:
    return Model(partial(create, "timm", "create_model", model_name=name), input)


def _transformers(name: str, input: Shape, part: str = "", **settings: Any) -> Model:
    return Model(partial(create_transformer, name, part, **settings), input)


def _decoder(name: str, input: Shape, **settings: Any) -> Model:
    return Model(partial(create, "diffusers", name, **settings), input, "decode")


def _monai(name: str, input: Shape, **settings: Any) -> Model:
    return Model(partial(create, "monai.networks.nets", name, **settings), input)


def _yolo(folded: bool) -> nn.Module:
    with torch.device("cpu"):
        model = ultralytics_tasks().DetectionModel("yolo11n.yaml", verbose=False)
        if folded:
            # Without the statistics of real activations, it would leave only biases to check.
            torch.optim.swa_utils.update_bn([torch.randn(1, 3, 640, 640)], model)
            model.eval().fuse(verbose=False)
    return model.to(torch.get_default_device())


_VOLUME: dict[str, Any] = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3}
_SANA_BLOCKS = ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3

RESNET50 = _timm("resnet50")
EFFICIENTNET_B0 = _timm("efficientnet_b0", (128, 3, 224, 224))
REGNETY_032 = _timm("regnety_032")
SDXL_VAE = _decoder(
    "AutoencoderKL",
    (1, 4, 128, 128),
    block_out_channels=(128, 256, 512, 512),
    down_block_types=("DownEncoderBlock2D",) * 4,
    up_block_types=("UpDecoderBlock2D",) * 4,
    layers_per_block=2,
)
DC_AE = _decoder(
    "AutoencoderDC",
    (1, 32, 32, 32),
    encoder_block_types=_SANA_BLOCKS,
    decoder_block_types=_SANA_BLOCKS,
    downsample_block_type="Conv",
    upsample_block_type="interpolate",
)
WAN_VAE = _decoder("AutoencoderKLWan", (1, 16, 3, 60, 104))
COGVIDEOX_VAE = _decoder("AutoencoderKLCogVideoX", (1, 16, 5, 40, 60))
DYNUNET = _monai(
    "DynUNet",
    (2, 1, 128, 128, 128),
    spatial_dims=3,
    in_channels=1,
    out_channels=2,
    kernel_size=[3] * 6,
    strides=[1] + [2] * 5,
    upsample_kernel_size=[2] * 5,
    filters=[32, 64, 128, 256, 320, 320],
)
SEGRESNET = _monai(
    "SegResNet", (1, 4, 128, 128, 128), init_filters=16, in_channels=4, out_channels=3
)
BASIC_UNET = _monai("BasicUNet", (4, 1, 96, 96, 96), **_VOLUME)
YOLO11N = Model(partial(_yolo, folded=False), (16, 3, 640, 640))
YOLO11N_FOLDED = Model(partial(_yolo, folded=True), (1, 3, 640, 640))
DAC = _transformers("DacModel", (1, 1024, 860))._replace(method="decode")
ENCODEC = _transformers("EncodecModel", (8, 128, 750), "decoder")
HIFIGAN = _transformers("SpeechT5HifiGan", (8, 500, 80))

# The predictor is judged on these, and so never fitted on them.
JUDGED = {
    "resnet50": RESNET50,
    "efficientnet_b0": EFFICIENTNET_B0,
    "sdxl_vae": SDXL_VAE,
    "dynunet": DYNUNET,
    "hifigan": HIFIGAN,
}

_TIMM = (
    "convnextv2_tiny", "convnext_base", "mobilenetv4_conv_medium", "mobilenetv3_large_100",
    "mobilenetv2_120d", "efficientnetv2_rw_t", "mixnet_m", "regnety_016", "regnetx_004",
    "inception_next_tiny", "repvgg_b1g4", "res2next50", "focalnet_tiny_lrf", "fastvit_t12",
    "efficientvit_b1", "convmixer_1536_20", "hrnet_w18_small_v2", "ghostnet_100",
    "vit_base_patch32_224", "vit_large_patch14_224", "pvt_v2_b1", "inception_v3", "xception41",
    "cspdarknet53", "seresnext26d_32x4d", "nfnet_l0", "edgenext_small", "resnet26d", "dla34",
    "rexnet_100", "vovnet39a",
)  # fmt: skip
_TORCHVISION = ["alexnet", "vgg11", "squeezenet1_1", "shufflenet_v2_x1_0", "resnext101_64x4d"]
_VIDEO = ["r2plus1d_18", "r3d_18", "s3d"]


def _replknet_layers() -> nn.Module:
    """One of each of RepLKNet-31B's convolutions. No library has filters as large."""

    def conv(inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> Any:
        return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)

    layers = [conv(3, 128, 3, 2), conv(128, 128, 3, 1, 128)]
    for width, large in ((128, 31), (256, 29), (512, 27), (1024, 13)):
        layers += [conv(max(width // 2, 128), width), conv(width, width, 3, 2, width)]
        layers += [conv(width, width), *(conv(width, width, n, 1, width) for n in (large, 5))]
        layers += [conv(width, 4 * width), conv(4 * width, width)]
    return nn.Sequential(*layers)


def fitted() -> dict[str, Model]:
    """The models whose layers the predictor learns from."""
    wave, volume = (1, 1, 96_000), (1, 1, 96, 96, 96)
    segmenter = partial(torchvision, input=(1, 3, 520, 520), weights_backbone=None)
    one_layer = partial(_transformers, num_hidden_layers=1)
    settings = importlib.import_module("timm").get_pretrained_cfg
    return {
        **{name: _timm(name, (1, *settings(name).input_size)) for name in _TIMM},
        **{name: torchvision(name) for name in _TORCHVISION},
        **{name: torchvision(name, (1, 3, 16, 224, 224)) for name in _VIDEO},
        "deeplabv3": segmenter("deeplabv3_mobilenet_v3_large"),
        "fcn": segmenter("fcn_resnet101"),
        "replknet": Model(_replknet_layers, (1, 3, 224, 224)),
        "encodec_encoder": _transformers("EncodecModel", wave, "encoder"),
        "encodec_decoder": ENCODEC._replace(input=(1, 128, 300)),
        "dac_encoder": _transformers("DacModel", wave, "encoder"),
        "dac_decoder": DAC._replace(input=(1, 1024, 215)),
        "wav2vec2": one_layer("Wav2Vec2Model", (1, 80_000)),
        "sew": one_layer("SEWModel", (1, 80_000)),
        "data2vec": one_layer("Data2VecAudioModel", (1, 80_000)),
        "conformer": one_layer("Wav2Vec2ConformerModel", (1, 80_000)),
        "mamba": one_layer("MambaModel", (1, 1536, 1024), "layers.0.mixer.conv1d"),
        "w2v_bert": one_layer("Wav2Vec2BertModel", (1, 600, 1024), "encoder.layers.0.conv_module"),
        "parakeet": one_layer("ParakeetEncoder", (1, 400, 1024), "layers.0.conv"),
        "oobleck": _decoder("AutoencoderOobleck", (1, 64, 32)),
        "taesd": _decoder("AutoencoderTiny", (1, 4, 64, 64)),
        "wan_vae": WAN_VAE._replace(input=(1, 16, 2, 30, 52)),
        "cogvideox_vae": COGVIDEOX_VAE._replace(input=(1, 16, 2, 30, 45)),
        "segresnet": _monai("SegResNet", volume, init_filters=16, **_VOLUME),
        "basic_unet": BASIC_UNET,
        "vnet": _monai("VNet", volume, **_VOLUME),
        "mednext_3": _monai("MedNeXt", volume, kernel_size=3, **_VOLUME),
        "mednext_5": _monai("MedNeXt", volume, kernel_size=5, **_VOLUME),
        "highresnet": _monai("HighResNet", volume, **_VOLUME),
    }
