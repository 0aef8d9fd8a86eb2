"""The slash commands. To add one, write a handler and register it in `COMMANDS`."""

import json
import shutil
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text as RichText

from doorkeep.calls import Review
from doorkeep.cli.chat.mentions import call_resource_tool, collect_attachments
from doorkeep.cli.chat.server_prompts import send_server_prompt
from doorkeep.cli.chat.state import Chat
from doorkeep.cli.ui.formatting import quote_lines, style_text
from doorkeep.cli.ui.output import print_warning
from doorkeep.cli.ui.transcript import format_session_list
from doorkeep.config.schema import EffortLevel, Limits
from doorkeep.errors import UsageError
from doorkeep.journal.session import Session
from doorkeep.messages import Text
from doorkeep.text import format_suggestion, to_single_line

_BUDGET_NAMES = [*Limits.model_fields, "thinking_budget"]
_EFFORT_LEVELS = get_args(EffortLevel)
_COMMAND_ALIASES = {"exit": "quit"}
_MAX_EXCERPT_LENGTH = 600
_MAX_LISTED_SESSIONS = 10
_MIN_DESCRIPTION_WIDTH = 15
_KEY_HELP_ROWS = [
    ("@FILE", "Attach a file or an image; @SERVER:URI attaches a resource"),
    ("Tab", "Complete"),
    ("Alt-Enter", "Insert a line break (also \\ then Enter)"),
    ("Up, Ctrl-R", "Browse or search the input history"),
    ("Ctrl-C", "Interrupt the step, and keep the conversation"),
]


@dataclass(frozen=True)
class Command:
    handler: Callable[[Chat, str], Awaitable[None]]
    usage: str
    description: str
    list_completions: Callable[[Chat], Iterable[str]] = lambda chat: ()
    is_immediate: bool = False  # If true, the command is executed during a run instead of being queued.


def parse_command(line: str) -> tuple[str, str]:
    """Return the command name and its argument. The name is empty for a message, even one that starts with a path."""
    first_token, *remainder = line.split(maxsplit=1)
    name = first_token[1:]
    if not line.startswith("/") or "/" in name:
        return "", line
    return name, "".join(remainder).strip()


async def execute_line(chat: Chat, line: str) -> None:
    name, argument = parse_command(line)
    if not name:
        attachments = await collect_attachments(chat, line) if chat.is_typed else ()
        await chat.send_message(line.strip(), attachments)
    elif command := COMMANDS.get(_COMMAND_ALIASES.get(name, name)):
        await command.handler(chat, argument)
    elif ":" in name:
        await send_server_prompt(chat, name, argument)
    else:
        suggestion = format_suggestion(name, COMMANDS)
        raise UsageError(f"There is no command /{to_single_line(name, 40)}.{suggestion} /help lists the commands.")


def print_last_exchange(session: Session) -> None:
    """Print the last task and reply of `session`, and a warning if its last run is unfinished."""
    click.echo(style_text(f"The last exchange of session {session.id}:", dim=True))
    for author, text in _find_last_exchange(session).items():
        if len(text) > _MAX_EXCERPT_LENGTH:
            text = text[:_MAX_EXCERPT_LENGTH] + "\u2026"
        click.echo("\n".join([author, *quote_lines(text, "")]))
    if not session.is_done:
        print_warning("The last run did not finish. /resume continues it; a new message discards its pending calls.")


def _find_last_exchange(session: Session) -> dict[str, str]:
    text_by_author: dict[str, str] = {}
    for message in session.messages:
        for block in message.blocks:
            if not isinstance(block, Text):
                continue
            if block.source in ("typed", "task"):
                text_by_author = {"You": block.text}
            elif block.source == "model" and block.text.strip():
                text_by_author["Model"] = block.text
    return text_by_author


def _print_table(rows: Iterable[Sequence[str]]) -> None:
    table = Table.grid(padding=(0, 2, 0, 0))
    for row in rows:
        table.add_row(*(RichText(to_single_line(cell), overflow="fold") for cell in row))
    console = Console(width=shutil.get_terminal_size().columns - 1)
    lines = []
    for segments in console.render_lines(table):
        lines.append("".join(segment.text for segment in segments).rstrip())
    click.echo("\n".join(lines))


