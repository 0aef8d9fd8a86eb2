"""The `doorkeep` command. Command modules import heavy dependencies lazily, to keep start-up fast."""

import gc
import sys

import click

from doorkeep import __version__
from doorkeep.cli.commands import COMMANDS
from doorkeep.cli.groups import RootGroup
from doorkeep.cli.traces import configure_trace_export
from doorkeep.cli.ui.streams import guard_streams, report_write_errors
from doorkeep.errors import DoorkeepError, UsageError
from doorkeep.text import escape_controls

root_command = RootGroup(
    "doorkeep",
    COMMANDS,
    help="Give a model the tools of your MCP servers. No call with a side effect runs without your approval.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
click.version_option(__version__, prog_name="doorkeep")(root_command)


def add_default_command(argv: list[str]) -> list[str]:
    """Prepend `chat` if `argv` names no command."""
    if argv and (not argv[0].startswith("-") or argv[0] in ("-h", "--help", "--version")):
        return argv
    return ["chat", *argv]


def main() -> None:
    gc.set_threshold(350_000)  # Importing the SDKs allocates almost this many objects, and none is garbage.
    guard_streams()
    exit_code = _run_root_command(add_default_command(sys.argv[1:]))
    if report_write_errors():
        exit_code = exit_code or 1
    gc.freeze()  # Skips the cost of the collection at interpreter exit.
    sys.exit(exit_code)


def _run_root_command(argv: list[str]) -> int:
    try:
        configure_trace_export()
        return root_command.main(argv, prog_name="doorkeep", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        if isinstance(error, click.NoSuchCommand) and " " in error.command_name:
            click.echo("To run a task, put `run` before it.", err=True)
        return 2
    except click.Abort:
        return 130
    except DoorkeepError as error:
        click.echo(f"doorkeep: {escape_controls(str(error))}", err=True)
        return 2 if isinstance(error, UsageError) else 1
