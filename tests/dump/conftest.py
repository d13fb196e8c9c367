import pytest
from support import fake_backend


@pytest.fixture
def fake_engine(monkeypatch):
    fake_backend.use_in_commands(monkeypatch)
