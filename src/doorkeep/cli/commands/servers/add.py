"""`doorkeep servers add`."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any
lazy from copy import deepcopy

import click

from doorkeep.cli.options import destination_options
from doorkeep.cli.ui.output import print_warning
from doorkeep.errors import UsageError
from doorkeep.text import to_single_line
lazy from doorkeep.cli.config_file import edit_config_file
lazy from doorkeep.cli.settings import warn_unset_variables
lazy from doorkeep.config import directories
lazy from doorkeep.config.dialects import split_command
lazy from doorkeep.config.entries import (
    ServerEntry,
    bind_to_directory,
    extract_secrets,
    make_paths_absolute,
    needs_directory,
)
lazy from doorkeep.config.layer import build_layer
lazy from doorkeep.config.reading import Document

_SEPARATOR_HINT = "Put -- before the server's command: servers add NAME -- npx -y some-server"


class _TrailingArgvCommand(click.Command):
    """Requires `--` before a command with options. Otherwise the -e of `docker run -e X` would be parsed as --env."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        original_args = list(args)
        try:
            remaining_args = super().parse_args(context, args)
        except click.NoSuchOption as error:
            raise UsageError(f"There is no option {error.option_name}. {_SEPARATOR_HINT}") from None
        argv = context.params.get("argv") or ()
        if len(argv) > 1 and tuple(original_args[-len(argv) :]) != argv:
            raise UsageError(_SEPARATOR_HINT)
        return remaining_args


@click.command("add", cls=_TrailingArgvCommand)
@click.argument("name")
@click.argument("argv", nargs=-1, metavar="URL | -- COMMAND [ARGUMENT]...")
@click.option(
    "-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="A variable for the command. NAME alone forwards yours."
)
@click.option("-H", "--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="An HTTP header for the URL.")
@click.option("--bundled", metavar="NAME", help="A bundled server: files, shell, web or memory.")
@click.option("--trust", is_flag=True, help="Trust its annotations: tools marked read-only run without approval.")
@destination_options
def add_server(
    name: str,
    argv: tuple[str, ...],
    env: tuple[str, ...],
    headers: tuple[str, ...],
    bundled: str | None,
    trust: bool,
    project: bool,
    config: str | None,
) -> None:
    """Add a server, by its URL or by the command that starts it.

    \b
    doorkeep servers add git -- uvx mcp-server-git
    doorkeep servers add wiki https://wiki.example/mcp -H 'Authorization: Bearer ${WIKI_TOKEN}'
    """
    if bool(argv) == bool(bundled):
        raise UsageError(f"Pass a URL, a command after --, or --bundled, as in: servers add {name} -- uvx some-server")
    launch = {"bundled": bundled} if bundled else _parse_launch(argv)
    fields = {
        **launch,
        "env": dict(map(_parse_variable, [*launch.get("env", ()), *env])),
        "headers": dict(map(_parse_header, headers)),
        "trust": "trusted" if trust else None,
    }
    entry = {key: value for key, value in fields.items() if value}

    with edit_config_file(project, config) as editor:
        if editor.has_server(name):
            raise UsageError(f"{editor.path} already has a server '{name}'. Remove it first, or choose another name.")
        if directories.is_user_config_path(editor.path):
            entry = _resolve_relative_paths(entry, directories.get_working_directory())
        else:
            _warn_about_secrets(name, entry)
        layer = build_layer(Document(editor.path, {"servers": {name: entry}}), allow_unset=True)
        editor.set_value(("servers", name), entry)

    trust_label = "trusted" if layer.config.servers[name].is_trusted else "untrusted"
    click.echo(to_single_line(f"Added {name} ({trust_label}). Check it with `doorkeep doctor`."))
    warn_unset_variables(layer)


def _resolve_relative_paths(entry: ServerEntry, cwd: Path) -> ServerEntry:
    """Make `entry` independent of the working directory, since the user's file applies in every directory."""
    return bind_to_directory(entry, cwd) if needs_directory(entry, cwd) else make_paths_absolute(entry, cwd)


def _warn_about_secrets(name: str, entry: ServerEntry) -> None:
    if locations := ", ".join(extract_secrets(name, deepcopy(entry)).values()):
        print_warning(f"{locations} may contain a secret. Before you share the file, replace it with ${{VARIABLE}}.")


def _parse_launch(argv: Sequence[str]) -> dict[str, Any]:
    """Return `url`, or `command`, `args` and the leading NAME=VALUE assignments as `env`."""
    first_argument = argv[0]
    if first_argument.lstrip().startswith(("{", '"mcpServers"')):
        raise UsageError("Expected a URL or a command, but got JSON. Paste it into: doorkeep servers import -")
    if re.match(r"(localhost|[\w.-]+:\d+)(/|$)", first_argument):
        raise UsageError("A server's URL must start with http:// or https://.")
    if re.fullmatch(r"[\w+.-]+://\S*", first_argument):
        if len(argv) > 1:
            raise UsageError("A URL takes no arguments. Pass headers with -H 'NAME: VALUE'.")
        return {"url": first_argument}
    if len(argv) == 1:
        argv = split_command(first_argument)
    assignments = list(takewhile(re.compile(r"\w+=").match, argv[:-1]))
    command, *args = argv[len(assignments) :]
    return {"command": command, "args": args, "env": assignments}


def _parse_variable(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    return name, value if separator else f"${{{name}}}"


def _parse_header(text: str) -> tuple[str, str]:
    name, separator, value = text.partition(":")
    if not separator:
        raise UsageError("--header has no colon: expected -H 'NAME: VALUE'.")
    if value.strip().lower() in ("", "bearer"):
        raise UsageError("--header has no value. Put '${VARIABLE}' in single quotes, to prevent shell expansion.")
    return name.strip(), value.strip()
