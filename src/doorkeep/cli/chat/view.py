"""Displays a run's events on the screen: the answer as Markdown, and one line per call."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import click

from doorkeep import events
from doorkeep.calls import Call
from doorkeep.cli.chat.markdown import MarkdownStream, render_markdown
from doorkeep.cli.chat.screen import Screen
from doorkeep.cli.ui.formatting import format_call_summary, style_text
from doorkeep.cli.ui.progress import ProgressPrinter, format_outcome_mark, format_progress
from doorkeep.text import to_single_line

_SPINNER_FRAMES = "\u280b\u2819\u2839\u2838\u283c\u2834\u2826\u2827\u2807\u280f"
_render_preview = lru_cache(1)(render_markdown)  # The screen is redrawn more often than the text changes.


@dataclass
class _ActiveCall:
    call: Call
    start_time: float
    progress_text: str = ""


class ScreenView(ProgressPrinter):
    def __init__(self, screen: Screen) -> None:
        super().__init__(live=False)
        self._screen = screen
        self._markdown_stream = MarkdownStream(self._print_markdown)
        self._active_calls: dict[str, _ActiveCall] = {}
        self._activity_label = ""
        self._activity_start_time = 0.0
        self._is_last_output_call = False
        screen.render_activity = self._render_activity

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.TextDelta():
                self._activity_label = "writing"
                self._markdown_stream.feed_text(event.text)
            case events.ThinkingDelta():
                self._activity_label = "thinking"
            case events.StepStarted():
                self._start_activity(f"waiting for {to_single_line(event.model, 30)}")
            case events.StepFinished():
                self._markdown_stream.flush()
                self._activity_label = "working"
            case events.ToolStarted(call=call):
                self._active_calls[call.id] = _ActiveCall(call, time.monotonic())
            case events.ToolProgress(call=call) if call.id in self._active_calls:
                self._active_calls[call.id].progress_text = format_progress(event)
            case events.ToolFinished():
                self._active_calls.pop(event.call.id, None)
                self._print_call(event)
            case events.RunStarted():
                self._start_activity("starting")
                self._is_last_output_call = False
                super().__call__(event)
            case events.RunFinished():
                self._markdown_stream.flush()
                self._activity_label = ""
                self._active_calls.clear()
            case events.StepRetried():
                self._markdown_stream.flush()
                super().__call__(event)
            case events.Notice():
                super().__call__(event)

    def print_answer(self, result: events.RunResult, *, structured: bool) -> None:
        if structured:  # A text answer has already been printed from its deltas.
            super().print_answer(result, structured=True)

    def _start_activity(self, label: str) -> None:
        self._activity_label = label
        self._activity_start_time = time.monotonic()

    def _print_markdown(self, text: str, is_continuation: bool) -> None:
        lines = render_markdown(text, self._screen.width)
        if not is_continuation:
            lines.insert(0, "")
        click.echo("\n".join(lines))
        self._is_last_output_call = False

    def _print_call(self, event: events.ToolFinished) -> None:
        width = self._screen.width
        status = f"{event.seconds:.1f} s" if event.outcome == "ok" else event.outcome
        lines = [] if self._is_last_output_call else [""]
        lines.append(_format_call_line(format_outcome_mark(event.outcome), event.call, status, width))
        if event.outcome not in ("ok", "unknown"):  # A separate notice explains an unknown outcome.
            reason = event.call.reason if event.outcome == "refused" else event.text[:600]
            reason = to_single_line(" ".join(reason.split()), 2 * width - 4)
            lines.append(style_text(f"  {reason}", dim=True))
        click.echo("\n".join(lines))
        self._is_last_output_call = True

    def _render_activity(self, width: int) -> Iterator[str]:
        now = time.monotonic()
        spinner = style_text(_SPINNER_FRAMES[int(now * 10) % len(_SPINNER_FRAMES)], "cyan")
        preview_lines = _render_preview(self._markdown_stream.pending_text, width)
        if preview_lines:
            yield ""
            yield from preview_lines
        continues_call_list = self._active_calls and self._is_last_output_call and not preview_lines
        if self._activity_label and not continues_call_list:
            yield ""
        for active_call in self._active_calls.values():
            status = f"{active_call.progress_text[: width // 3]} {now - active_call.start_time:.0f} s"
            yield _format_call_line(spinner, active_call.call, status.strip(), width)
        if self._activity_label and not self._active_calls:
            elapsed_seconds = now - self._activity_start_time
            label = style_text(f"{self._activity_label}, {elapsed_seconds:.0f} s (Ctrl-C stops)", dim=True)
            yield f"{spinner} {label}"


def _format_call_line(marker: str, call: Call, status: str, width: int) -> str:
    summary_width = max(10, width - len(status) - 5)
    summary = to_single_line(format_call_summary(call, summary_width), summary_width)
    return f"{marker} {summary} {style_text(status, dim=True)}"
