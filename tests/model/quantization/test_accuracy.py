import torch

import torchconv
from tests.model.test_pretrained import fetch


def test_resnet50_keeps_its_logits_on_other_photographs():
    from examples import quantize

    fetch(quantize.WEIGHTS)
    assert set(quantize.CALIBRATION.split()).isdisjoint(quantize.TEST.split())
    with torchconv.record() as calls:
        _, measures = quantize.compare(torch.int8)
    assert [call.precision for call in calls[-53:]] == ["float32", *["int8"] * 52]
    assert measures["cosine"].min() >= 0.98
    # With one scale per tensor, the cosine passes and this is 0.6.
    assert measures["centred cosine"].min() >= 0.9
