"""`doorkeep run`."""

from typing import Any

import click

from doorkeep.cli.options import file_option, run_options, session_options
lazy from doorkeep.cli.attachments import read_task_attachments
lazy from doorkeep.cli.run_driver import RunFlags, drive_run
lazy from doorkeep.cli.session_store import resolve_session_id
lazy from doorkeep.host import RunOptions


@click.command("run")
@click.argument("task")
@run_options
@file_option
@session_options
def run_task(task: str, files: tuple[str, ...], use_latest: bool, **flags: Any) -> int:
    """Run one task. The answer goes to stdout and progress to stderr. Piped input is attached."""
    session_id = resolve_session_id(None, use_latest=use_latest, save=flags["save"])
    task_options: RunOptions = {"typed": True, "attachments": read_task_attachments(files)}
    return drive_run(
        RunFlags(**flags),
        session_id,
        lambda host, options: host.run(task, session=session_id, **(options | task_options)),
    )
