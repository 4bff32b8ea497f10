"""`PHALANX_HOME`: where a client finds its cluster."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from phalanx.errors import AccessError, InputError, UnavailableError

FORMAT = 1
FILE_BYTES_MAX = 1 << 20


@dataclass(frozen=True, slots=True)
class Credentials:
    address: str
    token: str = field(repr=False)


def directory() -> Path:
    return Path(os.environ.get("PHALANX_HOME") or "~/.phalanx").expanduser().absolute()


def client_file(home: Path) -> Path:
    return home / "client.json"


def find(address: str | None = None, token: str | None = None) -> Credentials:
    """Arguments come first, then the environment, then the home."""
    address = address or os.environ.get("PHALANX_ADDRESS")
    token = token or os.environ.get("PHALANX_TOKEN")
    if not (address and token) and (stored := read(directory())):
        address, token = address or stored.address, token or stored.token
    if not address:
        raise UnavailableError(
            f"no cluster is set up in {directory()}; start a testbed with `phalanx up --detach`, "
            "or set PHALANX_ADDRESS and PHALANX_TOKEN"
        )
    if not token:
        raise AccessError(f"there is no token for {address}; set PHALANX_TOKEN")
    if not re.fullmatch(r"[!-~]{1,1024}", token.strip()):
        raise AccessError("the token has characters that no token has; copy it again")
    host, port = split_address(address)
    return Credentials(f"{host}:{port}", token.strip())


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})", address.strip())
    if not match or int(match[2]) > 65535:
        raise InputError(f"{address[:80]!r} is not an address; write HOST:PORT, such as 127.0.0.1:7070")
    return match[1], int(match[2])


def read(home: Path) -> Credentials | None:
    values = read_json(client_file(home))
    if values is None:
        return None
    if not all(isinstance(values.get(key), str) for key in ("address", "token")):
        raise InputError(f'{client_file(home)} must hold an "address" and a "token"; mend it or delete it')
    return Credentials(values["address"], values["token"])


def write(home: Path, credentials: Credentials) -> None:
    write_json(client_file(home), asdict(credentials))


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        with path.open("rb") as file:
            values = json.loads(file.read(FILE_BYTES_MAX))  # Given bytes, it copes with marks and UTF-16.
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check PHALANX_HOME") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); mend it or delete it") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object; mend it or delete it")
    if (written := values.get("format", FORMAT)) != FORMAT:
        raise InputError(
            f'{path} has "format": {json.dumps(written)[:40]}, and this Phalanx reads {FORMAT}; '
            "mend the file, or upgrade Phalanx"
        )
    return values


def write_json(path: Path, values: dict[str, Any]) -> None:
    fresh = path.with_name(f"{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump({"format": FORMAT, **values}, file, indent=2)
        fresh.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; check PHALANX_HOME") from error
