import pytest
import torch


@pytest.fixture(autouse=True)
def daemon(monkeypatch, tmp_path):
    """Payloads need none, so there is none."""
    monkeypatch.setenv("GRADD_SOCKET", str(tmp_path / "absent.sock"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
