import pytest
from emulation import emulate


@pytest.fixture
def emulated(monkeypatch):
    return emulate(monkeypatch)
