"""Lists the commands, and is the one place where an error becomes a message and an exit status."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from phalanx_common.errors import InputError, PhalanxError
from phalanx_tools.output import remark

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_OWN_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 1, 2, 125, 130, 141
# With Python's own threshold, a tenth of a command's start goes to looking for garbage among its imports.
YOUNG_OBJECTS_MAX = 100_000

# Each is a function of a module in this package. Only the module of the command that is run gets imported.
PANELS = {
    "Try it": ["testbed.demo", "testbed.up", "testbed.down", "testbed.fault"],
    "Jobs": [
        *("submit.submit", "submit.run", "queue.jobs", "status.status", "queue.why", "jobs.wait"),
        *("jobs.logs", "job_control.cancel", "job_control.pause", "job_control.resume", "job_control.update"),
        *("job_control.resubmit", "jobs.checkpoint", "jobs.checkpoints"),
    ],
    "Inside a job, and Slurm": ["sessions.shell", "sessions.exec_", "sessions.forward", "slurm.slurm"],
    "Where the time goes": ["goodput.goodput", "report.report", "queue.teams", "access.page"],
    "The cluster": [
        *("nodes.nodes", "nodes.node", "events.events", "nodes.drain", "nodes.undrain", "nodes.retest"),
        *("diagnose.diagnose", "maintenance.maintenance", "admin.reload", "admin.backup", "admin.restore"),
        "admin.release",
    ],
    "Pools, power, data and circuits": [
        *("site.pools", "site.reclaim", "site.power", "site.datasets", "site.circuits"),
    ],
    "Planning": [
        "planning.plan",
        "planning.estimate",
        "planning.accelerators",
        "planning.topology",
        "simulate.simulate",
    ],
    "Setting up, and letting in": [
        *("setup.init", "setup.renew", "access.invite", "access.adduser", "access.login", "access.tokens"),
        *(
            "access.revoke",
            "access.deluser",
            "access.remove",
            "access.audit",
            "setup.doctor",
            "admin.migrate",
        ),
    ],
    "Daemons": ["daemons.scheduler", "daemons.agent", "daemons.vouch"],
}
SUBCOMMANDS = {
    "slurm": {"link": "slurm.link"},
    "maintenance": {"add": "maintenance.add", "remove": "maintenance.remove"},
    "power": {"set": "site.set_limit", "unset": "site.unset_limit"},
    "datasets": {"forget": "site.forget"},
}


def main() -> None:
    gc.set_threshold(YOUNG_OBJECTS_MAX)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # We say what went wrong ourselves.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments, command = _split(sys.argv[1:])
    # These pass on the job's status, so their own errors need one that jobs do not use.
    passes_status = arguments[:1] in (["run"], ["wait"], ["exec"], ["shell"])
    try:
        outcome = _app(arguments[:1])(arguments, prog_name="phalanx", obj=command, standalone_mode=False)
        sys.stdout.flush()
        sys.exit(outcome if isinstance(outcome, int) else 0)
    except PhalanxError as error:
        remark(str(error))
        code = EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:
        os._exit(EXIT_BROKEN_PIPE)
    except OSError as error:
        remark(f"{error.filename or 'the system'}: {error.strerror or error}")
        code = EXIT_FAILED
    except typer.TyperException as error:
        _explain_usage(error, lacks_command=arguments[:1] in (["submit"], ["run"]) and not command)
        code = EXIT_BAD_INPUT
    sys.exit(EXIT_OWN_ERROR if passes_status else code)


def _explain_usage(error: Any, *, lacks_command: bool) -> None:
    if not (message := error.format_message().rstrip(".")):
        return
    advice = f"see `{getattr(getattr(error, 'ctx', None), 'command_path', 'phalanx')} --help`"
    if lacks_command and message.startswith("No such option"):
        advice = f"the job's own command and flags go after `--`; {advice}"
    remark(f"{message} {advice.capitalize()}." if message.endswith("?") else f"{message}; {advice}")


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns our own arguments, and the job's command after `--`."""
    if arguments[:1] in (["submit"], ["run"], ["exec"]) and "--" in arguments:
        at = arguments.index("--")
        return arguments[:at], arguments[at + 1 :]
    if arguments[:1] == ["help"]:
        return [*arguments[1:], "--help"], []
    return arguments or ["--help"], []


def _app(first: list[str]) -> typer.Typer:
    app = typer.Typer(
        cls=_Group,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_top)
    commands = {
        path.partition(".")[2].rstrip("_"): (panel, path) for panel, paths in PANELS.items() for path in paths
    }
    for name in first if commands.keys() & first else commands:
        panel, path = commands[name]
        if name in SUBCOMMANDS:
            group = typer.Typer(cls=_Group, callback=_load(path), invoke_without_command=True)
            for subcommand, its_path in SUBCOMMANDS[name].items():
                group.command(subcommand, cls=_Command)(_load(its_path))
            app.add_typer(group, name=name, rich_help_panel=panel)
        else:
            app.command(name, cls=_Command, rich_help_panel=panel)(_load(path))
    if first == ["testbed-pool"]:
        app.command(hidden=True)(_load("testbed.testbed_pool"))
    return app


class _Command(TyperCommand):
    """Shows parameters in help as they are typed at a shell.

    Typer would write `{ID...}...` and `<list[int]>`, and `<bool>` after a flag that takes no value.
    """

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return ["[OPTIONS]", *(each.metavar or str(each.name).upper() for each in arguments)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _label(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _label(self.get_params(ctx))
        super().format_help(ctx, formatter)


def _label(parameters: list[Any]) -> None:
    for each in parameters:
        if each.param_type_name == "argument":
            each.metavar = each.metavar or each.name.upper()
            each.display_type_rich = lambda ctx: None
        elif each.is_flag:
            each.metavar = " "


def _load(path: str) -> Callable[..., None]:
    module, _, name = path.partition(".")
    command: Callable[..., None] = getattr(importlib.import_module(f"phalanx_tools.cli.{module}"), name)
    return command


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"phalanx {version('phalanx')}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Phalanx schedules training jobs on accelerator clusters, and keeps them running when hardware fails.

    New here? Run `phalanx demo`. The cluster is found through PHALANX_HOME (default ~/.phalanx), or
    PHALANX_ADDRESS and PHALANX_TOKEN.
    """
