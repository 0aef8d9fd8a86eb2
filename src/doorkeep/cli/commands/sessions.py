"""`doorkeep sessions` and its subcommands."""

import re
import sys
lazy import shutil

import click

from doorkeep.cli.groups import DefaultListGroup
from doorkeep.cli.options import combine_options, complete_session_id, json_option
from doorkeep.cli.ui.output import print_json, print_status, print_warning
from doorkeep.errors import UsageError
lazy from doorkeep.cli.session_store import query_store
lazy from doorkeep.cli.ui.transcript import format_session_list
lazy from doorkeep.journal.store import prune_sessions
lazy from doorkeep.serializers import encode_session_summary

_SECONDS_PER_UNIT = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DEFAULT_TERMINAL_LIMIT = 20

sessions_group = DefaultListGroup(
    "sessions", help="List, search and delete the stored sessions. With no COMMAND it lists, and takes -n and --json."
)
_list_options = combine_options(
    click.option("-n", "--limit", type=click.IntRange(0), metavar="N", help="The newest N, or 0 for all."),
    json_option,
)


@sessions_group.command("list")
@_list_options
def list_sessions(limit: int | None, as_json: bool) -> None:
    """List the sessions, newest first."""
    _print_sessions("", limit, as_json)


@sessions_group.command("search")
@click.argument("terms", nargs=-1, required=True, metavar="TERM...")
@_list_options
def search_sessions(terms: tuple[str, ...], limit: int | None, as_json: bool) -> None:
    """List the sessions that contain every TERM, in any message, argument or result."""
    _print_sessions(" ".join(terms), limit, as_json)


def _print_sessions(query: str, limit: int | None, as_json: bool) -> None:
    summaries = query_store(lambda store: store.list_summaries(query))
    if limit is None and sys.stdout.isatty() and not as_json:
        limit = _DEFAULT_TERMINAL_LIMIT
    newest_summaries = summaries[:limit] if limit else summaries
    if as_json:
        print_json([encode_session_summary(summary) for summary in newest_summaries])
    elif not summaries:
        print_status("No session matches the search terms." if query else "There are no sessions.")
    else:
        width = shutil.get_terminal_size((160, 0)).columns
        click.echo("\n".join(format_session_list(newest_summaries, width)))
        if omitted_count := len(summaries) - len(newest_summaries):
            print_status(f"And {omitted_count:,} older. `-n 0` lists them all.")


@sessions_group.command("delete")
@click.argument("session_ids", nargs=-1, required=True, metavar="SESSION...", shell_complete=complete_session_id)
def delete_sessions(session_ids: tuple[str, ...]) -> int:
    """Delete sessions, with the files that were saved for them."""
    requested_ids = dict.fromkeys(session_ids)

    def is_requested(session_id: str, update_time: float) -> bool:
        return session_id in requested_ids

    deleted_ids = set(query_store(lambda store: store.delete_unclaimed_sessions(is_requested)))
    exit_code = 0
    for session_id in requested_ids:
        try:
            if session_id not in deleted_ids:
                _delete_session(session_id)
            click.echo(f"Deleted {session_id}.")
        except UsageError as error:
            print_warning(str(error))
            exit_code = 2
    return exit_code


def _delete_session(session_id: str) -> None:
    """Wait briefly for the session's claim. Raise `UsageError` if the session is in use or does not exist."""
    query_store(lambda store: store.delete_session(session_id))


@sessions_group.command("prune")
@click.option("--older-than", "age", required=True, metavar="AGE", help="Such as 90m, 12h, 30d or 4w.")
@json_option
def prune_idle_sessions(age: str, as_json: bool) -> None:
    """Delete the sessions that have been idle for longer than AGE."""
    match = re.fullmatch(r"([0-9]{1,9})([mhdw])", age)
    if not match:
        raise UsageError("--older-than takes a number and a unit, such as 90m, 12h, 30d or 4w.")
    age_seconds = int(match[1]) * _SECONDS_PER_UNIT[match[2]]
    deleted_ids = query_store(lambda store: prune_sessions(store, age_seconds))
    if as_json:
        print_json(deleted_ids)
    else:
        noun = "session" if len(deleted_ids) == 1 else "sessions"
        click.echo(f"Deleted {len(deleted_ids):,} {noun}.")
