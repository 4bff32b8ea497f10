"""The list of commands, and the one place where an error becomes a message and an exit status."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from phalanx.cli import (
    access,
    admin,
    daemons,
    diagnose,
    doctor,
    estimate,
    events,
    goodput,
    jobs,
    maintenance,
    migrate,
    nodes,
    page,
    plan,
    queue,
    report,
    setup,
    site,
    status,
    steering,
    submit,
    testbed,
    topology,
)
from phalanx.cli.output import remark
from phalanx.errors import InputError, PhalanxError

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_OWN_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 1, 2, 125, 130, 141

PANELS: dict[str, list[Callable[..., None]]] = {
    "Try it": [testbed.demo, testbed.up, testbed.down, testbed.fault],
    "Jobs": [
        *(submit.submit, submit.run, queue.jobs, status.status, queue.why, jobs.wait, jobs.logs),
        *(steering.cancel, steering.pause, steering.resume, steering.update, steering.resubmit),
        *(jobs.checkpoint, jobs.checkpoints),
    ],
    "Where the time goes": [goodput.goodput, report.report, queue.teams, page.page],
    "The cluster": [
        *(nodes.nodes, nodes.node, events.events, nodes.drain, nodes.undrain, nodes.retest),
        *(diagnose.diagnose, maintenance.maintenance, admin.reload, admin.backup, admin.restore),
    ],
    "Pools, power, data and circuits": [site.pools, site.reclaim, site.power, site.datasets, site.circuits],
    "Planning": [plan.plan, estimate.estimate, plan.accelerators, topology.topology],
    "Setting up, and letting in": [
        *(setup.init, setup.renew, access.invite, access.adduser, access.login, access.tokens),
        *(access.revoke, access.remove, access.audit, doctor.doctor, migrate.migrate),
    ],
    "Daemons": [daemons.scheduler, daemons.agent],
}
SUBCOMMANDS: dict[str, dict[str, Any]] = {
    "maintenance": {"add": maintenance.add, "remove": maintenance.remove},
    "power": {"set": site.set_limit, "unset": site.unset_limit},
    "datasets": {"forget": site.forget},
}


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # We say what went wrong ourselves.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments, command = _split(sys.argv[1:])
    # These two pass on the job's status, so their own errors need one that jobs do not use.
    passes_status = arguments[:1] in (["run"], ["wait"])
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
    except Exception as error:
        if not hasattr(error, "format_message"):  # Which class this is depends on Typer's version.
            raise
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
    """Our own arguments, and the job's command after `--`."""
    if arguments[:1] in (["submit"], ["run"]) and "--" in arguments:
        at = arguments.index("--")
        return arguments[:at], arguments[at + 1 :]
    return arguments or ["--help"], []


def _app(first: list[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_top)
    commands = [(panel, command) for panel, listed in PANELS.items() for command in listed]
    for panel, command in [entry for entry in commands if [entry[1].__name__] == first] or commands:
        if command.__name__ in SUBCOMMANDS:
            group = typer.Typer(callback=command, invoke_without_command=True)
            for name, subcommand in SUBCOMMANDS[command.__name__].items():
                group.command(name)(subcommand)
            app.add_typer(group, name=command.__name__, rich_help_panel=panel)
        else:
            app.command(rich_help_panel=panel)(command)
    if first == ["testbed-pool"]:
        app.command(hidden=True)(testbed.testbed_pool)
    return app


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
    """Schedules training jobs on accelerator clusters, and keeps them running when hardware fails.

    New here? Run `phalanx demo`. The cluster is found through PHALANX_HOME (default ~/.phalanx), or
    PHALANX_ADDRESS and PHALANX_TOKEN.
    """
