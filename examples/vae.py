"""Fuses a diffusers VAE, shows what was fused, and compares its decoding with the original's."""

import time

import torch
from diffusers import AutoencoderKL

import torchconv


def milliseconds(vae: AutoencoderKL, latents: torch.Tensor, repeats: int = 5) -> float:
    synchronize = torch.get_device_module(latents.device).synchronize
    for _ in range(2):
        vae.decode(latents)
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        vae.decode(latents)
    synchronize()
    return (time.perf_counter() - start) / repeats * 1e3


@torch.no_grad()
def main() -> None:
    widths: tuple[int, ...]
    if torch.cuda.is_available():
        print(f"Running on the GPU ({torch.cuda.get_device_name()}): SDXL's VAE, 1024 pixels.")
        device, dtype, widths, size = "cuda", torch.bfloat16, (128, 256, 512, 512), 128
    else:
        print("There is no GPU, so this runs on the CPU, through PyTorch's kernels: a tiny VAE.")
        device, dtype, widths, size = "cpu", torch.float32, (32, 64), 8

    # The weights are random. For real ones, use `AutoencoderKL.from_pretrained`.
    torch.manual_seed(0)
    vae = AutoencoderKL(
        block_out_channels=widths,
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        layers_per_block=2,
    )
    vae.to(device).type(dtype).eval()
    latents = torch.randn(1, 4, size, size, device=device, dtype=dtype)

    fused = torchconv.fuse(vae)

    # The first call runs at once, on PyTorch's plans. Before timing, wait for the fastest ones.
    fused.decode(latents)
    torchconv.finish_tuning()
    print(fused.decoder.extra_repr())  # Printing the whole copy lists its layers too.

    ours, theirs = (model.decode(latents).sample.float() for model in (fused, vae))
    difference = ((ours - theirs).norm() / theirs.norm()).item()
    print(f"Relative difference from the original: {difference:.1e}")
    if not difference < 30 * torch.finfo(dtype).eps:
        raise SystemExit("That is more than rounding explains.")

    before, after = (milliseconds(model, latents) for model in (vae, fused))
    print(f"Original {before:.1f} ms, fused {after:.1f} ms: {before / after:.2f} times as fast.")


if __name__ == "__main__":
    main()
