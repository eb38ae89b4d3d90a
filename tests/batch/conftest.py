import pytest

from launcher.client import pacing
from tests.support.jobs import mock_service, request, write_lines


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pacing, "PAUSES", (0.001,) * len(pacing.PAUSES))


@pytest.fixture
def service():
    with mock_service() as running:
        yield running


@pytest.fixture
def source(tmp_path):
    return write_lines(tmp_path / "in.jsonl", map(request, range(1, 6)))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"
