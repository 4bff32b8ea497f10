"""Hosts on a bridge. The bridge is in our own namespace, where the client also is, and it leads nowhere else.

A host's namespace has no name. A sleeping process holds it open, so it cannot outlive the run.
"""

import contextlib
import json
import os
import subprocess
import threading
from collections import Counter
from collections.abc import Iterable, Iterator

SUBNET = "192.0.2"  # Reserved for examples.


class Network:
    def __init__(self, hosts: Iterable[str]) -> None:
        self._numbers = {host: number for number, host in enumerate(hosts, start=2)}
        self.holders: dict[str, subprocess.Popen[bytes]] = {}
        self._cuts: Counter[tuple[str, str]] = Counter()
        self._cutting = threading.Lock()
        self.packets_dropped = 0

        _run(
            ["ip", "-batch", "-"],
            "link set lo up",
            f"link add switch address {_mac(1)} type bridge",
            f"address add {SUBNET}.1/24 dev switch",
            "link set switch up",
        )
        _run(
            ["nft", "-f", "-"],
            "add table bridge chaos",
            "add chain bridge chaos cuts { type filter hook forward priority 0; }",
        )
        for host in self._numbers:
            self.plug(host)

    def address(self, host: str) -> str:
        return f"{SUBNET}.{self._numbers[host]}"

    def namespace(self, host: str) -> str:
        return os.readlink(f"/proc/{self.holders[host].pid}/ns/net")

    def enter(self, host: str) -> list[str]:
        """What to put before a command to run it on that host."""
        return ["nsenter", f"--net=/proc/{self.holders[host].pid}/ns/net"]

    def plug(self, host: str) -> None:
        """A new namespace each time, as a host that has booted remembers no connection."""
        if old := self.holders.get(host):
            old.kill()
            old.wait()
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        with holder.stdout:
            holder.stdout.readline()
        self.holders[host] = holder
        _run(
            ["ip", "-batch", "-"],
            f"link add {host} type veth peer name eth0 netns {holder.pid}",
            f"link set {host} master switch up",
        )
        _run(
            [*self.enter(host), "ip", "-batch", "-"],
            "link set lo up",
            f"address add {self.address(host)}/24 dev eth0",
            f"link set eth0 address {_mac(self._numbers[host])} up",
        )

    def unplug(self, host: str) -> None:
        _run(["ip", "link", "delete", host])

    @contextlib.contextmanager
    def partition(self, host: str, others: Iterable[str]) -> Iterator[None]:
        """Nothing passes either way, and nobody is told. Partitions may overlap."""
        cuts = [pair for other in others for pair in ((host, other), (other, host))]
        with self._cutting:
            self._cuts.update(cuts)
            self._write_rules()
        try:
            yield
        finally:
            with self._cutting:
                self._cuts.subtract(cuts)
                self._write_rules()

    def _write_rules(self) -> None:
        for entry in json.loads(_run(["nft", "--json", "list", "chain", "bridge", "chaos", "cuts"]))[
            "nftables"
        ]:
            for part in entry.get("rule", {}).get("expr", ()):
                self.packets_dropped += part.get("counter", {}).get("packets", 0)
        _run(
            ["nft", "-f", "-"],
            "flush chain bridge chaos cuts",
            *(f'add rule bridge chaos cuts iifname "{a}" oifname "{b}" counter drop' for a, b in +self._cuts),
        )


def _mac(number: int) -> str:
    return f"02:00:00:00:00:{number:02x}"


def _run(command: list[str], *lines: str) -> str:
    script = "".join(f"{line}\n" for line in lines)
    return subprocess.run(command, input=script, stdout=subprocess.PIPE, text=True, check=True).stdout
