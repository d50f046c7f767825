import pytest
import torch

import torchconv
from tests.reports.conftest import BYTES_PER_SECOND, FLOPS
from torchconv.reports import floor, interception, timing
from torchconv.tuning.measure import Timing


def floor_of(x, w, **keywords):
    [(task, _)] = interception.passes_of(lambda: torchconv.conv2d(x, w, **keywords))
    return floor.floor(task.problem, task.policy)


def test_counts_operations_and_only_the_bytes_that_are_needed(fixed_rates):
    least = floor_of(torch.ones(2, 3, 10, 10), torch.ones(4, 3, 1, 1), stride=2)
    assert least.arithmetic_us == pytest.approx(2 * (2 * 4 * 25) * 3 / FLOPS * 1e6)
    elements = 2 * 3 * 25 + 4 * 3 + 2 * 4 * 25
    assert least.memory_us == pytest.approx(4 * elements / BYTES_PER_SECOND * 1e6)
    assert (least.bound, least.time_us) == ("memory", least.memory_us)


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(1, 1, 1), (7, 1, 1), (6, 2, 3), (9, 4, 2)]
)
def test_leaves_out_products_with_padding(fixed_rates, size, stride, dilation):
    x, w = torch.ones(2, 3, size, size), torch.ones(4, 3, 3, 3)
    steps = {"stride": stride, "padding": dilation, "dilation": dilation}
    products = torch.conv2d(x, w, **steps).sum().item()
    assert floor_of(x, w, **steps).arithmetic_us == pytest.approx(2 * products / FLOPS * 1e6)


@pytest.fixture
def unmeasured():
    yield floor._product_rate.cache_clear(), floor._bytes_per_second.cache_clear()
    floor._product_rate.cache_clear(), floor._bytes_per_second.cache_clear()


def test_rests_on_what_the_device_does(device, unmeasured, monkeypatch):
    rates = {}

    def steady(plan, sets):
        source, weight = sets[0].factors
        result = plan.run(sets[0]).result
        if source.dim() == 1:
            rates["bytes"] = source.nbytes + result.nbytes
        else:
            rates["flops"] = 2 * result.numel() * weight.shape[1]
        return Timing(1.0, 0.0)

    monkeypatch.setattr(timing, "steady", steady)
    one = torch.ones(1, 1, 1, 1, device=device)
    least = floor_of(one, one)
    assert least.arithmetic_us == pytest.approx(2e6 / rates["flops"])
    assert least.memory_us == pytest.approx(12e6 / rates["bytes"])


def test_is_unknown_without_the_memory_to_measure_it(unmeasured, monkeypatch):
    def steady(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(timing, "steady", steady)
    assert floor_of(torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1)) is None
