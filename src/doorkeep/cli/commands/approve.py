"""`doorkeep approve`."""

from typing import Any

import click

from doorkeep.cli.options import run_options, session_argument
lazy from doorkeep.cli.run_driver import APPROVER_NAME, RunFlags, drive_run, prompt_for_pending_calls


@click.command("approve")
@session_argument()
@click.argument("call_ids", nargs=-1, metavar="[CALL]...")
@run_options
def approve_calls(session: str, call_ids: tuple[str, ...], **flags: Any) -> int:
    """Approve a paused run's calls by id, and continue. With no id, prompt for each call."""
    if not call_ids:
        return prompt_for_pending_calls(RunFlags(**flags), session)
    return drive_run(
        RunFlags(**flags), session, lambda host, options: host.approve(session, *call_ids, by=APPROVER_NAME, **options)
    )
