"""What a real node has, and which sources watch it.

The inventory comes from the settings, or else from NVML, or else from dcgm-exporter. Xids come from one
source alone, because a second report of one, seconds later, would strike the job that had recovered from it:
the kernel log if it can be read, or else NVML, or else the exporter.
"""

import os
from collections import Counter
from pathlib import Path

import structlog

from phalanx_agent.telemetry import links
from phalanx_agent.telemetry.checks import CheckScript
from phalanx_agent.telemetry.declared import Declared
from phalanx_agent.telemetry.hardware import Hardware
from phalanx_agent.telemetry.host import Directory, Memory
from phalanx_agent.telemetry.infiniband import InfiniBand
from phalanx_agent.telemetry.inventory import FoundGpu
from phalanx_agent.telemetry.kmsg import Kmsg
from phalanx_agent.telemetry.log_file import LogFile
from phalanx_agent.telemetry.nvml import Nvml
from phalanx_agent.telemetry.nvml_link import NoLibraryError
from phalanx_agent.telemetry.settings import INFINIBAND, KMSG, NVIDIA_SMI, Sources
from phalanx_agent.telemetry.source import Source, SourceError

log = structlog.get_logger()


def discover(settings: Sources, state_dir: Path) -> Hardware:
    """Blocks for a minute or so if the driver hangs."""
    hardware = Declared(settings.devices) if settings.devices else Hardware()
    kernel_log, has_xids = _kernel_log(settings.kernel_log)
    has_nvml = False
    if settings.devices:
        hardware.links = links.saved(settings.links, hardware.ids, hardware.ids)
    elif settings.nvml:
        nvml = Nvml(settings.nvml_timeout_s, with_xids=not has_xids)
        if has_nvml := _adopt_nvml(hardware, settings, nvml):
            has_xids = has_xids or nvml.tells_xids
    if settings.dcgm_url:
        _adopt_exporter(hardware, settings, settings.dcgm_url, with_xids=not has_xids)
    if kernel_log and (has_nvml or settings.dcgm_url or settings.kernel_log != KMSG):
        hardware.sources.append(kernel_log)
    elif kernel_log:
        kernel_log.close()
    if settings.infiniband and os.path.isdir(settings.infiniband):
        hardware.sources.append(InfiniBand(settings.infiniband))
    elif settings.infiniband and settings.infiniband != INFINIBAND:
        log.warning("infiniband-absent", path=settings.infiniband, remedy="check sources.infiniband")
    hardware.sources += map(Directory, dict.fromkeys([str(state_dir), *settings.paths]))
    hardware.sources += [Memory(), *configured(settings)]
    return hardware


def equip_simulated(hardware: Hardware, settings: Sources) -> None:
    """With what the settings give a simulated node too."""
    hardware.sources += configured(settings)
    hardware.links = links.saved(settings.links, hardware.ids, hardware.ids)


def configured(settings: Sources) -> list[Source]:
    """The sources that a simulated node runs too."""
    return [CheckScript(check) for check in settings.checks]


def _kernel_log(path: str | None) -> tuple[Source | None, bool]:
    """The source, and whether it can be read now."""
    if not path:
        return None, False
    if path != KMSG:
        return LogFile(path), os.path.isfile(path) and os.access(path, os.R_OK)
    try:
        return Kmsg(path), True
    except OSError:  # As is usual in a container, or without CAP_SYSLOG.
        return None, False


def _adopt_nvml(hardware: Hardware, settings: Sources, nvml: Nvml) -> bool:
    try:
        gpus = nvml.find()
    except SourceError as error:
        gpus = []
        if not isinstance(error, NoLibraryError):
            log.warning("nvml-unusable", error=str(error), remedy="check the driver, and restart the agent")
    if not (gpus or nvml.unopened):
        nvml.release()
        return False
    nvml.ids = _offer(hardware, settings, gpus)
    hardware.sources.append(nvml)
    return True


def _adopt_exporter(hardware: Hardware, settings: Sources, url: str, *, with_xids: bool) -> None:
    from phalanx_agent.telemetry.exporter import Exporter  # Its imports take memory that most nodes can keep.

    exporter = Exporter(url, settings.dcgm_every_s, settings.dcgm_timeout_s, with_xids=with_xids)
    if not hardware.ids:
        try:
            exporter.vital = bool(_offer(hardware, settings, exporter.find()))
        except SourceError as error:
            log.warning("dcgm-unusable", error=str(error), remedy="start the exporter before the agent")
    if not settings.devices:
        exporter.ids = hardware.ids
    hardware.sources.append(exporter)


def _offer(hardware: Hardware, settings: Sources, gpus: list[FoundGpu]) -> tuple[str, ...]:
    """A node has one kind of accelerator, so a display card beside the others is left out."""
    if not gpus:
        return ()
    models = Counter(gpu.model for gpu in gpus if gpu.model)  # A sick GPU may not tell its model.
    hardware.accelerator = models.most_common(1)[0][0] if models else "GPU"
    offered = [gpu for gpu in gpus if gpu.model in (hardware.accelerator, "")]
    if len(models) > 1:
        log.warning("gpus-of-several-models", found=dict(models), offered=hardware.accelerator)
    hardware.ids = tuple(gpu.uuid for gpu in offered)
    hardware.aliases = {gpu.address: gpu.uuid for gpu in offered if gpu.address}
    if settings.links == NVIDIA_SMI:
        hardware.links = links.measured(hardware.ids)
    else:  # nvidia-smi numbers GPUs by their PCI addresses, and an exporter may list them otherwise.
        present = sorted(gpus, key=lambda gpu: gpu.address) if all(gpu.address for gpu in gpus) else gpus
        hardware.links = links.saved(settings.links, hardware.ids, [gpu.uuid for gpu in present])
    return hardware.ids
