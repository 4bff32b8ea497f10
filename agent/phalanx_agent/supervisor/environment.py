"""The variables that a rank gets: the submitter's, torchrun's and Phalanx's own."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from phalanx.job import fence
from phalanx_agent.supervisor import accounts, records
from phalanx_common.inputs import hostlist
from phalanx_proto.protocol import Launch
from phalanx_slurm.steps.job import FILE_NAME, FILE_VARIABLE

IN_SESSION = "PHALANX_IN_SESSION"  # What a visitor runs or writes is not the job's doing.

# Frameworks take these to mean that a launcher has started one process for each device.
_OF_A_WORKER = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_", "ROLE_")
# Scripts take these to mean that the former are set too.
_OF_A_WORLD = ("RANK", "WORLD_SIZE")
_OF_TORCHRUN = (*_OF_A_WORKER, *_OF_A_WORLD, "GROUP_", "NODE_RANK", "MASTER_", "PET_")
# These name programs and libraries of the host, which a container does not have.
_OF_THE_HOST = ("LD_", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_", "CUDA_HOME", "SHELL", "SSL_CERT_", "BASH_ENV")


def for_rank(
    task: records.Task,
    launch: Launch,
    account: accounts.Account | None,
    mailbox: Path,
    local_rank: int,
    resume_from: str,
    *,
    has_fence: bool = False,
) -> dict[str, str]:
    task_id, procs = task.assignment.id, launch.procs_per_node
    rank, world_size = launch.node_rank * procs + local_rank, launch.nodes * procs
    is_simulated = "PHALANX_SIMULATED_STATE" in task.device_env  # Such nodes share one machine's cores.
    defaults: dict[str, object] = {
        **accounts.base_environment(account),
        "PYTHONUNBUFFERED": 1,  # Or a crash would take the last lines with it.
        "PYTHONFAULTHANDLER": 1,  # It is how the stacks of a hung job are taken.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        **({"OMP_NUM_THREADS": 1} if procs > 1 or is_simulated else {}),
        "PET_NPROC_PER_NODE": len(launch.devices) or 1,
        # PyTorch would keep compiled code in TMPDIR, which does not outlive the attempt.
        **(
            {"TORCHINDUCTOR_CACHE_DIR": f"{launch.checkpoint_dir}/{fence.PRIVATE}/torch-cache"}
            if has_fence
            else {}
        ),
    }
    ours: dict[str, object] = {
        **(account.variables if account else {}),
        **(
            {"TMPDIR": task.scratch.tmpdir}
            if task.scratch.tmpdir and "TMPDIR" not in launch.given_env
            else {}
        ),
        "PHALANX_TMPDIR": task.scratch.tmpdir,
        "PWD": launch.workdir,
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": procs,
        "GROUP_RANK": launch.node_rank,
        "NODE_RANK": launch.node_rank,
        "GROUP_WORLD_SIZE": launch.nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": launch.master_address,
        "MASTER_PORT": launch.master_port,
        "TORCHELASTIC_RUN_ID": task_id.job_id,
        "TORCHELASTIC_RESTART_COUNT": task_id.attempt - 1,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "PET_NNODES": launch.nodes,
        "PET_NODE_RANK": launch.node_rank,
        "PET_MASTER_ADDR": launch.master_address,
        "PET_MASTER_PORT": launch.master_port,
        "PHALANX_CLUSTER_ID": task.cluster_id,
        "PHALANX_JOB_ID": task_id.job_id,
        "PHALANX_ATTEMPT": task_id.attempt,
        "PHALANX_OWNER": launch.owner,
        "PHALANX_NODE": task.node,
        "PHALANX_CHECKPOINT_DIR": launch.checkpoint_dir,
        "PHALANX_SAVE_PORT": launch.master_port + 1,
        "PHALANX_REPORTS": mailbox / records.REPORTS,
        "PHALANX_NOTICES": mailbox / records.NOTICES,
        "PHALANX_NODELIST": launch.node_list,
        "PHALANX_HOSTFILE": mailbox / records.HOSTFILE,
        "PHALANX_DEVICE_UUIDS": ",".join(launch.devices),
        **({"PHALANX_SAVE_KEY": _derived(launch, "save port")} if launch.secret else {}),
        **({"PHALANX_KEEPER": keeper_name(task, launch)} if launch.secret else {}),
        **({"PHALANX_HAS_KEEPERS": 1} if launch.has_keepers else {}),
        **({"PHALANX_RESUME_FROM": resume_from} if resume_from else {}),
    }
    if launch.is_workstation:
        misleading = _OF_A_WORKER + (_OF_A_WORLD if launch.nodes == 1 else ())
        ours = {name: value for name, value in ours.items() if not name.startswith(misleading)}
    if launch.batch:  # It must look as it would under Slurm, where the script sets torchrun's variables.
        ours = {name: value for name, value in ours.items() if not name.startswith(_OF_TORCHRUN)}
        ours["PHALANX_SAVE_PORT"] = launch.master_port  # The step daemons have the other.
        ours["PATH"] = (
            f"{task.programs}{os.pathsep}{launch.env.get('PATH', defaults.get('PATH', os.defpath))}"
        )
        del defaults["PET_NPROC_PER_NODE"]
    if launch.batch or launch.mpi:
        ours[FILE_VARIABLE] = mailbox / FILE_NAME
    if launch.adapters and task.adapters:
        ours["PYTHONPATH"] = os.pathsep.join(filter(None, [task.adapters, launch.env.get("PYTHONPATH")]))
        ours["PHALANX_ADAPTERS"] = task.adapters  # phalanx-adapters.pth reads this.
    env = {name: str(value) for name, value in (defaults | launch.env | ours).items()}
    env.pop("PHALANX_TOKEN", None)
    return env


def in_container(launch: Launch, image_env: dict[str, str]) -> Launch:
    """The image's variables go before those that the submitter merely had, but not before those they gave."""
    passed_on = {name: value for name, value in launch.env.items() if not name.startswith(_OF_THE_HOST)}
    given = {name: launch.env[name] for name in launch.given_env if name in launch.env}
    return replace(launch, env=passed_on | image_env | given)


def keeper_name(task: records.Task, launch: Launch) -> str:
    """Name the socket of the job's keeper on this node. Nobody else can know the name before it is taken."""
    return f"phalanx-keeper-{_derived(launch, task.node)}"


def _derived(launch: Launch, purpose: str) -> str:
    return hashlib.sha256(f"{launch.secret} {purpose}".encode()).hexdigest()[:24]


def host_file(launch: Launch) -> str:
    """List the nodes as Open MPI and DeepSpeed read them."""
    slots = max(len(launch.devices), launch.procs_per_node)
    names = hostlist.expand(launch.node_list) if launch.node_list else []
    return "".join(f"{name} slots={slots}\n" for name in names)