async def _show_help(chat: Chat, _: str) -> None:
    rows = [(f"/{name} {command.usage}", command.description) for name, command in COMMANDS.items()]
    rows += [(f"/{name}", str(prompt.get("description", ""))[:200]) for name, prompt in chat.prompts.items()]
    _print_table([*rows, ("", ""), *_KEY_HELP_ROWS])


async def _configure_model(chat: Chat, name: str) -> None:
    if name:
        chat.host.switch(model=name)
    await chat.load_settings(chat.session_id)
    if name:
        click.echo(f"The model is now {chat.model_name}.")
        return
    click.echo(f"The model is {chat.model_name}.")
    model_names = ", ".join([*chat.config.models, "local"])
    click.echo(to_single_line(f"/model takes {model_names} or PROVIDER/MODEL-ID."))


async def _configure_effort(chat: Chat, level: str) -> None:
    if level and level not in _EFFORT_LEVELS:
        raise UsageError(f"/effort takes one of {', '.join(_EFFORT_LEVELS)}.")
    chat.host.switch(effort=level or None)
    await chat.load_settings(chat.session_id)
    effort = chat.effort or "not set"
    click.echo(f"The effort is now {effort}." if level else f"The effort is {effort}.")


async def _configure_budget(chat: Chat, setting: str) -> None:
    normalized_setting = " ".join(setting.replace("=", " ").split())
    requested_name, _, value = normalized_setting.partition(" ")
    if setting:
        _set_budget(chat, requested_name, value)
    await chat.load_settings(chat.session_id)
    budgets = chat.config.limits.model_dump() | {"thinking_budget": chat.config.thinking_budget}
    rows = []
    for name, amount in budgets.items():
        if requested_name in ("", name):
            rows.append((name, f"{amount:,.10g}" if amount else "none"))
    _print_table(rows)


def _set_budget(chat: Chat, name: str, value: str) -> None:
    if name not in _BUDGET_NAMES or not value:
        suggestion = format_suggestion(name, _BUDGET_NAMES)
        raise UsageError(f"/budget takes a name and a value, as in /budget max_cost 2.{suggestion}")
    amount = _parse_amount(name, value)
    if name != "thinking_budget":
        chat.host.switch(limits={name: amount})
    elif isinstance(amount, int):
        chat.host.switch(thinking_budget=amount)
    else:
        raise UsageError(f"thinking_budget must be an integer number of tokens, not {amount!r}.")


def _parse_amount(name: str, value: str) -> float | None:
    if value == "none":
        return None
    try:
        return int(value) if value.isdecimal() else float(value)
    except ValueError:
        raise UsageError(f"{name} takes a number or `none`, not {to_single_line(value, 40)!r}.") from None


async def _show_context(chat: Chat, _: str) -> None:
    usage = await chat.measure_context()
    total = f"about {sum(usage.parts.values()):,} tokens"
    if usage.window:
        total += f" of {usage.window:,}"
    rows = [(name, f"{token_count:,}") for name, token_count in usage.parts.items()]
    _print_table([*rows, ("total", total)])


async def _compact_history(chat: Chat, _: str) -> None:
    if chat.session_id and await chat.host.compact(chat.session_id, chat.handle_event):
        usage = await chat.measure_context()
        click.echo(f"The context now takes about {sum(usage.parts.values()):,} tokens.")
    else:
        click.echo("There is nothing to compact.")


async def _list_servers(chat: Chat, _: str) -> None:
    servers = chat.host.describe_servers()
    rows = [
        [server.name, server.state, "trusted" if server.is_trusted else "untrusted", f"{server.tool_count} tools"]
        for server in servers
    ]
    _print_table(rows or [["No server is configured. `doorkeep servers add` adds one."]])
    for server in servers:
        if server.failure:
            print_warning(server.failure)


async def _restart_server(chat: Chat, server_name: str) -> None:
    if not server_name:
        raise UsageError("/restart requires a SERVER argument. /servers lists the servers.")
    await chat.host.restart(server_name)
    click.echo(f"Restarted {server_name}.")
    await chat.load_prompts()


