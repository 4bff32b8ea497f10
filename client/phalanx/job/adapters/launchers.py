"""Makes `accelerate launch`, and a Trainer script with no launcher, use all of the job's nodes.

Left alone, each node would train a copy of its own, and all would write to the same output folder.
"""

import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import patching


def install(module: ModuleType) -> None:
    if not patching.is_wanted():
        return
    # A warm start has loaded that module ahead of `python -m`, which would warn of it.
    warnings.filterwarnings("ignore", "'accelerate.commands.launch' found in sys.modules")
    if "PET_NNODES" not in os.environ:  # A batch script launches its own ranks.
        if module.__name__.startswith("transformers"):
            patching.wrap(module.TrainingArguments, "__post_init__", _join_on_cpus)
    elif module.__name__.startswith("accelerate"):
        patching.wrap(module, "_validate_launch_command", _complete_flags)
    else:
        patching.wrap(module.TrainingArguments, "__post_init__", _join_ranks)


def _complete_flags(validate: Callable[[Any], Any], flags: Any) -> Any:
    """Fill in the job's size wherever the command line leaves it open.

    That overrules a configuration file.
    """
    nodes, per_node = int(os.environ["PET_NNODES"]), int(os.environ["PET_NPROC_PER_NODE"])
    if not patching.is_lone_process() or flags.num_machines not in (None, nodes):
        return validate(flags)
    if flags.num_machines is None and flags.num_processes is not None and flags.num_processes <= per_node:
        return validate(flags)  # The flags describe one machine.
    ours = {
        "num_machines": nodes,
        "num_processes": nodes * per_node,
        "machine_rank": int(os.environ["PET_NODE_RANK"]),
        "main_process_ip": os.environ["PET_MASTER_ADDR"],
        "main_process_port": int(os.environ["PET_MASTER_PORT"]),
        "rdzv_backend": "static",
    }
    vars(flags).update({name: value for name, value in ours.items() if getattr(flags, name, None) is None})
    result = validate(flags)
    if flags.num_processes > 1 and not (flags.use_deepspeed or flags.use_fsdp or flags.tpu):
        flags.multi_gpu, flags.cpu = True, False  # Only this launcher starts several processes.
        _use_cpus_if_no_gpu()
    return result


def _join_ranks(initialize: Callable[[Any], None], arguments: Any) -> None:
    if patching.is_wanted():
        nodes, per_node = int(os.environ["PET_NNODES"]), int(os.environ["PET_NPROC_PER_NODE"])
        if nodes > 1 and per_node > 1 and patching.is_lone_process() and _is_script():
            print(f"phalanx: starting the script again under torchrun, on {nodes} nodes", file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
            os.chdir(os.environ.get("PWD", "."))
            launcher = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
            os.execv(sys.executable, [*launcher, sys.executable, *sys.orig_argv[1:]])
    _join_on_cpus(initialize, arguments)


def _join_on_cpus(initialize: Callable[[Any], None], arguments: Any) -> None:
    if patching.is_wanted() and int(os.environ.get("WORLD_SIZE", 1)) > 1 and _use_cpus_if_no_gpu():
        arguments.use_cpu = True
    initialize(arguments)


def _is_script() -> bool:
    """Whether this process could be started again, and has not yet joined or made a group of its own."""
    distributed = sys.modules.get("torch.distributed")
    is_in_group = distributed is not None and distributed.is_initialized()
    return sys.argv[0] not in ("", "-") and not is_in_group and "--multiprocessing-fork" not in sys.orig_argv


def _use_cpus_if_no_gpu() -> bool:
    """Accelerate joins ranks that have no GPU, such as a testbed's, only when it is told to use CPUs."""
    has_real_devices = (
        os.environ.get("PHALANX_DEVICE_UUIDS") and "PHALANX_SIMULATED_DEVICES" not in os.environ
    )
    if not has_real_devices:
        os.environ["ACCELERATE_USE_CPU"] = "true"
    return not has_real_devices
