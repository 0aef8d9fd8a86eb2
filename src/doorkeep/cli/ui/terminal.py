"""Terminal prompts: call approvals, reviews of a project or a changed tool, and server elicitations."""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
lazy import msvcrt
lazy import termios

import anyio
import anyio.to_thread

from doorkeep.calls import Answer, ApprovalRequest, Elicitation, Review
from doorkeep.cli.ui.formatting import format_call, format_label, format_request, format_review, quote_lines, style_text
from doorkeep.cli.ui.forms import prompt_for_form
from doorkeep.text import to_single_line

_APPROVER_NAME = "terminal"
_STDIN = 0
_STDERR = 2


class Terminal:
    def __init__(self, input_descriptor: int = _STDIN, output_descriptor: int = _STDERR) -> None:
        self._input_descriptor = input_descriptor
        self._output_descriptor = output_descriptor
        self._prompt_lock = anyio.Lock()
        self._previewed_call_ids: set[str] = set()

    @classmethod
    def detect_terminal(cls) -> Terminal | None:
        """Return the terminal of stdin, or that of stderr if the input is piped. Return None if there is neither."""
        if os.isatty(_STDIN) and os.isatty(_STDERR):
            return cls()
        if sys.platform == "win32":
            return None
        with suppress(OSError):
            if os.isatty(_STDIN):
                device_path = os.ttyname(_STDIN)
            elif os.isatty(_STDERR) and not stat.S_ISCHR(os.fstat(_STDIN).st_mode):
                device_path = os.ttyname(_STDERR)
            else:
                return None
            descriptor = os.open(device_path, os.O_RDWR | os.O_NOCTTY)
            return cls(descriptor, descriptor)
        return None

    def show_lines(self, lines: Iterable[str], end: str = "\n") -> None:
        self.write_text("\n".join(lines) + end)

    def write_text(self, text: str) -> None:
        with open(self._output_descriptor, "w", errors="backslashreplace", closefd=False) as output:
            output.write(text)

    async def ask_line(self, prompt: str) -> str | None:
        """Return one line, or None at the end of input. Input that was typed before `prompt` appeared is discarded."""
        try:
            self._discard_typeahead()
            self.show_lines([prompt], end=" ")
            if sys.platform == "win32":
                line = await anyio.to_thread.run_sync(os.read, self._input_descriptor, 4096, abandon_on_cancel=True)
            else:
                await anyio.wait_readable(self._input_descriptor)
                line = os.read(self._input_descriptor, 4096)
        except OSError:
            return None
        return line.decode(errors="replace").strip() if line.endswith(b"\n") else None

    def _discard_typeahead(self) -> None:
        if sys.platform == "win32":
            while msvcrt.kbhit():
                msvcrt.getwch()
        else:
            with suppress(termios.error):
                termios.tcflush(self._input_descriptor, termios.TCIFLUSH)

    async def ask_confirmation(self, prompt: str) -> bool:
        line = await self.ask_line(f"{style_text(prompt, bold=True)} [y/N]")
        return line is not None and line.lower() in ("y", "yes")

    async def ask_approval(self, request: ApprovalRequest) -> Answer:
        async with self._prompt_lock:
            if request.upcoming and request.id not in self._previewed_call_ids:
                self._preview_calls(request)
            self.show_lines(["", *format_request(request)])
            while True:
                if answer := await self._read_answer(request):
                    return answer

    def _preview_calls(self, request: ApprovalRequest) -> None:
        calls = [request, *request.upcoming]
        self._previewed_call_ids = {call.id for call in calls}
        self.show_lines(["", f"{len(calls)} calls of this step need approval:"])
        for call in calls:
            self.show_lines(format_call(call))

    async def _read_answer(self, request: ApprovalRequest) -> Answer | None:
        """Return None if the input is invalid or the user cancels the choice of a grant."""
        grant_choices = "  [s]ession  [a]lways\u2026" if request.offers else ""
        question = style_text(f"Run {format_label(request)}?", "yellow", bold=True)
        line = await self.ask_line(f"{question} [y]es{grant_choices}  [N]o, and a word to the model  [q]uit:")
        if line is None:
            return Answer(False, stop=True, by="end of input")
        choice, _, note = line.partition(" ")
        match choice.lower().rstrip(",:"):
            case "y" | "yes" if not note:
                return Answer(True, by=_APPROVER_NAME)
            case "s" | "session" if request.offers and not note:
                return Answer(True, "session", by=_APPROVER_NAME)
            case "a" | "always" if request.offers and not note:
                return await self._choose_grant(request)
            case "" | "n" | "no":
                return Answer(False, note=note.strip(), by=_APPROVER_NAME)
            case "q" | "quit" | "stop":
                return Answer(False, stop=True, by=_APPROVER_NAME)
        self.show_lines(["Type one of the letters in brackets. To deny with a note: n use the staging directory"])
        return None

    async def _choose_grant(self, request: ApprovalRequest) -> Answer | None:
        offers = {str(number): offer for number, offer in enumerate(request.offers[1:], start=1)}
        menu_lines = [f"  {number}  {to_single_line(offer.label)}" for number, offer in offers.items()]
        self.show_lines(["Always allow, in this project:", *menu_lines])
        line = await self.ask_line("Number, or Enter to go back:")
        offer = offers.get(line or "")
        return Answer(True, offer.scope, offer.argument, by=_APPROVER_NAME) if offer else None

    async def ask_review(self, review: Review) -> bool:
        async with self._prompt_lock:
            self.show_lines(["", *format_review(review)])
            return await self.ask_confirmation("Accept it?")

    async def ask_elicitation(self, elicitation: Elicitation) -> dict[str, Any] | None:
        async with self._prompt_lock:
            self.show_lines(["", style_text(f"The server {to_single_line(elicitation.server)} asks:", bold=True)])
            self.show_lines(quote_lines(elicitation.message, "  "))
            if elicitation.url is not None:
                self.show_lines(["To continue, open this URL yourself:", *quote_lines(elicitation.url, "  ")])
                return {} if await self.ask_confirmation("Accept this request?") else None
            if not await self.ask_confirmation("Answer it?"):
                return None
            return await prompt_for_form(elicitation.schema or {}, self.ask_line)
