"""Prints JSON to stdout, and warnings and status lines to stderr."""

import json
import os
import sys
lazy import shutil
lazy import textwrap

import click

from doorkeep.text import escape_controls, to_single_line

_NARROW_TERMINAL_COLUMNS = 80


def is_color_enabled() -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def print_json(value: object) -> None:
    """The output is ASCII, so it is identical in every locale and contains no terminal control sequence."""
    click.echo(json.dumps(value, default=str))


def print_status(text: str) -> None:
    click.echo(text, err=True)


def print_warning(text: str) -> None:
    lines = escape_controls(text).split("\n")
    if sys.stderr.isatty():
        lines = _wrap_on_narrow_terminal(lines)
    click.secho("! " + "\n  ".join(lines), err=True, fg="yellow" if is_color_enabled() else None)


def print_server_stderr(server_name: str, line: str) -> None:
    print_status(f"[{to_single_line(server_name)}] {line}")


def _wrap_on_narrow_terminal(lines: list[str]) -> list[str]:
    """On a wide terminal the lines are not wrapped, so that paths in them can be copied."""
    column_count = shutil.get_terminal_size().columns
    if column_count >= _NARROW_TERMINAL_COLUMNS:
        return lines
    wrapped_lines = []
    for line in lines:
        wrapped_lines += textwrap.wrap(line, max(10, column_count - 3), break_on_hyphens=False)
    return wrapped_lines
