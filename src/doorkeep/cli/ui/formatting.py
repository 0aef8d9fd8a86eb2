"""Formats calls for the terminal. Every character of an argument is visible, and none can imitate doorkeep's output."""

import re
from collections.abc import Iterator

import click

from doorkeep.calls import ApprovalRequest, Call, Review
from doorkeep.cli.ui.output import is_color_enabled
from doorkeep.text import escape_invisible, to_json, to_single_line

_PADDING = re.compile(r"\s{40,}|(?:[ \t]*+\n){6,}")
_DIFF_COLORS = {"+": "green", "-": "red"}
_MAX_INLINE_VALUE_LENGTH = 70


def style_text(text: str, color: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
    return click.style(text, fg=color, bold=bold or None, dim=dim or None) if is_color_enabled() else text


def format_label(call: Call) -> str:
    return to_single_line(f"{call.server}.{call.tool}" if call.server else call.tool, 200)


def format_call_summary(call: Call, width: int = 100) -> str:
    arguments = " ".join(f"{name}={to_json(value)[: width + 1]}" for name, value in call.arguments.items())
    return f"{format_label(call)} {to_single_line(arguments, width)}".rstrip()


def quote_lines(text: str, indent: str = "    ", *, diff: bool = False) -> Iterator[str]:
    """Prefix each line with a bar. Long whitespace is replaced by its length, so it cannot scroll text off screen."""
    for line in escape_invisible(_PADDING.sub(_summarize_padding, text)).split("\n"):
        if diff and line[:1] in _DIFF_COLORS:
            line = style_text(line, _DIFF_COLORS[line[0]])
        yield f"{indent}\u2502 {line}"


def _summarize_padding(match: re.Match[str]) -> str:
    line_break_count = match[0].count("\n")
    return f"\u27e6{len(match[0])} blanks, {line_break_count} line breaks\u27e7"


def format_call(call: Call) -> Iterator[str]:
    yield f"{style_text(format_label(call), bold=True)}  {style_text(f'({call.id})', dim=True)}"
    for name, value in call.arguments.items():
        compact_json = to_json(value)
        is_multiline = isinstance(value, str) and "\n" in value.strip()
        if len(compact_json) <= _MAX_INLINE_VALUE_LENGTH and not is_multiline:
            yield f"  {to_single_line(name)}: {escape_invisible(compact_json)}"
        else:
            yield f"  {to_single_line(name)}:"
            yield from quote_lines(value if isinstance(value, str) else to_json(value, indent=2))
    if not call.arguments:
        yield "  (no arguments)"


def format_request(request: ApprovalRequest) -> Iterator[str]:
    yield from format_call(request)
    if request.preview:
        yield style_text("  What it does:", dim=True)
        yield from quote_lines(request.preview.rstrip("\n"), diff=True)
    for reference, origin in request.origins.items():
        yield style_text(f"  {to_single_line(reference, 80)} first appeared {to_single_line(origin)}", dim=True)
    yield style_text(f"  Asking because {to_single_line(request.reason)}", dim=True)


def format_review(review: Review) -> Iterator[str]:
    yield style_text(to_single_line(review.subject), bold=True)
    yield from quote_lines(review.details, "  ", diff=True)
