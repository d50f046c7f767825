"""Models as their libraries publish them, with random weights. Each library loads on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from benchmarks import models_zoo


class Model(NamedTuple):
    module: nn.Module
    input: tuple[int, ...]
    method: str = "forward"


def _torchvision(name: str, input: tuple[int, ...] = (64, 3, 224, 224), **keywords: Any) -> Model:
    return Model(importlib.import_module("torchvision").models.get_model(name, **keywords), input)


def _timm(name: str, batch: int = 64) -> Model:
    model = importlib.import_module("timm").create_model(name)
    return Model(model, (batch, *model.default_cfg["input_size"]))


def _transformers(name: str, input: tuple[int, ...], part: str = "", **settings: Any) -> Model:
    kind = getattr(importlib.import_module("transformers"), name)
    model = kind(kind.config_class(**settings))
    return Model(model.get_submodule(part), input)


def _diffusers(name: str, input: tuple[int, ...], method: str, **settings: Any) -> Model:
    return Model(getattr(importlib.import_module("diffusers"), name)(**settings), input, method)


def _monai(name: str, input: tuple[int, ...], **settings: Any) -> Model:
    return Model(getattr(importlib.import_module("monai.networks.nets"), name)(**settings), input)


# The predictor is judged on these, and so never fitted on them.
JUDGED: dict[str, Callable[[], Model]] = {
    "resnet50": partial(_timm, "resnet50"),
    "efficientnet_b0": partial(_timm, "efficientnet_b0", 128),
    "sdxl_vae": partial(
        _diffusers,
        "AutoencoderKL",
        (1, 4, 128, 128),
        "decode",
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    ),
    "dynunet": partial(
        _monai,
        "DynUNet",
        (2, 1, 128, 128, 128),
        spatial_dims=3,
        in_channels=1,
        out_channels=2,
        kernel_size=[3] * 6,
        strides=[1] + [2] * 5,
        upsample_kernel_size=[2] * 5,
        filters=[32, 64, 128, 256, 320, 320],
    ),
    "hifigan": partial(_transformers, "SpeechT5HifiGan", (8, 500, 80)),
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
_VOLUME: dict[str, Any] = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3}


def fitted() -> dict[str, Callable[[], Model]]:
    """The models whose layers the predictor learns from."""
    wave, volume = (1, 1, 96_000), (1, 1, 96, 96, 96)
    segmenter = partial(_torchvision, input=(1, 3, 520, 520), weights_backbone=None)
    one_layer = partial(_transformers, num_hidden_layers=1)
    return {
        **{name: partial(_timm, name) for name in _TIMM},
        **{name: partial(_torchvision, name) for name in _TORCHVISION},
        **{name: partial(_torchvision, name, (1, 3, 16, 224, 224)) for name in _VIDEO},
        "deeplabv3": partial(segmenter, "deeplabv3_mobilenet_v3_large"),
        "fcn": partial(segmenter, "fcn_resnet101"),
        "replknet": lambda: Model(models_zoo.replknet(), (1, 3, 224, 224)),
        "encodec_encoder": partial(_transformers, "EncodecModel", wave, "encoder"),
        "encodec_decoder": partial(_transformers, "EncodecModel", (1, 128, 300), "decoder"),
        "dac_encoder": partial(_transformers, "DacModel", wave, "encoder"),
        "dac_decoder": partial(_transformers, "DacModel", (1, 1024, 215), "decoder"),
        "wav2vec2": partial(one_layer, "Wav2Vec2Model", (1, 80_000)),
        "sew": partial(one_layer, "SEWModel", (1, 80_000)),
        "data2vec": partial(one_layer, "Data2VecAudioModel", (1, 80_000)),
        "conformer": partial(one_layer, "Wav2Vec2ConformerModel", (1, 80_000)),
        "mamba": partial(one_layer, "MambaModel", (1, 1536, 1024), "layers.0.mixer.conv1d"),
        "w2v_bert": partial(
            one_layer, "Wav2Vec2BertModel", (1, 600, 1024), "encoder.layers.0.conv_module"
        ),
        "parakeet": partial(one_layer, "ParakeetEncoder", (1, 400, 1024), "layers.0.conv"),
        "oobleck": partial(_diffusers, "AutoencoderOobleck", (1, 64, 32), "decode"),
        "taesd": partial(_diffusers, "AutoencoderTiny", (1, 4, 64, 64), "decode"),
        "wan_vae": partial(_diffusers, "AutoencoderKLWan", (1, 16, 2, 30, 52), "decode"),
        "cogvideox_vae": partial(
            _diffusers, "AutoencoderKLCogVideoX", (1, 16, 2, 30, 45), "decode"
        ),
        "segresnet": partial(_monai, "SegResNet", volume, init_filters=16, **_VOLUME),
        "basic_unet": partial(_monai, "BasicUNet", volume, **_VOLUME),
        "vnet": partial(_monai, "VNet", volume, **_VOLUME),
        "mednext_3": partial(_monai, "MedNeXt", volume, kernel_size=3, **_VOLUME),
        "mednext_5": partial(_monai, "MedNeXt", volume, kernel_size=5, **_VOLUME),
        "highresnet": partial(_monai, "HighResNet", volume, **_VOLUME),
    }
