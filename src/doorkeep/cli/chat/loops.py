"""The chat's two input loops: one for an interactive screen, and a plain one for pipes and dumb terminals."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

import anyio
import anyio.to_thread
import click

from doorkeep.cli.chat.commands import COMMANDS, execute_line, parse_command, print_last_exchange
from doorkeep.cli.chat.completion import ChatCompleter
from doorkeep.cli.chat.screen import Screen
from doorkeep.cli.chat.state import Chat
from doorkeep.cli.chat.view import ScreenView
from doorkeep.cli.run_driver import EXIT_CODES, RunFlags, load_session_settings, load_stored_session, open_host
from doorkeep.cli.session_store import open_store
from doorkeep.cli.settings import load_cli_settings
from doorkeep.cli.ui.formatting import style_text
from doorkeep.cli.ui.output import print_warning
from doorkeep.cli.ui.progress import ProgressPrinter, print_run_outcome
from doorkeep.cli.ui.terminal import Terminal
from doorkeep.errors import DoorkeepError, UsageError
from doorkeep.events import RunResult
from doorkeep.text import escape_controls


@asynccontextmanager
async def _open_chat(
    session_id: str | None, flags: RunFlags, terminal: Terminal | None, view: ProgressPrinter
) -> AsyncIterator[Chat]:
    session = await load_stored_session(session_id) if session_id else None
    settings = load_session_settings(session, flags.config) if session else load_cli_settings(flags.config)
    host = open_host(settings, terminal, verbose=flags.verbose, save=flags.save)
    # The overrides are set on the host rather than per run, so that a slash command can replace them.
    host.switch(**flags.get_overrides())
    chat = Chat(host, view, terminal, flags.get_run_options(), is_typed=os.isatty(0), is_saved=flags.save)
    if settings.servers:
        # Importing the MCP SDK on the event loop would block keyboard input.
        await anyio.to_thread.run_sync(import_module, "doorkeep.tools.mcp.client")
    async with host:
        await chat.switch_session(session)
        if session:
            print_last_exchange(session)
        yield chat


async def run_screen_loop(screen: Screen, session_id: str | None, flags: dict[str, Any]) -> None:
    async with (
        _open_chat(session_id, RunFlags(**flags), screen, ScreenView(screen)) as chat,
        anyio.create_task_group() as task_group,
    ):
        screen.format_status = chat.format_status
        screen.create_immediate_handler = partial(_create_immediate_handler, chat)
        screen.input_area.completer = ChatCompleter(chat)
        with suppress(DoorkeepError):  # An unsaved chat must work without an accessible store.
            async with open_store() as store:
                screen.prepend_history(store.list_typed_lines(chat.host.settings.cwd))
        task_group.start_soon(_load_server_listings, chat, screen)

        while not chat.should_exit:
            line = await screen.read_line()
            if line is None:
                break
            chat.result = None
            with screen.open_interrupt_scope():
                await _handle_screen_line(chat, line)
            _print_run_status(chat.result)

        task_group.cancel_scope.cancel()
        if chat.session_id and chat.is_saved:
            click.echo(style_text(f"\nTo continue later: doorkeep chat {chat.session_id}", dim=True))


def _create_immediate_handler(chat: Chat, line: str) -> Coroutine[None, None, None] | None:
    """Return a coroutine if `line` is a command that is executed during the active run, and None otherwise."""
    name, _ = parse_command(line)
    command = COMMANDS.get(name)
    if chat.is_running and command and command.is_immediate:
        return _handle_screen_line(chat, line)
    return None


async def _load_server_listings(chat: Chat, screen: Screen) -> None:
    try:
        await chat.host.tools(chat.view)
        screen.request_redraw()
        await chat.load_prompts()
    except DoorkeepError as error:
        print_warning(str(error))


async def _handle_screen_line(chat: Chat, line: str) -> None:
    indented_line = escape_controls(line).replace("\n", "\n  ")
    click.echo("\n" + style_text("> ", "cyan", bold=True) + style_text(indented_line, bold=True))
    try:
        await execute_line(chat, line)
    except DoorkeepError as error:
        chat.result = None
        print_warning(str(error))


def _print_run_status(result: RunResult | None) -> None:
    if not result or result.status == "done":
        return
    if result.status == "interrupted":
        click.echo(style_text("\nStopped. Enter a new message, or /resume to continue the run.", "yellow"))
    elif result.status == "limit":
        print_warning(f"{result.error}\n/budget raises a limit, and /resume continues the run.")
    else:
        print_warning(f"{result.error}\n/resume continues the run.")


async def run_plain_loop(session_id: str | None, flags: dict[str, Any]) -> int:
    """Return the exit code. Piped input cannot react to a failure, so its first failing line ends the chat."""
    terminal = Terminal.detect_terminal()
    async with _open_chat(session_id, RunFlags(**flags), terminal, ProgressPrinter(live=False)) as chat:
        while not chat.should_exit:
            if chat.is_typed:
                click.echo("> ", nl=False, err=True)
            raw_line = await _read_stdin_line()
            if not raw_line:
                break
            exit_code = await _handle_plain_line(chat, raw_line)
            if exit_code and not chat.is_typed:
                return exit_code
    return 0


async def _handle_plain_line(chat: Chat, raw_line: bytes) -> int:
    """Return the exit code of the run that `raw_line` started, or 0 if it started none."""
    chat.result = None
    try:
        line = _decode_line(raw_line)
        if line.strip():
            await execute_line(chat, line)
    except DoorkeepError as error:
        if not chat.is_typed:
            raise
        print_warning(str(error))
    if not chat.result:
        return 0
    requests = await chat.host.pending(chat.result.session) if chat.result.status == "paused" else []
    print_run_outcome(chat.result, saved=chat.is_saved, requests=requests)
    return EXIT_CODES[chat.result.status]


def _decode_line(raw_line: bytes) -> str:
    try:
        return raw_line.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"An input line is not UTF-8 (byte offset {error.start}). Convert it to UTF-8.") from None


async def _read_stdin_line() -> bytes:
    """Return b"" at the end of input. The thread is a daemon, because a blocking read cannot be cancelled."""
    future: Future[bytes] = Future()

    def read_line() -> None:
        future.set_running_or_notify_cancel()
        try:
            with open(0, "rb", buffering=0, closefd=False) as stdin:
                future.set_result(stdin.readline())
        except OSError:
            future.set_result(b"")

    threading.Thread(target=read_line, daemon=True).start()
    return await asyncio.wrap_future(future)
