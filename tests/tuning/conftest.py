import pytest

from tests.tuning.fake import FakeBackend
from torchconv.backends.protocol import Effort
from torchconv.tuning import measure, survey


@pytest.fixture
def backend(monkeypatch):
    fake = FakeBackend()
    fake.add("likely", Effort.HEURISTIC, 3e-3)
    fake.add("fast", Effort.QUICK, 2e-3)
    fake.add("fastest", Effort.EXHAUSTIVE, 1e-3)
    monkeypatch.setattr(survey, "BACKENDS", [fake])
    monkeypatch.setattr(measure, "time_plan", fake.time_plan)
    return fake


@pytest.fixture
def cache_folder(monkeypatch, tmp_path):
    """Switches the automatic cache on, in an empty folder."""
    monkeypatch.delenv("TORCHCONV_CACHE", raising=False)
    monkeypatch.setenv("TORCHCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
