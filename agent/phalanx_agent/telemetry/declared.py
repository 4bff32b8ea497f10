"""Accelerators that the agent knows of only from its settings."""

import os

from phalanx_agent.health.signals import Signal
from phalanx_agent.telemetry.hardware import Hardware
from phalanx_agent.telemetry.settings import Devices
from phalanx_agent.telemetry.source import Sample, Source, SourceError


class Declared(Hardware):
    def __init__(self, devices: Devices) -> None:
        super().__init__()
        self.accelerator = devices.accelerator.upper()
        self.ids = devices.all_ids()
        self._variable = devices.visibility_variable()
        if devices.files:
            self.sources.append(DeviceFiles(dict(zip(self.ids, devices.files, strict=True))))

    def environment(self, devices: tuple[str, ...]) -> dict[str, str]:
        return {self._variable: ",".join(devices)}


class DeviceFiles(Source):
    name = "device-files"

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def sample(self) -> Sample:
        lost = []
        for device, path in self._files.items():
            try:
                os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                lost.append(Signal(device, "device-lost", f"{path} does not exist"))
            except OSError as error:
                raise SourceError(f"{path} cannot be looked at: {error.strerror}") from None
        return Sample(conditions=tuple(lost))
