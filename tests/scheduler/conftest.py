import pytest

from tests.simulation.world import World


@pytest.fixture
def sim():
    """Racks r1 (n1 to n3) and r2 (n4 to n6), with 8 GPUs a node, on a virtual clock."""
    return World()
