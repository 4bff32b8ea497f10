"""`keep` round a hand-written loop, on one rank."""

import pytest

from tests.frameworks.attempts import Job, Server, assert_stops_change_nothing


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), "phalanx.job.torch")
    yield server
    server.close()


@pytest.mark.parametrize("arguments", [[], ["--endless"]])
@pytest.mark.parametrize("every", [4, 7])
def test_stops_change_no_weight_whether_in_an_epoch_or_at_its_end(server, tmp_path, arguments, every):
    assert_stops_change_nothing(server, tmp_path, "keep_script.py", *arguments, every=every)


def test_a_second_model_is_refused_and_not_given_the_weights_of_the_first(server, tmp_path):
    (tmp_path / "folds.py").write_text("""import torch
from phalanx.job.torch import keep
first = torch.nn.Linear(1, 1)
for model in (first, torch.nn.Sequential(first), torch.nn.Linear(1, 1)):
    keep(model=model, optimizer=torch.optim.SGD(model.parameters()))
    print("kept it")""")

    attempt = Job(server, tmp_path, tmp_path / "folds.py").attempt()

    assert attempt.said("kept") == ["it"] * 2 and "a job of its own" in attempt.output
