"""The options of `sbatch`, `salloc` and `srun`, each of which is honoured, warned of or refused."""

import sys
from collections.abc import Mapping

from phalanx_common.errors import InputError
from phalanx_slurm.options import Table, count, memory_mib

_NOT_PINNED = "Phalanx pins a job to its CPUs, but not its tasks within them"
_COMPACT = "Phalanx always places a job as compactly as it can"
# These change nothing that a job may rely on. Each is accepted with a warning.
_NO_EFFECT = {
    **dict.fromkeys(
        ("hint", "cpu-bind", "mem-bind", "accel-bind", "gres-flags", "threads-per-core"), _NOT_PINNED
    ),
    **dict.fromkeys(
        ("ntasks-per-core", "ntasks-per-socket", "sockets-per-node", "cores-per-socket"), _NOT_PINNED
    ),
    **dict.fromkeys(("switches", "contiguous"), _COMPACT),
    "gpu-bind": "only --gpus-per-task gives a task GPUs of its own",
    "container-name": "steps with the same image and mounts share a container",
    "no-container-mount-home": "your home is mounted, but its Python packages are not used",
    "time-min": "the job gets all of its --time",
    "propagate": "a job gets the node's limits",
    "get-user-env": "a job gets your present environment",
    "oversubscribe": "jobs never share CPUs or GPUs",
}
# These describe an allocation, so a step in one that exists can do nothing with them.
_OF_AN_ALLOCATION = (
    *("partition", "account", "qos", "constraint", "dependency", "begin", "nice", "hold", "signal"),
    *("mail-type", "mail-user", "cpus-per-gpu"),
)
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
# Within each group, an option from a later source takes the place of the others.
_RIVALS = (_MEMORY, ("requeue", "no-requeue"), ("gres", "gpus-per-node"))
_REFUSED = {
    "reservation": "leave it out, as a job may use its team's reserved nodes without naming them",
    **dict.fromkeys(("container", "image"), "use --container-image"),
    "container-remap-root": "a container runs as your own account",
    "container-entrypoint": "give the image's entry point as the command",
    "container-save": "build images with Podman",
    "module": "use `module load` in the script",
    "licenses": "Phalanx does not count licences, so limit such jobs with an array's %N",
    "deadline": "use --time, or `phalanx submit --deadline`",
    "tmp": "choose nodes that have the space with --partition or --constraint",
    "no-kill": "a job that loses a node restarts whole, on healthy ones",
    "multi-prog": "choose the program by $SLURM_PROCID in a script",
    "ntasks-per-gpu": "use --ntasks-per-node",
    "export-file": "use --export, or source the file in the script",
    "nodefile": "use --nodelist",
    "clusters": "choose the cluster with PHALANX_HOME",
    "x11": "use `phalanx forward` for programs that serve a page",
}
_SHARED = """
    nodes=/N ntasks=/n ntasks-per-node|tasks-per-node= cpus-per-task=/c gres= gpus=/G gpus-per-node=
    gpus-per-task= cpus-per-gpu= mem= mem-per-cpu= mem-per-gpu= time=/t job-name=/J partition=/p account=/A
    qos=/q constraint=/C nodelist=/w exclude=/x exclusive? overcommit/O oversubscribe/s chdir=/D
    dependency=/d begin=/b nice? hold/H signal= mail-type= mail-user= comment= wckey= distribution=/m quiet/Q
    verbose/v help/h auto-resume? hint= cpu-bind= mem-bind= accel-bind= gres-flags= threads-per-core=
    ntasks-per-core= ntasks-per-socket= sockets-per-node= cores-per-socket= switches= contiguous gpu-bind=
    time-min= propagate? get-user-env? reservation= container= container-image= container-mounts= image=
    module= licenses=/L deadline= tmp= no-kill?/k multi-prog ntasks-per-gpu= export-file= nodefile=/F
    clusters=/M x11? container-remap-root container-entrypoint container-save= container-name=
    container-writable container-mount-home no-container-mount-home no-container-remap-root
    no-container-entrypoint
"""
_STREAMS = " output=/o error=/e input=/i open-mode= export= "
_OWN = {
    "sbatch": _STREAMS
    + "array=/a requeue no-requeue wait/W parsable wrap= test-only wait-all-nodes= kill-on-invalid-dep=",
    "salloc": " immediate?/I",
    "srun": _STREAMS
    + "label/l unbuffered/u pty overlap exact whole kill-on-bad-exit?/K wait=/W jobid= mpi? relative=/r"
    " immediate?/I preserve-env/E external-launcher container-workdir= container-env=",
}
# Each variable that stands for an option is named as the option is, but for these.
_VARIABLES = {"TIMELIMIT": "time", "ARRAY_INX": "array", "MEM_PER_NODE": "mem"}
_FROM_VARIABLES = """
    account constraint cpus-per-gpu distribution exclusive gpus gpus-per-node gpus-per-task gres
    job-name mem-per-cpu mem-per-gpu overcommit partition qos reservation signal wckey
"""
_OF_SBATCH = " error export input no-requeue open-mode output requeue wait"


