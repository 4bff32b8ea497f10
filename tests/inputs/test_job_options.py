"""The table of job options agrees with all that is declared apart from it, and both sides keep its limits."""

import dataclasses
import subprocess
import sys

import pytest
import typer.main

from phalanx import changes, spec
from phalanx_common import job_options, job_parsers
from phalanx_common.errors import InputError
from phalanx_common.inputs.yamlfile import read_mapping
from phalanx_common.job_options import BY_FIELD, OPTIONS, Change, Kind, Option
from phalanx_proto.convert import from_message
from phalanx_proto.v1 import types_pb2
from phalanx_scheduler.core.handlers import resubmission
from phalanx_scheduler.model.checks import spec_problem
from phalanx_scheduler.model.jobs import JobSpec
from phalanx_tools.cli import main

# The client works these out for itself, or the scheduler sets them in a copy of a job.
FIELDS_WITHOUT_AN_OPTION = {"umask", "resubmits", "checkpoint_ids", "batch", "takes_input"}

# Each has a key, a value at its limit and one just beyond, and that one as the scheduler would get it.
EDGES = [
    ("name", "n" * 256, "n" * 257, None),
    ("nodes", 100_000, 100_001, None),
    ("node_multiple", 100_000, 100_001, None),
    ("gpus_per_node", 1024, 1025, None),
    ("gpus", 800_000, 800_001, None),
    ("slice", "999x2", "1000x2", None),
    ("procs_per_node", 1024, 1025, None),
    ("cpus_per_node", 65_536, 65_537, None),
    ("memory_per_node", "1024T", "1025T", 1025 << 40),
    ("time", "3653d", "3654d", 3654 * 86_400),
    ("time", "1ms", "0s", 0.0),
    ("segment", 100_000, 100_001, None),
    ("nodelist", "n[1-100000]", "n[0-100000]", ("n",) * 100_001),
    ("exclude", "n[1-100000]", "n[0-100000]", ("n",) * 100_001),
    ("spares", 0, -1, None),
    ("objective", "cost", "speed", None),
    ("deadline", "3653d", "2199-01-01", 3654 * 86_400),
    ("budget", 1e15, 2e15, None),
    ("data", [f"d{n}" for n in range(64)], [f"d{n}" for n in range(65)], None),
    ("priority", -1_000_000, -1_000_001, None),
    ("team", "a b", "a\nb", None),
    ("after_ok", list(range(1, 1001)), list(range(1, 1002)), None),
    ("after_any", list(range(1, 1001)), list(range(1, 1002)), None),
    ("array", "0-9999", list(range(10_001)), None),
    ("notify", "all", "never", ("never",)),
    ("notify_to", "ada@example.org", "ada@example.org\nBcc: x", None),
    ("workdir", "/d" * 1500, "/d" * 1501, None),
    ("output", "/d" * 1500, "/d" * 1501, None),
    ("checkpoint_dir", "/a b", "/a\nb", None),
    ("checkpoint_interval", "1ms", "0s", 0.0),
    ("retries", 10_000, 10_001, None),
    ("grace", "0s", "-1s", -1.0),
    ("hang_timeout", "never", "-1s", -1.0),
    ("step_pattern", "(" + "s" * 254 + ")", "(" + "s" * 255 + ")", None),
    ("save_signal", "sighup", "KILL", None),
]


def received(**keys):
    return from_message(JobSpec, spec.build(spec.read({"command": ["true"], **keys})))


def flags_of(command):
    return typer.main.get_command(main._app([command])).commands[command].params


def test_the_table_the_proto_file_and_the_stored_record_have_the_same_fields():
    declared = {
        "OPTIONS in job_options.py": BY_FIELD.keys() | FIELDS_WITHOUT_AN_OPTION,
        "JobSpec in types.proto": set(types_pb2.JobSpec.DESCRIPTOR.fields_by_name),
        "JobSpec in model/jobs.py": {field.name for field in dataclasses.fields(JobSpec)},
    }
    every_field = set().union(*declared.values())

    missing = [f"{where} lacks {name}" for where, has in declared.items() for name in every_field - has]

    assert not missing, "; ".join(sorted(missing))


def test_no_two_options_set_the_same_field():
    assert sorted(BY_FIELD) == sorted(field for option in OPTIONS.values() for field in option.fields)


def test_every_kind_of_value_has_a_parser():
    assert all(map(callable, job_parsers.parsers(Option(kind.name, kind) for kind in Kind).values()))


def test_resubmission_handles_every_option_that_only_a_copy_may_change():
    only_in_a_copy = {option.field for option in OPTIONS.values() if option.change is Change.IN_A_COPY}

    assert only_in_a_copy == set(resubmission.DEPENDENCIES)


@pytest.mark.parametrize(("key", "allowed", "refused", "sent"), EDGES, ids=[edge[0] for edge in EDGES])
def test_the_client_and_the_scheduler_draw_the_same_line(key, allowed, refused, sent):
    others = {"nodes": 100_000} if key == "node_multiple" else {}
    job = received(**{key: allowed}, **others)
    beyond = dataclasses.replace(job, **{OPTIONS[key].field: refused if sent is None else sent})

    assert spec_problem(job) is None
    assert spec_problem(beyond).startswith(f"{key} m")
    with pytest.raises(InputError, match=f"^{key}: "):
        received(**{key: refused})
    with pytest.raises(InputError, match=f"^{OPTIONS[key].flag}: "):
        spec.check_flags({key: refused})


def test_the_cap_on_an_array_has_one_limit_however_it_is_given():
    assert spec_problem(received(array="0-9%100000")) is None
    assert "array_running must" in spec_problem(JobSpec(("true",), "/", array_running=100_001))
    with pytest.raises(InputError, match="must be from 0 to 100,000"):
        received(array="0-9%100001")
    with pytest.raises(InputError, match="array_running: must be from 0 to 100,000"):
        changes.build(None, {"array_running": 100_001})


def test_a_value_beyond_its_limit_is_refused_with_its_line(tmp_path):
    (tmp_path / "job.yaml").write_text("name: x\nGPUs-per-node: 2000\n")

    with pytest.raises(
        InputError, match=r"job\.yaml, line 2: GPUs-per-node: must be from 0 to 1,024, not 2,000"
    ):
        spec.from_file(read_mapping(tmp_path / "job.yaml"), tmp_path)


def test_a_job_that_is_too_large_to_submit_can_still_be_read_for_a_plan():
    assert spec.read({"gpus": 1_000_000}) == {"gpus": 1_000_000}


@pytest.mark.parametrize("command", ["submit", "run", "update", "resubmit"])
def test_the_help_of_every_flag_is_in_sentences(command):
    for flag in flags_of(command):
        if flag.param_type_name == "option":
            assert flag.help[0].isupper() and flag.help.endswith("."), flag.name


def test_the_help_of_update_names_what_a_running_job_can_change():
    command = typer.main.get_command(main._app(["update"])).commands["update"]

    assert "only --name, --time, --deadline, --budget and --priority can change" in command.help
    assert job_options.changeable_fields(Change.WHILE_RUNNING) == {
        *("name", "time_limit_s", "deadline_s", "budget", "priority")
    }


def test_listing_jobs_loads_no_parser():
    code = "import sys, phalanx.client, phalanx_tools.cli.main as m; m._app(['jobs']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout

    assert {"phalanx_common.job_parsers", "phalanx_common.inputs.fields"}.isdisjoint(loaded.split())
