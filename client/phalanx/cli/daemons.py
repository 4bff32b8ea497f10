"""`scheduler` and `agent`: flags in, and a daemon in the foreground until SIGTERM or Ctrl-C."""

import contextlib
import functools
import ipaddress
import os
import re
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from phalanx import home
from phalanx.errors import InputError, PhalanxError

if TYPE_CHECKING:
    from phalanx_agent.node import Config
    from phalanx_agent.telemetry.hardware import Hardware
    from phalanx_proto.protocol import Switch

StateDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="On a local disk. The default is in PHALANX_HOME.")
]
Metrics = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="For Prometheus. Port 0 picks one, and keeps it.")
]
SettingsFile = Annotated[Path | None, typer.Option("--settings", metavar="FILE", help="Settings, in YAML.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting.")]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Allow a network other than loopback, unencrypted.")
]


def scheduler(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 picks one, and keeps it.")
    ] = "127.0.0.1:0",
    insecure: Insecure = False,
    metrics: Metrics = "127.0.0.1:0",
    state_dir: StateDir = None,
    settings_file: SettingsFile = None,
    overrides: Overrides = None,
) -> None:
    """Run the scheduler.

    It issues admin.token and node.token in its state directory. If PHALANX_HOME names no cluster yet, it
    will name this one. SIGHUP or `phalanx reload` reads the settings again.
    """
    from phalanx import endpoints
    from phalanx.cli import hosting
    from phalanx.inputs import settings
    from phalanx_proto.broker import BrokerError
    from phalanx_scheduler.model.settings import Settings
    from phalanx_scheduler.server import daemon
    from phalanx_scheduler.server.auth import Role, token_file
    from phalanx_scheduler.store.sqlite import StoreError

    read_settings = functools.partial(settings.load, Settings, settings_file, overrides or [])
    read_settings()
    _require_loopback(listen, insecure)
    directory = (state_dir or home.directory() / "scheduler").absolute()
    last = endpoints.read(directory) or {}

    with endpoints.choose(listen, last.get("port")) as (host, port):

        def on_ready(serving: daemon.Serving) -> None:
            address = f"{'127.0.0.1' if host in ('0.0.0.0', '[::]') else host}:{serving.port}"
            ours = home.Credentials(address, token_file(directory, Role.ADMIN).read_text().strip())
            if (home.read(home.directory()) or ours).token == ours.token:
                home.write(home.directory(), ours)
            hosting.serve_metrics(serving.metrics, metrics, directory, address=address, port=serving.port)

        hosting.run(
            daemon.serve(directory, f"{host}:{port}", read_settings, on_ready),
            (StoreError, daemon.ListenError, BrokerError),
        )


def agent(
    scheduler: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The default is the cluster in PHALANX_HOME.")
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A copy of node.token. The default is PHALANX_TOKEN.")
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="The default is the host's name.")] = None,
    location: Annotated[
        str, typer.Option(metavar="LEVEL=NAME,...", help="Its switches from the top down: pod=p1,rack=r3.")
    ] = "",
    address: Annotated[
        str | None, typer.Option(metavar="HOST", help="For other nodes. The default faces the scheduler.")
    ] = None,
    simulate: Annotated[
        str | None, typer.Option(metavar="COUNTxNAME", help="Pose as a server with simulated GPUs: 8xH100.")
    ] = None,
    pose_as: Annotated[str | None, typer.Option(hidden=True)] = None,  # Another name for simulated devices.
    insecure: Insecure = False,
    metrics: Metrics = "127.0.0.1:0",
    state_dir: StateDir = None,
    settings_file: SettingsFile = None,
    overrides: Overrides = None,
) -> None:
    """Run a node's agent. It offers the NVIDIA GPUs that it finds, or else just CPUs.

    Jobs run as the agent's own account, and go on running when the agent is stopped.
    """
    from phalanx.cli import hosting
    from phalanx.inputs import settings, textfile
    from phalanx_agent import daemon, link, node
    from phalanx_agent.health.rules import Rules
    from phalanx_agent.settings import Settings
    from phalanx_proto.broker import BrokerError

    loaded = settings.load(Settings, settings_file, overrides or [])
    rules = Rules(Path(loaded.rules).expanduser() if loaded.rules else None)
    credentials = home.find(
        scheduler, textfile.read_text(token_file, limit_bytes=4096) if token_file else None
    )
    _require_loopback(credentials.address, insecure)
    name = name or socket.gethostname().partition(".")[0]
    if not re.fullmatch(r"[A-Za-z0-9][\w.:-]*", name):
        raise InputError(f"{name[:80]!r} cannot name a node; give --name with letters, digits and _.:-")
    directory = (state_dir or home.directory() / "agents" / name).resolve()
    config = node.Config(
        name=name,
        scheduler=credentials.address,
        token=credentials.token,
        address=address or _address_facing(credentials.address),
        path=_read_location(location),
        directory=directory,
        settings=loaded,
    )
    os.environ.pop("PHALANX_TOKEN", None)
    hosting.configure_logs()
    serving = daemon.serve(
        config,
        _hardware(config, simulate, pose_as),
        rules,
        lambda registry: hosting.serve_metrics(registry, metrics, directory),
    )
    hosting.run(serving, (node.StateError, link.RefusedError, BrokerError))


def _hardware(config: "Config", simulate: str | None, pose_as: str | None) -> "Hardware":
    from phalanx_agent.telemetry import discovery
    from phalanx_agent.telemetry.simulated.server import Simulated

    settings = config.settings
    if not simulate:
        return discovery.discover(settings.sources, config.directory)
    hardware = Simulated(
        config.name, *read_simulation(simulate), config.directory, settings.simulated_cooling
    )
    hardware.accelerator = hardware.accelerator and (pose_as or hardware.accelerator)
    discovery.equip_simulated(hardware, settings.sources)
    return hardware


def read_simulation(text: str) -> tuple[str, int]:
    from phalanx_agent.telemetry.simulated.physics import MODELS

    match = re.fullmatch(r"([0-9]{1,4})x(.+)", text, re.IGNORECASE)
    if not match or int(match[1]) > 256:
        raise InputError(f"cannot simulate {text[:80]!r}; write up to 256 and a name, such as 8xH100")
    if match[2].upper() not in MODELS:
        raise InputError(f"cannot simulate a {match[2][:80]!r}; choose from {', '.join(MODELS)}")
    return match[2].upper(), int(match[1])


def _read_location(text: str) -> "tuple[Switch, ...]":
    from phalanx_proto.protocol import Switch

    pairs = [part.strip().partition("=") for part in re.split("[,/]", text) if part.strip()]
    if not all(level and name for level, _, name in pairs):
        raise InputError(f"--location {text[:80]!r} must be LEVEL=NAME pairs, such as pod=p1,rack=r3")
    return tuple(Switch(level.lower(), name) for level, _, name in pairs)


def _require_loopback(address: str, insecure: bool) -> None:
    host = home.split_address(address)[0]
    with contextlib.suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback:
            return
    if not insecure:
        raise InputError(
            f"{address} is not on loopback, and Phalanx does not encrypt: tokens and jobs would cross the "
            "network in the clear; add --insecure if you trust that network"
        )


def _address_facing(scheduler: str) -> str:
    host, port = home.split_address(scheduler)
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # Sends nothing: it only asks the routing table.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise PhalanxError(
            f"cannot find a way to {host}: {error.strerror}; check it, or give --address"
        ) from None
