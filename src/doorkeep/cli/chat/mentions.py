"""Resolves the `@` mentions of an input line to attachments: files, images and server resources."""

import os
import re
from pathlib import Path
from typing import Literal

import click

from doorkeep.cli.attachments import frame_attachment, read_attachment
from doorkeep.cli.chat.state import Chat
from doorkeep.cli.ui.formatting import style_text
from doorkeep.cli.ui.output import print_warning
from doorkeep.errors import UsageError
from doorkeep.messages import Image, JSONObject
from doorkeep.text import to_single_line

_MENTION = re.compile(r'(?<!\S)@(?:"([^"\n]+)"|(\S+))')
_PATH_SYNTAX = re.compile(r"[./]\w|/")
_TRAILING_PUNCTUATION = ".,;:!?)'\""


async def collect_attachments(chat: Chat, line: str) -> list[str | Image]:
    """A mention that matches no file or server stays text, because it may be a decorator or a user name."""
    attachments: list[str | Image] = []
    settings = chat.host.settings
    mentions = dict.fromkeys(quoted or unquoted for quoted, unquoted in _MENTION.findall(line))
    for mention in mentions:
        path = _find_file(mention, settings.cwd)
        server_name, _, uri = mention.rstrip(_TRAILING_PUNCTUATION).partition(":")
        if path:
            attachments.append(read_attachment(path, settings.cwd))
            _print_attachment_label(path)
        elif uri and server_name in settings.servers:
            label = f"{server_name}:{uri}"
            text = await call_resource_tool(chat, server_name, "read_resource", {"uri": uri})
            attachments.append(frame_attachment(label, text))
            _print_attachment_label(label)
        elif _PATH_SYNTAX.search(mention) and "\n" not in line:
            print_warning(f"@{to_single_line(mention, 100)} is not a file, so it is not attached.")
    return attachments


async def call_resource_tool(
    chat: Chat, server_name: str, operation: Literal["list_resources", "read_resource"], arguments: JSONObject
) -> str:
    """Return the result text. The call passes through the gate, so rules apply to it."""
    event = await chat.host.call_resource_tool(server_name, operation, arguments)
    if event.outcome != "ok":
        raise UsageError(f"{server_name}.{event.call.tool}: {event.text[:1000]}")
    return event.text


def _find_file(mention: str, cwd: Path) -> str | None:
    for candidate in (mention, mention.rstrip(_TRAILING_PUNCTUATION)):
        path = os.path.expanduser(candidate)
        if os.path.isfile(cwd / path):
            return path
    return None


def _print_attachment_label(label: str) -> None:
    click.echo(style_text(f"  attached {to_single_line(label)}", dim=True), err=True)
