"""The NVIDIA driver's lines in a kernel log, whatever dmesg, journalctl or /dev/kmsg put in front of them."""

import re

from phalanx_agent.health.signals import Signal, pci_address

EVIDENCE_MAX = 300

_ADDRESS = r"(?P<domain>[0-9a-f]{4,8}):(?P<bus>[0-9a-f]{2}):(?P<slot>[0-9a-f]{2})(?:\.[0-9a-f])?"
_XID = re.compile(
    rf"\b(?P<family>s?xid)\s+\((?:PCI:)?{_ADDRESS}[^)]{{0,40}}\):\s*(?P<code>[0-9]{{1,9}})\b", re.I
)
_NAMES_A_GPU = re.compile(
    rf"NVRM:\s+(?:GPU at PCI:|GPU |The NVIDIA GPU ){_ADDRESS}(?::\s*(?P<uuid>GPU-[0-9a-f-]{{36}}))?", re.I
)
_SEVERITY = re.compile(r"\b(non-?)?fatal\b", re.I)
_VERDICT = re.compile(r"\(([^()]*)\)[^()]*$")  # The first bracket is the verdict that it replaces.
_LINES_IN_A_MESSAGE = 4


class KernelLog:
    """Takes one line after another, since a few messages depend on earlier lines."""

    def __init__(self) -> None:
        self._uuids: dict[str, str] = {}
        self._last_named = ("", 0)

    def read(self, text: str, line: int) -> Signal | None:
        lowered = text.lower()
        if "xid" in lowered and (xid := _XID.search(text)):
            name = f"{xid['family'].lower()}:{int(xid['code'])}"
            return self._signal(
                _address(xid), name + _qualifier(name, text[xid.end() :]), text[xid.start() :], line
            )
        if "nvrm" in lowered and (named := _NAMES_A_GPU.search(text)):
            self._last_named = (_address(named), line)
            if named["uuid"]:
                self._uuids[_address(named)] = named["uuid"]
        device, named_at = self._last_named
        # Some drivers say this with no Xid, and over several lines.
        if device and line - named_at < _LINES_IN_A_MESSAGE and "fallen off the bus" in lowered:
            return self._signal(device, "xid:79", text, line)
        return None

    def _signal(self, device: str, name: str, evidence: str, line: int) -> Signal:
        return Signal(device, name, evidence.strip()[:EVIDENCE_MAX], line, self._uuids.get(device, ""))


def _address(match: re.Match[str]) -> str:
    return pci_address(match["domain"], match["bus"], match["slot"])


def _qualifier(name: str, message: str) -> str:
    message = re.sub(r"name=[^,]*,", "", message[:1000])  # A process may be called anything.
    if name == "xid:154":
        verdict = found[1].lower() if (found := _VERDICT.search(message)) else ""
        return ":none" if verdict == "none" else ":reboot" if "reboot" in verdict else ""
    if severity := _SEVERITY.search(message):
        return ":nonfatal" if severity[1] else ":fatal"
    return ""
