import pytest

from torchconv.reports import floor

FLOPS, BYTES_PER_SECOND = 1e11, 1e10


@pytest.fixture
def fixed_rates(monkeypatch):
    """A device on which 16-bit products run twice as fast as others."""
    monkeypatch.setattr(floor, "_product_rate", lambda _, p: FLOPS * 4 / min(p.dtype.itemsize, 4))
    monkeypatch.setattr(floor, "_bytes_per_second", lambda _: BYTES_PER_SECOND)
