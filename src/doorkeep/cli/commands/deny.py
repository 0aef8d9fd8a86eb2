"""`doorkeep deny`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
lazy from pathlib import Path

import click

from doorkeep.cli.options import run_options, session_argument
from doorkeep.cli.ui.output import print_warning
from doorkeep.errors import DoorkeepError, UsageError
lazy from doorkeep.calls import Answer
lazy from doorkeep.cli.run_driver import APPROVER_NAME, RunFlags, drive_run, prompt_for_pending_calls
lazy from doorkeep.cli.signals import run_interruptibly
lazy from doorkeep.host import Host


@click.command("deny")
@session_argument()
@click.argument("call_ids", nargs=-1, metavar="[CALL]...")
@click.option("--note", default="", help="A message for the model.")
@run_options
def deny_calls(session: str, call_ids: tuple[str, ...], note: str, **flags: Any) -> int:
    """Deny a paused run's calls by id, and continue. With no id, prompt for each call."""
    if not call_ids:
        return prompt_for_pending_calls(RunFlags(**flags), session)
    try:
        return drive_run(
            RunFlags(**flags),
            session,
            lambda host, options: host.deny(session, *call_ids, note=note, by=APPROVER_NAME, **options),
        )
    except DoorkeepError, click.Abort:
        run_interruptibly(lambda: _record_denial(session, call_ids))
        raise


async def _record_denial(session_id: str, call_ids: Sequence[str]) -> None:
    """Record the denial when the session's configuration is unusable. The note is omitted: it could not be masked."""
    async with Host.from_config({}, cwd=Path.home()) as host:
        with suppress(UsageError):  # The session or the calls do not exist.
            session = await host.load_session(session_id)
            denied_ids = {
                call_id for call_id, state in session.calls.items() if state.answer and not state.answer.approved
            }
            remaining_ids = [call_id for call_id in call_ids if call_id not in denied_ids]
            await host.answer(session_id, remaining_ids, Answer(False, by=APPROVER_NAME))
            print_warning(f"The denial is recorded, without its note. To continue: doorkeep resume {session_id}")
