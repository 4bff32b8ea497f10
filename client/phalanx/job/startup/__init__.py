"""What every Python of a job does first, once `sitecustomize.py` has called `start`.

    adapting.py    Installs an adapter when its framework is imported.
    history.py     Notes the imports, so that a restart can begin warm.
    children.py    Keeps this package on the PYTHONPATH of the processes that this one starts.
    kept_code.py   Names the files that the job runs and writes, so that it runs what was submitted.

The job gets this package as `_phalanx_startup`, and the rest of `phalanx.job` as `_phalanx_job`. It imports
nothing that Python has not loaded already, and keeps to what Python 3.8 has.
"""

import os
import sys

from . import adapting, children, history, kept_code


def start() -> None:
    # phalanx-adapters.pth may have led here, and a warm parent must find the way too.
    os.environ["PYTHONPATH"] = children.with_ours(os.environ.get("PYTHONPATH", ""))
    can_be_warm = hasattr(sys, "orig_argv") and "PHALANX_JOB_ID" in os.environ
    is_parent = "PHALANX_WARM_PARENT" in os.environ
    if can_be_warm and "PHALANX_WARM" in os.environ:
        __import__("_phalanx_job.warm.stub", fromlist=["stub"]).try_warm_start()
    sys.meta_path.insert(0, adapting.Finder())  # type: ignore[arg-type]
    _run_hidden_sitecustomize()
    if is_parent:
        _wait_as_warm_parent()
    elif can_be_warm:
        history.begin_cold()
    children.pass_on()
    kept_code.report()


def _wait_as_warm_parent() -> None:
    """Only the parent's forks return from here."""
    adapting.put_off()
    try:
        steps, variables = __import__("_phalanx_job.warm.parent", fromlist=["serve"]).serve()
    except BaseException:
        os._exit(1)  # Python would go on, and run the script.
    history.begin_warm(steps, variables)
    adapting.catch_up()


def _run_hidden_sitecustomize() -> None:
    """Ours comes before any other on the path. A job that a job has submitted may have two copies of ours."""
    find_spec = sys.modules["_frozen_importlib_external"].PathFinder.find_spec
    for folder in sys.path:
        spec = find_spec("sitecustomize", [folder])
        if spec and spec.loader and not os.path.isdir(os.path.join(folder, __name__)):
            import importlib.util

            sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["sitecustomize"])
            return
