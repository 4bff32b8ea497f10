"""The marks by which the jobs of one working directory tell each other who has written a file."""

from types import SimpleNamespace

import pytest

from phalanx_agent.supervisor.code.writers import Writers
from phalanx_common.code.store import UNKNOWN, own_store


@pytest.mark.parametrize("order", [("job 1", UNKNOWN), (UNKNOWN, "job 1")])
def test_one_jobs_doubt_does_not_hide_anothers_claim(tmp_path, monkeypatch, order):
    manifest = own_store(str(tmp_path)).write_manifest({})
    code = SimpleNamespace(manifest=str(manifest), taken_at=0.0, submitting_job=0)

    def job(number):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache-of-node-{number}"))
        places = {"workdir": str(tmp_path), "checkpoint_dir": str(tmp_path / f"phalanx-{number}")}
        launch = SimpleNamespace(command=("true",), takes_input=False, node_rank=0, **places)
        return Writers(launch, code, f"job {number}", "true", SimpleNamespace(real_path=str))

    for number, writer in enumerate(order):
        job(number).mark("results.json", writer)

    assert job(2).of("results.json") == "job 1"
