"""Architectures as their libraries publish them, each as small as its own settings make it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.published import create, create_transformer, ultralytics_tasks


class Use(NamedTuple):
    """An entry point, with the shape of an input and of one of another size."""

    call: Callable
    shape: tuple[int, ...]
    other: tuple[int, ...]


class Architecture(NamedTuple):
    build: Callable
    uses: tuple[Use, ...]


ARCHITECTURES: dict[str, Architecture] = {}


def add(name, build, *uses):
    assert name not in ARCHITECTURES
    ARCHITECTURES[name] = Architecture(build, uses)


def forward(shape, other):
    return Use(lambda model, x: model(x), shape, other)


def encode(shape, other):
    return Use(lambda model, x: model.encode(x), shape, other)


def decode(shape, other):
    return Use(lambda model, x: model.decode(x), shape, other)


IMAGES = forward((2, 3, 64, 64), (1, 3, 64, 96))


# diffusers


def diffusers(name, kind, *uses, **settings):
    add(f"diffusers_{name}", partial(create, "diffusers", kind, **settings), *uses)


def tiled(use):
    def call(model, x):
        model.enable_tiling()
        try:
            return use.call(model, x)
        finally:
            model.disable_tiling()

    return use._replace(call=call)


def denoise(shape, other, context=None):
    def call(model, x):
        text = [torch.randn(len(x), 3, context, dtype=x.dtype)] if context else []
        return model(x, torch.randint(1000, (len(x),)), *text)

    return Use(call, shape, other)


def video(frames, latent_frames, factor):
    """Enough frames for a causal model to work in chunks, and more of them at the other size."""
    short, long = 2 * factor, 3 * factor
    return (
        decode((1, 4, latent_frames[0], 2, 3), (1, 4, latent_frames[1], 3, 2)),
        encode((1, 3, frames[0], short, long), (1, 3, frames[1], long, short)),
    )


_DECODE, _ENCODE = decode((1, 4, 6, 8), (2, 4, 5, 7)), encode((1, 3, 12, 16), (2, 3, 10, 14))
_DOWN = {"down_block_types": ("DownEncoderBlock2D",) * 2, "latent_channels": 4}
_LEVELS = {**_DOWN, "up_block_types": ("UpDecoderBlock2D",) * 2, "norm_num_groups": 4}
_KL = {**_LEVELS, "block_out_channels": (8, 16), "layers_per_block": 1}
_WAN = {"base_dim": 8, "z_dim": 4, "num_res_blocks": 1}
_VIDEO = {"block_out_channels": (8, 8, 16, 16), "latent_channels": 4, "layers_per_block": 1}
_UNET = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}

# fmt: off
diffusers("kl", "AutoencoderKL", _DECODE, _ENCODE, **_KL)
diffusers(
    "flux_tiled", "AutoencoderKL", tiled(decode((1, 4, 6, 10), (1, 4, 9, 5))), _ENCODE,
    **_KL, use_quant_conv=False, use_post_quant_conv=False, sample_size=16,
)
diffusers("flux2", "AutoencoderKLFlux2", _DECODE, _ENCODE, **_KL)
diffusers(
    "asymmetric", "AsymmetricAutoencoderKL", _DECODE, _ENCODE,
    **_LEVELS, down_block_out_channels=(8, 16), up_block_out_channels=(8, 16),
)
diffusers(
    "movq", "VQModel", _DECODE, _ENCODE,
    **_LEVELS, block_out_channels=(32, 32), norm_type="spatial", num_vq_embeddings=8,
)
diffusers(
    "taesd", "AutoencoderTiny", _DECODE, _ENCODE,
    encoder_block_out_channels=(8, 8), decoder_block_out_channels=(8, 8),
    num_encoder_blocks=(1, 2), num_decoder_blocks=(2, 1),
)
_DC = {
    "latent_channels": 4, "attention_head_dim": 4,
    **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in {
        "block_types": ("ResBlock", "EfficientViTBlock"), "block_out_channels": (8, 16),
        "layers_per_block": (1, 1), "qkv_multiscales": ((), (5,)),
    }.items()},
}
diffusers(
    "dc_sana", "AutoencoderDC", _DECODE, _ENCODE,
    **_DC, upsample_block_type="interpolate", downsample_block_type="Conv",
)
diffusers(
    "dc_shuffled", "AutoencoderDC", _DECODE, _ENCODE,
    **_DC, decoder_norm_types=("batch_norm", "rms_norm"), decoder_act_fns=("relu", "silu"),
)
diffusers(
    "hunyuan_image", "AutoencoderKLHunyuanImage", _DECODE, _ENCODE,
    in_channels=3, out_channels=3, latent_channels=4, block_out_channels=(32, 64),
    layers_per_block=1, spatial_compression_ratio=2, sample_size=32,
)
diffusers(
    "svd", "AutoencoderKLTemporalDecoder",
    Use(lambda model, x: model.decode(x, num_frames=len(x)), (3, 4, 4, 6), (4, 4, 5, 3)), _ENCODE,
    **_DOWN, block_out_channels=(32, 64), layers_per_block=2,
)
diffusers("wan", "AutoencoderKLWan", *video((9, 13), (3, 4), 8), **_WAN)
diffusers(
    "wan22", "AutoencoderKLWan", *video((9, 13), (3, 4), 16),
    **_WAN, is_residual=True, patch_size=2, in_channels=12, out_channels=12,
    scale_factor_spatial=16,
)
diffusers("qwen_image", "AutoencoderKLQwenImage", *video((1, 9), (1, 3), 8), **_WAN)
diffusers(
    "cogvideox", "AutoencoderKLCogVideoX", *video((17, 25), (5, 7), 8), **_VIDEO, norm_num_groups=4,
)
diffusers(
    "hunyuan_video", "AutoencoderKLHunyuanVideo", *video((9, 21), (3, 6), 8),
    **_VIDEO, norm_num_groups=4,
)
diffusers(
    "hunyuan_video15", "AutoencoderKLHunyuanVideo15", *video((9, 13), (3, 4), 8),
    **_VIDEO, spatial_compression_ratio=8,
)
diffusers(
    "magvit", "AutoencoderKLMagvit", *video((9, 17), (3, 5), 8), **_VIDEO, norm_num_groups=4,
)
diffusers(
    "ltx", "AutoencoderKLLTXVideo", *video((9, 17), (2, 3), 8),
    latent_channels=4, block_out_channels=(8, 8, 16, 16), decoder_block_out_channels=(8, 8, 16, 16),
    layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 5, patch_size=1,
)
diffusers(
    "mochi", "AutoencoderKLMochi", *video((7, 13), (2, 3), 8),
    latent_channels=4, encoder_block_out_channels=(32,) * 4, decoder_block_out_channels=(32,) * 4,
    layers_per_block=(1,) * 5,
)
diffusers(
    "cosmos", "AutoencoderKLCosmos", *video((9, 17), (2, 3), 8),
    latent_channels=4, encoder_block_out_channels=(8, 8, 16, 16),
    decode_block_out_channels=(8, 8, 16, 16), num_layers=1,
)
diffusers(
    "oobleck", "AutoencoderOobleck", decode((1, 4, 12), (2, 4, 9)), encode((1, 2, 96), (2, 2, 72)),
    encoder_hidden_size=8, downsampling_ratios=[2, 4], channel_multiples=[1, 2],
    decoder_channels=8, decoder_input_channels=4,
)
diffusers(
    "unet1d", "UNet1DModel", denoise((2, 4, 16), (1, 4, 24)),
    in_channels=4, out_channels=4, block_out_channels=(16, 32, 64), act_fn="mish",
    down_block_types=("DownResnetBlock1D",) * 3, up_block_types=("UpResnetBlock1D",) * 2,
    mid_block_type="MidResTemporalBlock1D", out_block_type="OutConv1DBlock",
    time_embedding_type="positional", use_timestep_embedding=True,
)
diffusers(
    "ddpm", "UNet2DModel", denoise((2, 3, 8, 8), (1, 3, 12, 10)),
    **_UNET, down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
diffusers(
    "adm", "UNet2DModel", denoise((2, 3, 8, 8), (1, 3, 12, 10)),
    **_UNET, down_block_types=("ResnetDownsampleBlock2D",) * 2,
    up_block_types=("ResnetUpsampleBlock2D",) * 2, resnet_time_scale_shift="scale_shift",
)
diffusers(
    "stable_diffusion", "UNet2DConditionModel", denoise((2, 4, 8, 8), (1, 4, 9, 11), 8),
    **_UNET, down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), cross_attention_dim=8, attention_head_dim=2,
)
diffusers(
    "unet3d", "UNet3DConditionModel", denoise((1, 4, 3, 8, 8), (2, 4, 2, 6, 10), 8),
    **_UNET, down_block_types=("CrossAttnDownBlock3D", "DownBlock3D"),
    up_block_types=("UpBlock3D", "CrossAttnUpBlock3D"), cross_attention_dim=8, attention_head_dim=4,
)
# fmt: on


# MONAI


def monai(name, kind, *uses, **settings):
    add(f"monai_{name}", partial(create, "monai.networks.nets", kind, **settings), *uses)


_VOLUMES = forward((2, 1, 8, 8, 8), (1, 1, 8, 16, 12))
_DEEP_VOLUMES = forward((1, 1, 16, 16, 32), (2, 1, 16, 32, 16))
_SLICES = forward((2, 1, 32, 32), (1, 1, 32, 48))
_3D = {"spatial_dims": 3, "in_channels": 1, "out_channels": 2}
_2D = {**_3D, "spatial_dims": 2}
_THREE = {"channels": (4, 8, 16), "strides": (2, 2)}
_DYNUNET = {
    "kernel_size": [3] * 3,
    "strides": [1, 2, 2],
    "upsample_kernel_size": [2, 2],
    "filters": [4, 8, 16],
}
_CODER = (encode((1, 1, 8, 8, 8), (2, 1, 8, 4, 12)), decode((1, 4, 4, 4, 4), (2, 4, 4, 2, 6)))
_ATTENDING = {
    "channels": (8, 16),
    "num_res_blocks": 1,
    "attention_levels": (False, True),
    "norm_num_groups": 4,
}

# fmt: off
monai("unet", "UNet", _VOLUMES, **_3D, **_THREE, num_res_units=2)
monai("attention_unet", "AttentionUnet", _VOLUMES, **_3D, **_THREE)
monai("dynunet", "DynUNet", _VOLUMES, **_3D, **_DYNUNET)
monai(
    "dynunet_residual", "DynUNet", _VOLUMES,
    **_3D, **_DYNUNET, res_block=True, deep_supervision=True,
)
monai(
    "basic_unet", "BasicUNet", forward((1, 1, 32, 32, 32), (1, 1, 17, 35, 33)),
    **_3D, features=(4, 4, 8, 8, 16, 4),
)
monai("unet_plus_plus", "BasicUNetPlusPlus", _SLICES, **_2D, features=(4, 4, 8, 8, 16, 4))
monai("segresnet", "SegResNet", _VOLUMES, **_3D, blocks_down=(1, 2, 1), blocks_up=(1, 1))
monai("segresnet_ds", "SegResNetDS", _VOLUMES, **_3D, init_filters=4, blocks_down=(1, 2, 1))
monai("vnet", "VNet", _SLICES, **_2D)
monai("highresnet", "HighResNet", forward((2, 1, 12, 12), (1, 1, 9, 14)), **_2D)
monai(
    "mednext", "MedNeXt", _VOLUMES,
    **_3D, init_filters=4, kernel_size=3, blocks_down=(1, 1), blocks_bottleneck=1, blocks_up=(1, 1),
    use_residual_connection=True, global_resp_norm=True,
)
monai(
    "unetr", "UNETR", forward((1, 1, 16, 16, 32), (2, 1, 16, 16, 32)),
    **_3D, img_size=(16, 16, 32), feature_size=4, hidden_size=16, mlp_dim=16, num_heads=2,
)
monai(
    "swin_unetr", "SwinUNETR", forward((1, 1, 64, 96), (2, 1, 96, 96)),
    **_2D, feature_size=12, depths=(1, 1, 1, 1), use_v2=True,
)
monai(
    "flexible_unet", "FlexibleUNet", IMAGES,
    in_channels=3, out_channels=2, backbone="efficientnet-b0", decoder_channels=(16, 8, 8, 4, 4),
)
monai("regunet", "RegUNet", _VOLUMES, **_3D, num_channel_initial=4, depth=2)
monai("localnet", "LocalNet", _VOLUMES, **_3D, num_channel_initial=4, extract_levels=(0, 1, 2))
monai(
    "autoencoder", "AutoEncoder", _VOLUMES,
    **_3D, channels=(4, 8), strides=(2, 2), inter_channels=[8], inter_dilations=[2],
)
monai("kl", "AutoencoderKL", *_CODER, **_3D, **_ATTENDING, latent_channels=4)
monai(
    "vqvae", "VQVAE", *_CODER,
    **_3D, channels=(8,), num_res_layers=2, num_res_channels=(8,), embedding_dim=4,
    downsample_parameters=((2, 4, 1, 1),), upsample_parameters=((2, 4, 1, 1, 0),),
)
monai(
    "diffusion_unet", "DiffusionModelUNet", denoise((2, 1, 4, 8, 8), (1, 1, 6, 4, 8)),
    **_3D, **_ATTENDING,
)
monai("discriminator", "PatchDiscriminator", _SLICES, **_2D, channels=4, num_layers_d=2)
monai(
    "densenet", "DenseNet", _DEEP_VOLUMES,
    **_3D, init_features=8, growth_rate=4, block_config=(2, 3),
)
monai(
    "resnet", "ResNet", _DEEP_VOLUMES,
    block="bottleneck", layers=[1, 2, 1, 1], block_inplanes=[4, 4, 8, 8], n_input_channels=1,
    shortcut_type="A",
)
monai(
    "senet", "SENet", IMAGES,
    spatial_dims=2, in_channels=3, block="se_resnet_bottleneck", layers=(1, 1, 1, 1), groups=1,
    reduction=16, inplanes=16, downsample_kernel_size=1, num_classes=10,
)
# fmt: on


# transformers


def transformers(name, kind, *uses, **settings):
    add(f"transformers_{name}", partial(create_transformer, kind, **settings), *uses)


def _vocode(model, x):
    return model(x, noise_sequence=torch.randn(*x.shape[:2], 4, dtype=x.dtype))


_WAVES = (1, 1, 128), (2, 1, 203)
# Codes are too coarse to show a small error in the encoder, so that is called by itself as well.
_CODEC = forward(*_WAVES), Use(lambda model, x: model.encoder(x), *_WAVES)
_SEANET = {"hidden_size": 8, "num_filters": 4, "upsampling_ratios": [4, 2], "codebook_size": 16}
_ENCODEC = {**_SEANET, "codebook_dim": 8, "sampling_rate": 800, "target_bandwidths": [0.8]}
_SPECTRA = (1, 12, 8), (2, 9, 8)
_SPEECH = forward((1, 400), (2, 333))
_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_WAV2VEC = {
    **_LAYER,
    "hidden_size": 16,
    "conv_dim": (8, 8, 8),
    "conv_stride": (5, 2, 2),
    "conv_kernel": (10, 3, 2),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_STAGES = {"hidden_sizes": [16, 16, 32, 32], "depths": [1, 2, 1, 1]}
_MIT = {**_STAGES, "num_attention_heads": [1, 1, 2, 2], "decoder_hidden_size": 8}

# fmt: off
transformers("encodec", "EncodecModel", *_CODEC, **_ENCODEC)
transformers(
    "encodec_48khz", "EncodecModel", *_CODEC,
    **_ENCODEC, norm_type="time_group_norm", use_causal_conv=False, normalize=True,
)
transformers(
    "dac", "DacModel", encode(*_WAVES), decode((1, 16, 12), (2, 16, 9)),
    encoder_hidden_size=4, downsampling_ratios=[2, 4], decoder_hidden_size=16, n_codebooks=2,
    codebook_size=16,
)
transformers(
    "mimi", "MimiModel", *_CODEC,
    **_SEANET, **_LAYER, num_key_value_heads=2, head_dim=4, codebook_dim=8, num_quantizers=2,
    vector_quantization_hidden_dimension=8, upsample_groups=8,
)
transformers(
    "hifigan", "SpeechT5HifiGan", forward(*_SPECTRA),
    model_in_dim=8, upsample_initial_channel=16, upsample_rates=[4, 2],
    upsample_kernel_sizes=[8, 4], resblock_kernel_sizes=[3, 7],
    resblock_dilation_sizes=[[1, 3], [1, 3]],
)
transformers(
    "univnet", "UnivNetModel", Use(_vocode, *_SPECTRA),
    model_in_channels=4, model_hidden_channels=4, num_mel_bins=8, resblock_kernel_sizes=[3, 3],
    resblock_stride_sizes=[4, 2], resblock_dilation_sizes=[[1, 3], [1, 3]],
    kernel_predictor_num_blocks=1, kernel_predictor_hidden_channels=4,
)
transformers("wav2vec2", "Wav2Vec2Model", _SPEECH, **_WAV2VEC)
transformers(
    "conformer", "Wav2Vec2ConformerModel", _SPEECH,
    **_WAV2VEC, feat_extract_norm="layer", conv_bias=True, conv_depthwise_kernel_size=7,
)
transformers("sew", "SEWModel", _SPEECH, **_WAV2VEC)
transformers("resnet", "ResNetModel", IMAGES, **_STAGES, embedding_size=8)
transformers("regnet", "RegNetModel", IMAGES, **_STAGES, embedding_size=8, groups_width=8)
transformers("convnext", "ConvNextModel", IMAGES, **_STAGES)
transformers("convnext_v2", "ConvNextV2Model", IMAGES, **_STAGES)
transformers(
    "bit", "BitModel", IMAGES,
    **_STAGES, embedding_size=8, num_groups=2, global_padding="SAME",
    embedding_dynamic_padding=True,
)
transformers(
    "efficientnet", "EfficientNetModel", IMAGES,
    width_coefficient=0.25, depth_coefficient=0.5, hidden_dim=320,
)
transformers("mobilenet_v1", "MobileNetV1Model", IMAGES, depth_multiplier=0.25)
transformers(
    "deeplab", "MobileNetV2ForSemanticSegmentation", forward((2, 3, 33, 33), (3, 3, 40, 49)),
    depth_multiplier=0.25, output_stride=8,
)
transformers(
    "mobilevit", "MobileViTModel", IMAGES,
    hidden_sizes=[16, 16, 16], neck_hidden_sizes=[8, 8, 8, 16, 16, 16, 32],
)
transformers("poolformer", "PoolFormerModel", IMAGES, **_STAGES)
transformers("segformer", "SegformerForSemanticSegmentation", IMAGES, **_MIT)
transformers("glpn", "GLPNForDepthEstimation", IMAGES, **_MIT)
transformers(
    "upernet", "UperNetForSemanticSegmentation", forward((2, 3, 64, 64), (3, 3, 64, 96)),
    hidden_size=8, use_auxiliary_head=False,
    backbone_config={"model_type": "convnext", **_STAGES, "out_indices": [1, 2, 3, 4]},
)
transformers("focalnet", "FocalNetModel", IMAGES, embed_dim=8, depths=[1] * 4, use_layerscale=True)
transformers("cvt", "CvtModel", IMAGES, embed_dim=[8, 12, 24], depth=[1, 2, 3])
transformers("swiftformer", "SwiftFormerModel", IMAGES, depths=[2] * 4, embed_dims=[8, 8, 16, 16])
transformers(
    "swin2sr", "Swin2SRForImageSuperResolution", forward((1, 3, 8, 8), (2, 3, 12, 8)),
    embed_dim=8, depths=[2], num_heads=[2], window_size=4, upsampler="nearest+conv", upscale=4,
)
# fmt: on


# timm


def timm(name, use=IMAGES, **settings):
    settings = {"model_name": name, "num_classes": 10, **settings}
    add(f"timm_{name}", partial(create, "timm", "create_model", **settings), use)


_SHALLOW = {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32)}
_NARROW = {"depths": (1, 1, 2, 1), "dims": (16, 16, 32, 32)}

timm("resnet50d", **_SHALLOW)
timm("seresnext26d_32x4d", **_SHALLOW, cardinality=8, base_width=8)
timm("ecaresnet26t", **_SHALLOW)
timm("resnetblur18", **_SHALLOW)
timm("res2net50_26w_4s", **_SHALLOW)
timm("resnest14d", **_SHALLOW)
timm("skresnet18", **_SHALLOW)
timm("resnetv2_50x1_bit", channels=(128,) * 4)
timm("resnetv2_50d_evos", layers=(1, 1, 1, 1), channels=(256,) * 4)
timm("test_nfnet")
timm("test_byobnet")
timm("test_efficientnet")
timm("tf_efficientnet_lite0", forward((2, 3, 64, 64), (1, 3, 65, 71)))
timm("mixnet_s")
timm("mobilenetv3_small_050")
timm("mobilenetv4_conv_small_050")
timm("ghostnet_050")
timm("regnety_002")
timm("convnext_atto", **_NARROW)
timm("convnextv2_atto", **_NARROW)
timm("inception_next_atto", **_NARROW)
timm("densenet121", growth_rate=8, block_config=(2, 2, 2, 2))
timm("dla46_c")
timm("ese_vovnet19b_slim_dw")
timm("repghostnet_050")
timm("efficientvit_b0")
timm("edgenext_xx_small")
timm("starnet_s050")


# ultralytics


def _yolo(file, task, scale, folded):
    tasks = ultralytics_tasks()
    settings = tasks.yaml_model_load(f"{file}.yaml")
    settings["nc"] = 3
    if scale:
        settings |= {"scale": "n", "scales": {"n": scale}}
    model = getattr(tasks, f"{task}Model")(settings, verbose=False)
    # The longer the ranking of detections, the likelier that rounding swaps two of them.
    model.model[-1].max_det = model.model[-1].num_queries = 3
    return model.eval().fuse(verbose=False).requires_grad_() if folded else model


def ultralytics(file, task="Detection", use=IMAGES, scale=None, folded=False):
    """`scale` is the depth, the width and the most channels, for a file that has no small one."""
    name = f"ultralytics_{file.replace('-', '_')}{'_folded' * folded}"
    add(name, partial(_yolo, file, task, scale, folded), use)


_SMALL = (0.33, 0.125, 1024)

ultralytics("yolov3-tiny", scale=_SMALL)
ultralytics("yolov3-spp", scale=_SMALL)
ultralytics("yolov5n")
ultralytics("yolov6n")
ultralytics("yolov8n")
ultralytics("yolov8n-ghost")
ultralytics("yolov8n-seg", "Segmentation")
ultralytics("yolov8n-rtdetr", "RTDETRDetection")
ultralytics("yolov9t")
ultralytics("yolov10n")
ultralytics("yolo11n")
ultralytics("yolo11n", folded=True)
ultralytics("yolo11n-cls", "Classification")
ultralytics("yolo11n-pose", "Pose")
ultralytics("yolo11n-obb", "OBB")
ultralytics("yolo12n")
ultralytics("yolo26n")
ultralytics("yolo26n-sem", "SemanticSegmentation")
ultralytics("yolo26n-depth", "Depth")

# What runs without `--sweep`.
SAMPLE = (
    "diffusers_kl", "diffusers_wan", "monai_dynunet", "monai_segresnet", "transformers_dac",
    "transformers_segformer", "timm_resnet50d", "timm_test_efficientnet",
    "ultralytics_yolov3_tiny", "ultralytics_yolo11n",
)  # fmt: skip
