import pytest

from tests.support.driver import FakeDriver
from tests.support.sources import Nodes


@pytest.fixture
def nodes(tmp_path):
    yield (nodes := Nodes(tmp_path))
    nodes.close()


@pytest.fixture
def driver(tmp_path, monkeypatch):
    driver = FakeDriver(tmp_path / "driver")
    for name, value in driver.environment.items():
        monkeypatch.setenv(name, value)
    return driver
