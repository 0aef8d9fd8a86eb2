"""The prompts and output of a server import, for `init` and `servers import`."""

import shlex
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import click

from doorkeep.cli.ui.output import print_warning
from doorkeep.config.dialects import find_workspace
from doorkeep.config.editing import ConfigEditor
from doorkeep.config.entries import ServerEntry
from doorkeep.config.reading import read_document
from doorkeep.errors import UsageError
from doorkeep.server_import import ImportResult, import_servers
from doorkeep.text import to_single_line


def import_discovered_files(editor: ConfigEditor, hosts_by_path: Mapping[Path, str], *, assume_yes: bool) -> list[str]:
    """Import each file of `hosts_by_path`, and return the names of the added servers.

    A file in the working directory may come from a cloned repository, so its servers need confirmation.
    """
    added_names = []
    for path, host_name in hosts_by_path.items():
        click.echo(to_single_line(f"{host_name}: {path}"))
        try:
            needs_confirmation = not assume_yes and find_workspace(path) is not None
            confirm = partial(_confirm_project_server, path) if needs_confirmation else None
            result = import_servers(editor, read_document(path), confirm=confirm)
        except UsageError as error:
            print_warning(str(error))
            continue
        print_import_result(result)
        added_names += result.added_names
    return added_names


def print_import_result(result: ImportResult) -> None:
    for server in result.servers:
        match server.outcome:
            case "added":
                state = "untrusted" if server.entry.get("enabled", True) else "untrusted, disabled"
                click.echo(to_single_line(f"  + {server.name} ({state})  {server.describe_launch()}"))
            case "exists":
                click.echo(to_single_line(f"  {server.name} already exists, and is not changed."))
            case "invalid":
                print_warning(f"{server.name} is skipped. {server.error_message}")
        for warning in server.warnings:
            print_warning(warning)
    for warning in result.warnings:
        print_warning(warning)


def _confirm_project_server(path: Path, name: str, entry: ServerEntry) -> bool:
    if not sys.stdin.isatty():
        command_line = shlex.join(["doorkeep", "servers", "import", str(path)])
        print_warning(f"{name} is skipped, because a project file defines it. Review the file, then: {command_line}")
        return False
    for key, value in entry.items():
        click.echo(to_single_line(f"    {key}: {value}"))
    return click.confirm(f"  Import {to_single_line(name)}, which a file in this directory defines?")
