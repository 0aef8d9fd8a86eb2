"""Prints a run's events as lines on stderr, and its answer on stdout."""

import shlex
import sys
from collections.abc import Sequence

import click

from doorkeep import events
from doorkeep.calls import ApprovalRequest
from doorkeep.cli.ui.formatting import format_call_summary, format_label, format_request, style_text
from doorkeep.cli.ui.output import print_status, print_warning
from doorkeep.text import escape_controls, to_json, to_single_line

_OUTCOME_MARKS = {
    "ok": ("\u2713", "green"),
    "refused": ("\u2717", "yellow"),
    "skipped": ("-", None),
    "unknown": ("?", "yellow"),
}
_FAILURE_MARK = ("\u2717", "red")


def format_outcome_mark(outcome: str) -> str:
    return style_text(*_OUTCOME_MARKS.get(outcome, _FAILURE_MARK))


def format_progress(event: events.ToolProgress) -> str:
    amount = f"{event.progress:g}"
    if event.total:
        amount += f"/{event.total:g}"
    return f"{amount} {to_single_line(event.message or '', 100)}"


def _format_step_usage(event: events.StepFinished) -> str:
    text = f"{event.usage.input_tokens:,} tokens in, {event.usage.output_tokens:,} out"
    if event.cost:
        text += f", {event.cost:.4f} {event.currency}"
    return f"  {text}, {event.seconds:.1f} s"


def _format_finished_call(event: events.ToolFinished) -> str:
    if event.outcome == "ok":
        detail = f"{event.seconds:.1f} s"
    else:
        detail = to_single_line(" ".join(event.text[:400].split()), 200)
    return f"  {format_outcome_mark(event.outcome)} {format_label(event.call)} {style_text(detail, dim=True)}"


class ProgressPrinter:
    """With `live`, the model's text is streamed to stdout. Otherwise stdout receives only the final answer."""

    def __init__(self, *, live: bool) -> None:
        self._is_live = live
        self._is_mid_line = False
        self._has_streamed_text = False
        self._notices: set[str] = set()
        self._previous_run_notices: set[str] = set()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.TextDelta):
            if self._is_live and event.text:
                sys.stdout.write(escape_controls(event.text))
                sys.stdout.flush()
                self._is_mid_line = not event.text.endswith("\n")
                self._has_streamed_text = True
            return
        if self._is_mid_line and not isinstance(event, events.ThinkingDelta):
            self._is_mid_line = False
            click.echo()
        match event:
            case events.StepStarted():
                print_status(style_text(f"step {event.step}: {to_single_line(event.model)}", dim=True))
            case events.StepFinished():
                print_status(style_text(_format_step_usage(event), dim=True))
            case events.StepRetried():
                delay = f" in {event.wait:.1f} s" if event.wait else ""
                print_warning(f"{event.reason} Retrying the step{delay}.")
            case events.ToolStarted():
                print_status(f"  \u2192 {format_call_summary(event.call)}")
            case events.ToolProgress():
                print_status(style_text(f"    {format_label(event.call)} {format_progress(event)}", dim=True))
            case events.ToolFinished():
                print_status(_format_finished_call(event))
            case events.RunStarted():
                self._previous_run_notices = self._notices
                self._notices = set()
            case events.Notice():  # A notice that every run emits is printed only once.
                if event.text not in self._notices | self._previous_run_notices:
                    print_warning(event.text)
                self._notices.add(event.text)

    def print_answer(self, result: events.RunResult, *, structured: bool) -> None:
        if structured:
            click.echo(escape_controls(to_json(result.output, indent=2)))
        elif not self._has_streamed_text:
            click.echo(escape_controls(result.output or ""))


def print_run_outcome(result: events.RunResult, *, saved: bool, requests: Sequence[ApprovalRequest] = ()) -> None:
    """Print the refused calls of `result`, and for an unfinished run, the cause and the command that continues it."""
    for call in result.refused:
        print_warning(f"{format_label(call)} was refused: {to_single_line(call.reason)}")
    if result.status == "done":
        return
    if result.status == "paused":
        print_status("\nPaused. These calls need approval:")
        for request in requests:
            print_status("\n".join(format_request(request)))
        arguments = shlex.join([result.session, *(call.id for call in result.pending)])
        print_status(f"\nTo continue:\n  doorkeep approve {arguments}\n  doorkeep deny {arguments}")
        return
    print_status(style_text(f"doorkeep: {escape_controls(result.error or '')}", "red"))
    if saved:
        print_status(f"The run did not finish. To continue: doorkeep resume {result.session}")
