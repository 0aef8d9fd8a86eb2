"""The interactive chat. The prompt is drawn first, and the slow imports then run in a thread."""

import os
from importlib import import_module
from typing import Any

import anyio.to_thread

from doorkeep import __version__
from doorkeep.cli.ui.formatting import style_text
lazy from doorkeep.cli.chat.loops import run_plain_loop, run_screen_loop
lazy from doorkeep.cli.chat.screen import Screen


async def run_chat(session_id: str | None, flags: dict[str, Any]) -> int:
    is_interactive = os.isatty(0) and os.isatty(1) and os.environ.get("TERM") != "dumb"
    if not is_interactive:
        return await run_plain_loop(session_id, flags)

    screen = Screen()
    screen.show_lines([style_text("doorkeep", bold=True) + style_text(f" {__version__}", dim=True)])
    async with screen.run_application():
        await anyio.to_thread.run_sync(import_module, "doorkeep.cli.chat.loops")
        await run_screen_loop(screen, session_id, flags)
    return 0
