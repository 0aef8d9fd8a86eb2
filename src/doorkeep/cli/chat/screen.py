"""The bottom rows of the terminal: the run's activity, the input area and the status line. Output scrolls above."""

import asyncio
import io
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, redirect_stderr, redirect_stdout

import anyio
from prompt_toolkit import ANSI, Application
from prompt_toolkit.application import in_terminal
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import (
    AnyContainer,
    CompletionsMenu,
    ConditionalContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.output import Output, create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.styles import Style
from prompt_toolkit.widgets import SearchToolbar, TextArea

from doorkeep.cli.ui.formatting import style_text
from doorkeep.cli.ui.terminal import Terminal
from doorkeep.text import to_single_line

_STYLE = {
    "prompt": "bold ansicyan",
    "completion-menu": "bg:default fg:default",
    "completion-menu.completion.current": "bg:default fg:default reverse",
    "completion-menu.meta.completion": "bg:default fg:default dim",
    "completion-menu.meta.completion.current": "bg:default fg:default nodim",
}
_TYPING_IDLE_SECONDS = 1.0


class _ScrollbackBuffer(io.StringIO):
    """Replaces stdout and stderr, so that all output is printed above the prompt."""

    def __init__(self, on_flush: Callable[[], None]) -> None:
        super().__init__()
        self._on_flush = on_flush

    def isatty(self) -> bool:
        return True

    def flush(self) -> None:
        self._on_flush()

    def drain_text(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text


class Screen(Terminal):
    """`Terminal` reads approvals and forms while the prompt is suspended, so a chat line can never answer one."""

    def __init__(self) -> None:
        super().__init__(0, 1)
        self.render_activity: Callable[[int], Iterable[str]] = lambda width: ()
        self.format_status: Callable[[int], str] = lambda width: "starting\u2026"
        # A line for which this returns None is queued for `read_line`.
        self.create_immediate_handler: Callable[[str], Coroutine[None, None, None] | None] = lambda line: None
        self._queued_lines: list[str | None] = []  # None marks the end of input.
        self._line_queued_event = asyncio.Event()
        self._interrupt_scopes: list[anyio.CancelScope] = []
        self._scrollback = _ScrollbackBuffer(self._handle_flush)
        self._is_prompt_suspended = False
        self._last_edit_time = 0.0

        search_toolbar = SearchToolbar()
        self.input_area = TextArea(
            dont_extend_height=True, search_field=search_toolbar, get_line_prefix=_get_line_prefix
        )
        self.input_area.buffer.on_text_changed += self._record_edit_time
        self._application: Application[None] = Application(
            self._build_layout(search_toolbar),
            Style.from_dict(_STYLE),
            include_default_pygments_style=False,
            key_bindings=self._build_key_bindings(),
            erase_when_done=True,
            min_redraw_interval=0.03,
            before_render=lambda application: self._print_scrollback(),
            output=_create_terminal_output(),
        )

    @property
    def width(self) -> int:
        return self._application.output.get_size().columns

    @asynccontextmanager
    async def run_application(self) -> AsyncIterator[None]:
        started_event = asyncio.Event()
        task = asyncio.create_task(self._application.run_async(pre_run=started_event.set, set_exception_handler=False))
        task.add_done_callback(lambda _: self._close_input())
        try:
            with redirect_stdout(self._scrollback), redirect_stderr(self._scrollback):
                await started_event.wait()
                self._application.create_background_task(self._animate_spinner())
                yield
        finally:
            if self._application.future and not self._application.is_done:
                self._application.exit()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(task, return_exceptions=True)  # The task fails if the terminal was closed.
            self._print_scrollback()

    async def read_line(self) -> str | None:
        self.request_redraw()
        while not self._queued_lines:
            self._line_queued_event.clear()
            await self._line_queued_event.wait()
        return self._queued_lines.pop(0)

    @contextmanager
    def open_interrupt_scope(self) -> Iterator[anyio.CancelScope]:
        """Open a cancel scope that Ctrl-C cancels."""
        with anyio.CancelScope() as scope:
            self._interrupt_scopes.append(scope)
            try:
                yield scope
            finally:
                self._interrupt_scopes.remove(scope)

    def request_redraw(self) -> None:
        self._application.invalidate()

    def prepend_history(self, lines: list[str]) -> None:
        """Insert `lines` into the input history, before the lines of this chat."""
        buffer = self.input_area.buffer
        buffer.history = InMemoryHistory([*lines, *buffer.history.get_strings()])
        buffer.reset(buffer.document)

    def write_text(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)

    async def ask_line(self, prompt: str) -> str | None:
        with self.open_interrupt_scope():
            # Wait until typing pauses. Otherwise the remaining keystrokes of a message would be read as the answer.
            while self.input_area.text and time.monotonic() < self._last_edit_time + _TYPING_IDLE_SECONDS:
                await anyio.sleep(0.1)
            async with in_terminal():
                self._is_prompt_suspended = True
                line = None
                try:
                    self._print_scrollback()
                    line = await super().ask_line(prompt)
                    return line
                finally:
                    self.write_text("\n" if line is None else "")
                    self._is_prompt_suspended = False
        return None

    def _build_layout(self, search_toolbar: SearchToolbar) -> Layout:
        activity_control = FormattedTextControl(self._render_activity_area)
        status_control = FormattedTextControl(lambda: [("dim", self.format_status(self.width))])
        is_menu_closed = Condition(lambda: not self.input_area.buffer.complete_state)
        rows: list[AnyContainer] = [
            Window(activity_control, dont_extend_height=True),
            self.input_area,
            search_toolbar,
            CompletionsMenu(max_height=8),
            ConditionalContainer(Window(status_control, height=1), is_menu_closed),
        ]
        return Layout(HSplit(rows), self.input_area)

    def _build_key_bindings(self) -> KeyBindings:
        bindings = KeyBindings()
        buffer = self.input_area.buffer
        has_input_focus = has_focus(self.input_area)

        @bindings.add("enter", filter=has_input_focus)
        def handle_enter(event: KeyPressEvent) -> None:
            if buffer.document.text_before_cursor.endswith("\\"):
                buffer.delete_before_cursor()
                buffer.newline(copy_margin=False)
            elif buffer.text.strip():
                self._submit_line(buffer.text)
                buffer.reset(append_to_history=True)

        @bindings.add("c-c", filter=has_input_focus)
        @bindings.add("<sigint>")
        def handle_interrupt(event: KeyPressEvent) -> None:
            if self._interrupt_scopes or self._queued_lines:
                self._cancel_lines()
            elif buffer.text:
                buffer.reset()
            else:
                self.show_lines([style_text("Ctrl-D or /quit exits the chat.", dim=True)])

        @bindings.add("escape", "enter", filter=has_input_focus)
        def insert_newline(event: KeyPressEvent) -> None:
            buffer.newline(copy_margin=False)

        @bindings.add("c-d", filter=has_input_focus & Condition(lambda: not buffer.text))
        def end_input(event: KeyPressEvent) -> None:
            self._submit_line(None)

        @bindings.add("c-z")
        def suspend_process(event: KeyPressEvent) -> None:
            event.app.suspend_to_background()

        return bindings

    def _handle_flush(self) -> None:
        if self._is_prompt_suspended:
            self._print_scrollback()
        else:
            self.request_redraw()

    def _print_scrollback(self) -> None:
        text = self._scrollback.drain_text()
        if not text:
            return
        if self._application.is_running and not self._is_prompt_suspended:
            self._application.renderer.erase()
        self._application.output.write_raw(text)
        self._application.output.flush()

    def _render_activity_area(self) -> ANSI:
        lines = list(self.render_activity(self.width))
        for queued_line in filter(None, self._queued_lines):
            lines.append(style_text(f"> {to_single_line(queued_line, self.width)}", dim=True))
        lines.append("")
        terminal_height = self._application.output.get_size().rows
        max_height = max(2, terminal_height - 5 - self.input_area.text.count("\n"))
        return ANSI("\n".join(lines[-max_height:]))

    async def _animate_spinner(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            if self._interrupt_scopes:
                self.request_redraw()

    def _record_edit_time(self, _: object) -> None:
        self._last_edit_time = time.monotonic()

    def _submit_line(self, line: str | None) -> None:
        handler = self.create_immediate_handler(line) if line else None
        if handler:
            self._application.create_background_task(handler)
        else:
            self._queued_lines.append(line)
            self._line_queued_event.set()

    def _cancel_lines(self) -> None:
        """Discard the queued lines, and cancel the line that is being executed."""
        self._queued_lines.clear()
        for scope in self._interrupt_scopes:
            scope.cancel()

    def _close_input(self) -> None:
        self._cancel_lines()
        self._submit_line(None)


def _get_line_prefix(line_number: int, wrap_count: int) -> StyleAndTextTuples:
    return [("class:prompt", "  " if line_number or wrap_count else "> ")]


def _create_terminal_output() -> Output:
    output = create_output()
    if isinstance(output, Vt100_Output):
        # The layout needs no cursor position, and a late position report would be read as part of an answer.
        output.enable_cpr = False
    return output
