"""ResNet-50 on photographs. Run it with -s for the figures in docs/quantized_models.md."""

import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

import torchconv
from tests.model.quantization.nets import FLOAT8, INT8
from tests.model.test_pretrained import fetch

CALIBRATION = "astronaut rocket immunohistochemistry hubble_deep_field grass coins brick clock"
TEST = "chelsea coffee stereo_motorcycle camera retina gravel moon text"


@pytest.fixture(scope="module")
def resnet():
    model = timm.create_model(f"hf_hub:{fetch('timm/resnet50.a1_in1k')}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))

    def photographs(names):
        from skimage import data

        arrays = (getattr(data, name)() for name in names.split())
        arrays = (array[0] if isinstance(array, tuple) else array for array in arrays)
        return torch.stack([transform(Image.fromarray(array).convert("RGB")) for array in arrays])

    with torch.no_grad():
        return model, photographs(CALIBRATION), (test := photographs(TEST)), model(test)


@pytest.mark.parametrize(("dtype", "least_centred"), [(INT8, 0.9), (FLOAT8, 0.8)])
def test_resnet50_keeps_its_logits(resnet, dtype, least_centred):
    model, calibration, test, exact = resnet
    converted = torchconv.quantized.convert(model, calibration.split(2), dtype)
    with torchconv.record() as calls:
        logits = converted(test)
    cosines = F.cosine_similarity(logits, exact)
    # These logits all lie near -10, which flatters a cosine.
    centred = F.cosine_similarity(*(t - t.mean(1, keepdim=True) for t in (logits, exact)))
    count = sum(call.precision != "float32" for call in calls)
    print(
        f"\n{dtype}, {count} layers: cosine {cosines.min():.4f} at least and {cosines.mean():.4f} "
        f"on average; centred {centred.min():.3f} and {centred.mean():.3f}; the same top class for "
        f"{(logits.argmax(1) == exact.argmax(1)).sum()}"
    )
    assert count >= 50
    assert cosines.min() >= 0.98
    assert centred.min() >= least_centred
