import gc

import hypothesis
import pytest

from tests.support.live import LiveCluster

# The same cases every time, however busy the machine is.
hypothesis.settings.register_profile(
    "repeatable", deadline=None, derandomize=True, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("repeatable")


@pytest.fixture
def start_cluster(tmp_path):
    """Starts a testbed of the test's own, for a test that breaks it."""
    started = []

    def start(**layout):
        started.append(cluster := LiveCluster(tmp_path / f"cluster{len(started)}"))
        cluster.up(**layout)
        return cluster

    yield start
    for cluster in started:
        cluster.close()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Four nodes of 8 in two racks, shared by a module's tests, which must leave it idle and healthy."""
    shared = LiveCluster(tmp_path_factory.mktemp("cluster"))
    try:
        # A busy test machine must not make a healthy node miss its probe, and so take a job's blame.
        shared.up(nodes=4, scheduler_settings=("probe=3s", "patience_min=20s"))
        yield shared
    finally:
        shared.close()


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on every test's id, and bytes may hold the time, as gzip's header does."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_finish():
    """The simulations make many objects, and each full collection would look through every test as well."""
    gc.freeze()
    gc.set_threshold(20_000)
