import pytest

from tests.job.harness import Job


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.close()
