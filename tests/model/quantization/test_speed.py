import pytest
import torch
from torch import nn

from tests.model.quantization.nets import BOUNDS, INT8, error, reasons
from torchconv.model.quantization import speed, steps
from torchconv.quantized import convert, decisions

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize(
    ("quantized_us", "kept"),
    [
        ([5, 5, 5, 5], ""),
        # Alone in 16 bits, it would cost more in quantizing than it loses now.
        ([5, 12, 5, 5], ""),
        ([5, 20, 5, 5], "1"),
        ([30, 5, 5, 5], "0"),
        # Neither is worth taking out without the other.
        ([1, 13, 13, 1], "12"),
        # Each gains, but together they do not pay for quantizing.
        ([9.5, 9.5, 9.5, 9.5], "0123"),
        ([9, 40, 5, 5], "01"),
    ],
)
def test_the_choice_counts_what_quantizing_costs(monkeypatch, quantized_us, kept):
    def seconds(step, operands):
        if step.weights.dtype is None:
            return 10e-6
        quantizing = 0 if isinstance(operands[0], steps.Quantized) else 4
        return (quantized_us[int(step.convolution.name)] + quantizing) * 1e-6

    monkeypatch.setattr(speed, "seconds", seconds)
    monkeypatch.setattr(speed, "_may_time", lambda layer: True)
    model = nn.Sequential(*(nn.Conv1d(4 + i, 5 + i, 1) for i in range(4)))
    converted = convert(model, [torch.randn(2, 4, 8)])
    assert reasons(converted) == dict.fromkeys(kept, "the model is faster that way")
    for layer, us in zip(decisions(converted), quantized_us, strict=True):
        assert layer.float_us == pytest.approx(10)
        assert round(layer.quantized_us - us, 3) in (0, 4)


@pytest.mark.gpu
def test_a_gpu_is_timed_unless_the_choice_must_repeat():
    model = nn.Sequential(nn.Conv2d(128, 128, 3), nn.ReLU()).cuda().half()
    x = torch.randn(16, 128, 34, 34).cuda().half().to(memory_format=torch.channels_last)
    converted = convert(model, [x])
    (layer,) = decisions(converted)
    assert (layer.dtype == INT8) == (layer.quantized_us <= layer.float_us)
    assert error(converted(x), model(x)) < BOUNDS[INT8]
    (layer,) = decisions(convert(model, [x], deterministic=True))
    assert (layer.dtype, layer.quantized_us) == (INT8, None)
