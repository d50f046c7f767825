"""Converts a ResNet-50, compares it with the original, and times both."""

import copy
import time
from collections import Counter

import torch
import torchvision

import torchconv


def milliseconds(model: torch.nn.Module, images: torch.Tensor, repeats: int) -> float:
    synchronize = torch.get_device_module(images.device).synchronize
    model(images)
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        model(images)
    synchronize()
    return (time.perf_counter() - start) / repeats * 1e3


@torch.inference_mode()
def main() -> None:
    if torch.cuda.is_available():
        print(f"Running on the GPU ({torch.cuda.get_device_name()}): float16, batch 64.")
        device, dtype, batch, repeats = "cuda", torch.float16, 64, 20
    else:
        print("There is no GPU, so this runs on the CPU, through PyTorch's kernels: batch 2.")
        device, dtype, batch, repeats = "cpu", torch.float32, 2, 3

    torch.manual_seed(0)
    images = torch.randn(batch, 3, 224, 224, device=device, dtype=dtype)
    original = torchvision.models.resnet50().to(device, dtype).eval()
    converted = torchconv.convert(copy.deepcopy(original), layout="nhwc")

    # The first call runs at once, on PyTorch's plans. Before timing, wait for the fastest ones.
    converted(images)
    torchconv.finish_tuning()
    with torchconv.record() as calls:
        ours = converted(images).float()
    backends = Counter(call.backend for call in calls)
    print(f"{len(calls)} convolutions ran, by backend: {dict(backends)}")
    print(f"The first took {calls[0].algorithm} in {calls[0].layout}.")

    theirs = original(images).float()
    difference = ((ours - theirs).norm() / theirs.norm()).item()
    print(f"Relative difference from the original: {difference:.1e}")
    if not difference < 30 * torch.finfo(dtype).eps:
        raise SystemExit("That is more than rounding explains.")

    before, after = (milliseconds(model, images, repeats) for model in (original, converted))
    print(
        f"Original {before:.1f} ms, converted {after:.1f} ms: {before / after:.2f} times as fast."
    )


if __name__ == "__main__":
    main()
