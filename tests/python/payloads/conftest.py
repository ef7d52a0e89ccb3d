import pytest
import torch


@pytest.fixture(autouse=True)
def daemon(monkeypatch, tmp_path):
    """Payloads need none, so there is none."""
    monkeypatch.setenv("GRADD_SOCKET", str(tmp_path / "absent.sock"))


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