def table(command: str) -> Table:
    return Table(command, _SHARED + _OWN[command], _REFUSED)


def from_environment(options: Table) -> dict[str, str]:
    """Read the variables of `sbatch` or `salloc`."""
    is_batch = options.command == "sbatch"
    names = {
        name.upper().replace("-", "_"): name for name in (_FROM_VARIABLES + _OF_SBATCH * is_batch).split()
    }
    names |= {variable: name for variable, name in _VARIABLES.items() if is_batch or name != "array"}
    return options.from_environment(
        {f"{options.command.upper()}_{each}": name for each, name in names.items()}
    )


def merged(*sources: Mapping[str, str]) -> dict[str, str]:
    """Combine sets of options, of which a later one wins."""
    options: dict[str, str] = {}
    for source in sources:
        for group in _RIVALS:
            if source.keys() & group:
                options = {name: value for name, value in options.items() if name not in group}
        options |= source
    if switches := [name for name in options if name in ("requeue", "no-requeue")][:-1]:
        del options[switches[0]]
    return options


def check(options: Mapping[str, str]) -> None:
    """Refuse bad values before anything starts, for a job and for a step alike."""
    if options.get("open-mode", "append") not in ("append", "truncate"):
        raise InputError("--open-mode must be append or truncate")
    if options.get("kill-on-invalid-dep", "yes").lower() != "yes":
        raise InputError("--kill-on-invalid-dep=no is not supported; a job that can never start is cancelled")
    if options.get("distribution", "block").split(":")[0].split(",")[0] not in ("block", "cyclic", "*"):
        raise InputError("--distribution supports only block and cyclic")
    if len(options.keys() & _MEMORY) > 1:
        raise InputError("--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive; keep one")
    for name in options.keys() & ("wait", "kill-on-bad-exit", "immediate"):
        if options[name]:
            count(options, name, 0, least=0)
    for name in ("output", "error", "input", "chdir"):
        if options.get(name) == "":
            raise InputError(f"--{name} needs a value")


def warn(command: str, text: str) -> None:
    print(f"{command}: warning: {text}", file=sys.stderr, flush=True)


def warn_of_no_effect(command: str, options: Mapping[str, str]) -> None:
    for name, value in options.items():
        if name in _NO_EFFECT and value.lower() not in ("none", "no", "quiet"):
            warn(command, f"--{name} has no effect, as {_NO_EFFECT[name]}")


def warn_of_no_effect_on_step(options: Mapping[str, str]) -> None:
    for name in options:
        if name in _OF_AN_ALLOCATION:
            warn("srun", f"--{name} has no effect on a step; give it to sbatch or salloc")
        elif name in _MEMORY and memory_mib(options, name):
            warn("srun", f"--{name} has no effect on a step, as steps share the job's memory")
