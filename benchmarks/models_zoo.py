"""The models of the model benchmark. None has dropout, so that every run can be checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import published
from benchmarks.published import Model, Shape

_INFERS, _TRAINS = ("inference",), ("training",)
_INFERS_COMPILED, _TRAINS_COMPILED = (
    (*_INFERS, "compiled_inference"),
    (*_TRAINS, "compiled_training"),
)
_DECODES = (*_INFERS_COMPILED, "float32_inference")
_EVERY_ROW = (*_INFERS_COMPILED, "batch_1", *_TRAINS_COMPILED)


def _forward(model: Any, x: Tensor) -> Tensor:
    return model(x)


@dataclass(frozen=True)
class Entry:
    model: Model
    tiny: Shape  # the input of a dry run
    rows: tuple[str, ...] = _INFERS
    dtype: torch.dtype | None = None  # None: float16, and bfloat16 under autocast
    call: Callable[[Any, Tensor], Tensor] = _forward
    cuda_graphs: bool = False  # for `fuse`


def _decode(model: Any, x: Tensor) -> Tensor:
    return model.decode(x)[0]


def _in_windows(model: Any, x: Tensor) -> Any:
    from monai.inferers import sliding_window_inference

    return sliding_window_inference(x, [2 * size // 3 for size in x.shape[2:]], 2, model)


def _detections(model: Any, x: Tensor) -> Tensor:
    return model(x)[0]


def _heads(model: Any, x: Tensor) -> Tensor:
    found = model(x)
    return torch.cat([found["boxes"], found["scores"]], 1)


class Wav2Vec2Front(nn.Module):
    """wav2vec2-base up to its transformer."""

    def __init__(self) -> None:
        from transformers.models.wav2vec2 import modeling_wav2vec2 as parts

        super().__init__()
        config = parts.Wav2Vec2Config()
        self.encoder = parts.Wav2Vec2FeatureEncoder(config)
        self.encoder._requires_grad = False  # Or it asks for the gradient of the waveform.
        self.projection = parts.Wav2Vec2FeatureProjection(config)
        self.position = parts.Wav2Vec2PositionalConvEmbedding(config)

    def forward(self, waveform: Tensor) -> Tensor:
        features, _ = self.projection(self.encoder(waveform).transpose(1, 2))
        return features + self.position(features)


def _resnet50() -> nn.Module:
    model = published.torchvision("resnet50").build()
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            # As training leaves them. At 1, rounding swamps the gradients that are checked.
            nn.init.constant_(parameter, 0.2)
    return model


_HALF, _BFLOAT, _IMAGES = torch.float16, torch.bfloat16, (4, 3, 64, 64)

# Each group has means of its own.
GROUPS = {
    "headline": {
        "sdxl_vae": Entry(published.SDXL_VAE, (1, 4, 2, 2), _DECODES, _BFLOAT, _decode),
        "wan_vae": Entry(published.WAN_VAE, (1, 16, 2, 2, 2), _DECODES, _BFLOAT, _decode),
        "dynunet_windows": Entry(
            published.DYNUNET._replace(input=(1, 1, 192, 192, 192)),
            (1, 1, 48, 48, 96),
            (*_INFERS, "float32_inference"),
            call=_in_windows,
        ),
        "dynunet": Entry(
            published.DYNUNET, (1, 1, 64, 64, 64), (*_TRAINS_COMPILED, "float32_training"), _HALF
        ),
        "segresnet": Entry(published.SEGRESNET, (1, 4, 16, 16, 16), _TRAINS, _HALF),
        "yolo11n_batch_1": Entry(
            published.YOLO11N_FOLDED, (1, 3, 64, 64), call=_detections, cuda_graphs=True
        ),
        "yolo11n": Entry(published.YOLO11N, _IMAGES, _TRAINS, call=_heads),
        "dac": Entry(published.DAC, (1, 1024, 2), _INFERS_COMPILED, call=_decode),
        "efficientnet_b0": Entry(published.EFFICIENTNET_B0, _IMAGES, _TRAINS),
        "timm_resnet50": Entry(published.RESNET50, _IMAGES, _TRAINS_COMPILED),
    },
    "others": {
        "dc_ae": Entry(published.DC_AE, (1, 32, 1, 2), dtype=_BFLOAT, call=_decode),
        "cogvideox_vae": Entry(
            published.COGVIDEOX_VAE, (1, 16, 5, 2, 2), dtype=_BFLOAT, call=_decode
        ),
        "basic_unet": Entry(published.BASIC_UNET, (1, 1, 16, 16, 32)),
        "encodec": Entry(published.ENCODEC, (1, 128, 8)),
        "hifigan": Entry(published.HIFIGAN, (1, 8, 80)),
        "regnety_032": Entry(published.REGNETY_032, _IMAGES),
    },
    "common": {
        "resnet50": Entry(Model(_resnet50, (64, 3, 224, 224)), _IMAGES, _EVERY_ROW),
        "convnext_tiny": Entry(
            published.torchvision("convnext_tiny", stochastic_depth_prob=0.0, layer_scale=0.2),
            _IMAGES,
            _EVERY_ROW,
        ),
        "mobilenet_v2": Entry(
            published.torchvision("mobilenet_v2", dropout=0.0), _IMAGES, _EVERY_ROW
        ),
        "wav2vec2": Entry(Model(Wav2Vec2Front, (16, 160_000)), (2, 2000), _EVERY_ROW),
    },
}
MODELS = {name: entry for group in GROUPS.values() for name, entry in group.items()}
