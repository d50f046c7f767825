"""Quantizes a pretrained ResNet-50, and compares it with float32 on other photographs."""

import argparse
from typing import Any

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from skimage import data

import torchconv

WEIGHTS = "timm/resnet50.a1_in1k"
CALIBRATION = "astronaut rocket immunohistochemistry hubble_deep_field grass coins brick clock"
TEST = "chelsea coffee stereo_motorcycle camera retina gravel moon text"


def photographs(names: str, model: torch.nn.Module) -> torch.Tensor:
    """Some that come with scikit-image, prepared as the model expects."""
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    found = (getattr(data, name)() for name in names.split())
    arrays = (array[0] if isinstance(array, tuple) else array for array in found)
    return torch.stack([transform(Image.fromarray(array).convert("RGB")) for array in arrays])


@torch.no_grad()
def compare(dtype: torch.dtype, swap: bool = False) -> tuple[Any, dict[str, torch.Tensor]]:
    """What was decided, and some measures of each test photograph's logits."""
    model = timm.create_model(f"hf_hub:{WEIGHTS}", pretrained=True).eval()
    sets = (TEST, CALIBRATION) if swap else (CALIBRATION, TEST)
    calibration, test = (photographs(names, model) for names in sets)

    quantized = torchconv.quantized.convert(model, calibration.split(2), dtype, search="heuristic")

    ours, exact = quantized(test), model(test)
    # This model's logits all lie near -10, which flatters their plain cosine.
    centred = (logits - logits.mean(1, keepdim=True) for logits in (ours, exact))
    return torchconv.quantized.decisions(quantized), {
        "cosine": F.cosine_similarity(ours, exact),
        "centred cosine": F.cosine_similarity(*centred),
        "same top class": (ours.argmax(1) == exact.argmax(1)).float(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.quantize", description=__doc__)
    parser.add_argument("--dtype", choices=["int8", "float8_e4m3fn"], default="int8")
    parser.add_argument("--swap", action="store_true", help="exchange the two sets of photographs")
    arguments = parser.parse_args()
    decisions, measures = compare(getattr(torch, arguments.dtype), arguments.swap)
    print(decisions)
    for name, values in measures.items():
        print(f"{name}: least {values.min():.4f}, mean {values.mean():.4f}")


if __name__ == "__main__":
    main()
