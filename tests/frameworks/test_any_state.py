"""Whatever a script keeps and however it edits that, a restart brings back the same values, shared alike."""

from importlib import import_module
from importlib.util import find_spec

import pytest

from tests.support.needs import need


@pytest.fixture
def graphs():
    need(find_spec("torch"), "torch is not installed")
    return import_module("tests.frameworks.graphs")


@pytest.mark.parametrize("kind", ["Meter", "Samples"])
def test_random_edits_come_through_three_restarts(graphs, kind):
    for seed in range(100):
        graphs.assert_restarts_change_nothing(getattr(graphs, kind), seed)
