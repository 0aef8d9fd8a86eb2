"""`doorkeep resume`."""

from typing import Any

import click

from doorkeep.cli.options import file_option, run_options, session_argument
from doorkeep.errors import UsageError
lazy from doorkeep.cli.attachments import read_task_attachments
lazy from doorkeep.cli.run_driver import RunFlags, drive_run
lazy from doorkeep.host import RunOptions


@click.command("resume")
@session_argument()
@click.argument("task", required=False)
@run_options
@file_option
def resume_session(session: str, task: str | None, files: tuple[str, ...], **flags: Any) -> int:
    """Continue a session. Without TASK, finish its unfinished run."""
    if files and not task:
        raise UsageError("--file requires a TASK that says what to do with the file.")
    task_options: RunOptions = {"typed": True, "attachments": read_task_attachments(files)} if task else {}
    return drive_run(
        RunFlags(**flags), session, lambda host, options: host.resume(session, task, **(options | task_options))
    )
