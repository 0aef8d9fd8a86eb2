"""`doorkeep chat`."""

from typing import Any

import click

from doorkeep.cli.options import (
    allow_option,
    config_option,
    model_options,
    session_argument,
    session_options,
    verbose_option,
)
lazy from doorkeep.cli.chat import run_chat
lazy from doorkeep.cli.session_store import resolve_session_id
lazy from doorkeep.cli.signals import run_interruptibly


@click.command("chat")
@session_argument(required=False)
@config_option
@model_options
@allow_option
@session_options
@verbose_option
def start_chat(session: str | None, use_latest: bool, **flags: Any) -> int:
    """Chat with the model, in a new session or in SESSION. /help lists the chat's commands."""
    session_id = resolve_session_id(session, use_latest=use_latest, save=flags["save"])
    return run_interruptibly(lambda: run_chat(session_id, flags))
