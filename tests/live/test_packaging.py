"""What ships: the wheel, and the code generated from the `.proto` files."""

import importlib.util
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from tests.support.live import processes_with
from tests.support.needs import need

CHECKOUT = Path(__file__).parents[2]


def pip(*arguments):
    done = subprocess.run([sys.executable, "-m", "pip", *arguments], capture_output=True, text=True)
    need("NewConnectionError" not in done.stderr or done.returncode == 0, "pip cannot reach its index")
    assert done.returncode == 0, done.stderr


@pytest.mark.timeout(600)
def test_the_demo_works_from_a_wheel_in_a_fresh_venv(tmp_path):
    programs, elsewhere = tmp_path / "venv" / "bin", tmp_path / "elsewhere"
    venv.create(programs.parent, symlinks=True)
    elsewhere.mkdir()
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    pip("--python", programs / "python", "install", "--no-compile", *tmp_path.glob("*.whl"))

    done = subprocess.run(
        [programs / "phalanx", "demo"],
        cwd=elsewhere,
        env={"PATH": os.defpath, "HOME": str(elsewhere), "TMPDIR": str(elsewhere)},
        capture_output=True,
        text=True,
    )

    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "identical" in done.stdout
    assert processes_with("TMPDIR", elsewhere) == []
    assert list(elsewhere.iterdir()) == []


def test_the_generated_code_is_not_stale(tmp_path):
    """Descriptors are compared, and not text, which differs between versions of the generator."""
    need(importlib.util.find_spec("grpc_tools"), "grpcio-tools is not installed")
    sources = sorted((CHECKOUT / "proto").glob("**/*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{CHECKOUT / 'proto'}"]
    subprocess.run([*protoc, f"--descriptor_set_out={tmp_path / 'set'}", *sources], check=True)

    for fresh in FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file:
        module = fresh.name.removesuffix(".proto").replace("/", ".") + "_pb2"
        committed = FileDescriptorProto.FromString(importlib.import_module(module).DESCRIPTOR.serialized_pb)
        drop_json_names(fresh.message_type)
        assert committed == fresh, f"{fresh.name} has changed; run `make proto`"
        for service in fresh.service:
            servicer = getattr(importlib.import_module(f"{module}_grpc"), f"{service.name}Servicer")
            assert all(hasattr(servicer, method.name) for method in service.method)


def drop_json_names(messages):
    """Generated code leaves them out."""
    for message in messages:
        for field in message.field:
            field.ClearField("json_name")
        drop_json_names(message.nested_type)