async def _list_tools(chat: Chat, name_filter: str) -> None:
    await chat.host.tools(chat.view)
    statuses = chat.host.describe_tools(allow=chat.run_options["allow"])
    statuses = [status for status in statuses if name_filter.lower() in status.tool.label.lower()]
    label_width = max((len(status.tool.label) for status in statuses), default=0)
    description_width = shutil.get_terminal_size().columns - label_width - 16
    rows = []
    for status in statuses:
        description = ""
        if status.availability != "withheld" and description_width >= _MIN_DESCRIPTION_WIDTH:
            description = to_single_line(" ".join(status.tool.description.split()), description_width)
        rows.append((status.tool.label, status.availability, description))
    empty_message = "No tool name matches the filter." if name_filter else "There are no tools."
    _print_table(rows or [(empty_message, "", "")])


async def _list_resources(chat: Chat, server_name: str) -> None:
    if not server_name:
        raise UsageError("/resources requires a SERVER argument. /servers lists the servers.")
    listing = await call_resource_tool(chat, server_name, "list_resources", {})
    rows = []
    for line in listing.split("\n"):
        try:
            resource = json.loads(line)
        except ValueError:  # The listing can contain a plain-text note, for example when it is empty.
            continue
        uri = resource.get("uri") or resource["uri_template"]
        rows.append((f"@{server_name}:{uri}", resource["name"]))
    _print_table(rows or [("The server lists no resources.", "")])


async def _review_tool_changes(chat: Chat, server_name: str) -> None:
    reviews = []

    async def ask_review(review: Review) -> bool:
        reviews.append(review)
        if not chat.terminal:
            return False
        return await chat.terminal.ask_review(review)

    server_names = [server_name] if server_name else list(chat.host.settings.servers)
    for name in server_names:
        await chat.host.review_changes(ask_review, name)
    if not reviews:
        click.echo("No changed tool needs a review. `doorkeep grants` lists the stored grants.")
    for status in chat.host.describe_servers():
        if status.name in server_names and status.changes_message:
            print_warning(status.changes_message)


async def _list_sessions(chat: Chat, query: str) -> None:
    cwd = str(chat.host.settings.cwd)
    summaries = [summary for summary in await chat.host.sessions(query) if summary.cwd == cwd]
    lines = format_session_list(summaries[:_MAX_LISTED_SESSIONS], shutil.get_terminal_size().columns)
    click.echo("\n".join(lines) or "No matching session has run in this directory.")


async def _resume_session(chat: Chat, session_id: str) -> None:
    if not session_id:
        await chat.resume_run()
        return
    session = await chat.host.load_session(session_id)
    if session.setup and not await chat.host.owns(session_id):
        raise UsageError(f"That session has another directory or configuration. To open it: doorkeep chat {session_id}")
    await chat.switch_session(session)
    print_last_exchange(session)


async def _start_session(chat: Chat, _: str) -> None:
    await chat.switch_session(None)
    click.echo("This is a new session.")


async def _quit_chat(chat: Chat, _: str) -> None:
    chat.should_exit = True


def _list_server_names(chat: Chat) -> Iterable[str]:
    return chat.host.settings.servers


COMMANDS = {
    "help": Command(_show_help, "", "Show this help", is_immediate=True),
    "model": Command(
        _configure_model, "[NAME]", "Show or switch the model", lambda chat: chat.config.models, is_immediate=True
    ),
    "effort": Command(
        _configure_effort, "[LEVEL]", "Show or set the effort", lambda chat: _EFFORT_LEVELS, is_immediate=True
    ),
    "budget": Command(
        _configure_budget, "[NAME VALUE]", "Show or set a limit", lambda chat: _BUDGET_NAMES, is_immediate=True
    ),
    "context": Command(_show_context, "", "Show the usage of the context window"),
    "compact": Command(_compact_history, "", "Summarise the conversation to free context space"),
    "servers": Command(_list_servers, "", "List the servers and their state", is_immediate=True),
    "restart": Command(_restart_server, "SERVER", "Restart a server", _list_server_names),
    "tools": Command(_list_tools, "[WORD]", "List the tools and their decisions", _list_server_names),
    "resources": Command(_list_resources, "SERVER", "List a server's resources", _list_server_names),
    "trust": Command(_review_tool_changes, "[SERVER]", "Review and accept changed tools", _list_server_names),
    "sessions": Command(_list_sessions, "[WORDS]", "List or search this directory's sessions", is_immediate=True),
    "resume": Command(_resume_session, "[SESSION]", "Finish the last run, or open a session"),
    "new": Command(_start_session, "", "Start a new session"),
    "quit": Command(_quit_chat, "", "Exit (also Ctrl-D)"),
}
