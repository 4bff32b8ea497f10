"""The public surface, read off the product: a line for each thing that a user's program may rely on.

A line says all that must stay the same about its thing, so any change to that shows as a line gone.
"""

import dataclasses
import enum
import inspect
import re
import typing
import urllib.request

import typer.main
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

import phalanx
import phalanx.job
from phalanx import spec
from phalanx_agent import node as agent_node
from phalanx_agent.health import record as health_record
from phalanx_agent.settings import Settings as AgentSettings
from phalanx_agent.supervisor import records as task_records
from phalanx_common.inputs.settings import keys
from phalanx_proto.v1 import agents_pb2, scheduler_pb2, types_pb2, workload_pb2
from phalanx_scheduler.cost import learning
from phalanx_scheduler.model import access, attempts, jobs, ledger, messages, nodes
from phalanx_scheduler.model.settings import Settings as SchedulerSettings
from phalanx_tools import endpoints
from phalanx_tools.cli import main


def api():
    """By number as well as by name. Which file holds a message matters to those who import its code."""
    for module in (types_pb2, workload_pb2, scheduler_pb2, agents_pb2):
        yield from in_proto_file(FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))


def in_proto_file(file):
    stem = file.name.rpartition("/")[2].removesuffix(".proto")
    yield f"{stem}: package {file.package}"
    for service in file.service:
        for rpc in service.method:
            sent = "stream " * rpc.client_streaming + _short(rpc.input_type)
            got = "stream " * rpc.server_streaming + _short(rpc.output_type)
            yield f"{stem}: rpc {service.name}.{rpc.name}({sent}) {got}"
    yield from _types(f"{stem}: ", file.message_type, file.enum_type)


def _types(prefix, messages, enums):
    for kind in enums:
        yield from (f"{prefix}{kind.name}.{each.name} = {each.number}" for each in kind.value)
    for message in messages:
        for field in message.field:
            kind = _short(field.type_name) or FieldDescriptorProto.Type.Name(field.type)[5:].lower()
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind = f"{kind} in {message.oneof_decl[field.oneof_index].name}"
            yield f"{prefix}{message.name}.{field.name} = {field.number} {kind}"
        yield from _types(f"{prefix}{message.name}.", message.nested_type, message.enum_type)


def _short(type_name):
    return type_name.removeprefix(".phalanx.v1").removeprefix(".")


def command_tree(command=None, name="phalanx"):
    """Every command that is not hidden, by its whole name."""
    command = command or typer.main.get_command(main._app([]))
    found = {name: command}
    for word, each in getattr(command, "commands", {}).items():
        found |= command_tree(each, f"{name} {word}")
    return found


def commands():
    for name, command in command_tree().items():
        yield name
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for place, each in enumerate(arguments, 1):
            yield f"{name} ARGUMENT{place}" + "..." * (each.nargs == -1)
        for each in command.params:
            if each not in arguments and not each.hidden:
                yield from (f"{name} {flag}" + " VALUE" * (not each.is_flag) for flag in each.opts)
                yield from (f"{name} {flag}" for flag in each.secondary_opts)


def python():
    """The fields of what the client returns are those that `--json` prints."""
    seen = set()
    for module in (phalanx, phalanx.job):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            yield from _members(name, getattr(module, name), seen)


def _members(name, thing, seen):
    if thing in seen:
        return
    seen.add(thing)
    if not inspect.isclass(thing):
        yield from _parameters(name, thing)
    elif issubclass(thing, Exception):
        yield from (f"{name} is a {each.__name__}" for each in thing.__mro__[1:-3])
    elif dataclasses.is_dataclass(thing) or issubclass(thing, tuple):
        for field, hint in typing.get_type_hints(thing).items():
            yield f"{name}.{field}"
            for part in _records_in(hint):
                yield from _members(part.__name__, part, seen)
    else:
        yield from _parameters(name, thing)
        for method, function in inspect.getmembers(thing, inspect.isfunction):
            if not method.startswith("_"):
                yield f"{name}.{method}"
                yield from _parameters(f"{name}.{method}", function)


def _parameters(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters, 1):
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        order = f"{place}: " if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else ""
        yield f"{name}({order}{stars}{each.name}{'=' * (each.default is not each.empty)})"


def _records_in(hint):
    if typing.get_args(hint):
        return [record for each in typing.get_args(hint) for record in _records_in(each)]
    return [hint] if dataclasses.is_dataclass(hint) or hasattr(hint, "_fields") else []


def settings():
    """And the keys of a job file."""
    yield from (f"job {key}" for key in spec.KEYS)
    yield from _settings("scheduler ", SchedulerSettings)
    yield from _settings("agent ", AgentSettings)


def _settings(prefix, kind):
    hints = typing.get_type_hints(kind)
    for key, field in zip(keys(kind), dataclasses.fields(kind), strict=True):
        yield prefix + key
        for section in _records_in(hints[field.name]):
            yield from _settings(f"{prefix}{key}.", section)


STORED = {
    "submissions": jobs.Submission,
    "jobs": jobs.JobStatus,
    "attempts": attempts.Attempt,
    "nodes": nodes.Node,
    "windows": nodes.Window,
    "uses": ledger.FairShareUsage,
    "corrections": learning.Correction,
    "tokens": access.Token,
    "audit": access.AuditEntry,
    "messages": messages.Message,
    "task.json": task_records.Task,
    "status.json": task_records.Status,
    "identity": agent_node.Identity,
    "health.json": health_record.Record,
}


def stored():
    """A record's field names and enum values are its stored format. Unknown keys are ignored when it is read,
    so renaming a field would silently reset it in every user's state."""
    seen = set()
    for place, kind in STORED.items():
        yield from _stored(place, kind, seen)


def _stored(place, hint, seen):
    if typing.get_args(hint):
        for each in typing.get_args(hint):
            yield from _stored(place, each, seen)
    elif inspect.isclass(hint) and hint not in seen:
        seen.add(hint)
        if issubclass(hint, enum.Enum):
            yield from (f"{place} = {each.value}" for each in hint)
        elif _records_in(hint):
            for field, kind in typing.get_type_hints(hint).items():
                yield f"{place}.{field}"
                yield from _stored(f"{place}.{field}", kind, seen)


def metrics(bed):
    for part in ("scheduler", "gpu01"):
        url = endpoints.read(bed.directory / part)["metrics_url"]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as page:
            yield from re.findall(r"^# TYPE (phalanx_\w+(?<!_created) \w+)$", page.read().decode(), re.M)
