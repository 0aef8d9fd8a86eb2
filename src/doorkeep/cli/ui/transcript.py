"""Formats stored sessions: the list, and one transcript with every decision and its author."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from doorkeep.cli.ui.formatting import quote_lines, style_text
from doorkeep.journal import entries
from doorkeep.journal.store import SessionSummary
from doorkeep.messages import Block, Image, Text, Thinking, ToolUse
from doorkeep.text import escape_invisible, to_json, to_single_line

_MAX_EXCERPT_LINES = 12
_MAX_EXCERPT_CHARACTERS = 1000
_SOURCE_LABELS = {"typed": "You", "task": "Task", "attachment": "Attachment", "host": "doorkeep", "model": "Model"}
_VERDICT_LABELS = {"allow": "Allowed", "ask": "Asked", "deny": "Refused"}


@dataclass(slots=True)
class Section:
    heading: str  # A single line that doorkeep generates.
    body: str = ""
    is_turn: bool = False  # True for a turn of the conversation, false for a detail of the previous turn.
    timestamp: float | None = None  # Unix time of the entry, if the heading shows it.

    def format_heading(self) -> str:
        if self.timestamp is None:
            return self.heading
        return f"{self.heading} ({time.strftime('%Y-%m-%d %H:%M:%S %z', time.localtime(self.timestamp))})"


def format_session_list(summaries: Sequence[SessionSummary], width: int) -> Iterator[str]:
    for summary in summaries:
        update_time = time.localtime(summary.updated)
        if width < 80:
            timestamp = time.strftime("%m-%d %H:%M", update_time)
            yield f"{summary.session}  {timestamp}  {summary.status}\n  {to_single_line(summary.title, width - 4)}"
        else:
            timestamp = time.strftime("%Y-%m-%d %H:%M", update_time)
            directory = to_single_line(Path(summary.cwd).name, 11)
            title = to_single_line(summary.title, width - 61)
            yield f"{summary.session}  {timestamp}  {summary.status:11}  {directory:12}  {title}"


def render_text(session_id: str, sections: Sequence[Section]) -> Iterator[str]:
    yield f"Session {session_id}"
    for section in sections:
        heading = section.format_heading()
        yield f"\n{style_text(heading, bold=True)}" if section.is_turn else f"  {heading}"
        if section.body:
            yield from quote_lines(section.body, "  " if section.is_turn else "    ")


def render_markdown(session_id: str, sections: Sequence[Section]) -> Iterator[str]:
    """Untrusted text is fenced or escaped, so it cannot imitate a heading or make a viewer fetch an image."""
    yield f"# Session {session_id}"
    for section in sections:
        heading = re.sub(r"[\\`*\[\]<>&~]", r"\\\g<0>", section.format_heading())
        yield f"\n## {heading}" if section.is_turn else f"\n{heading}"
        if section.body:
            longest_backtick_run = max(map(len, re.findall("`+", section.body)), default=0)
            fence = "`" * max(3, longest_backtick_run + 1)
            yield f"\n{fence}\n{escape_invisible(section.body)}\n{fence}"


def build_sections(journal: Sequence[entries.Entry], *, full: bool) -> Iterator[Section]:
    """With `full`, the model's thinking is included and long texts are not truncated."""
    previous_setup = None
    for entry in journal:
        match entry:
            case entries.SetupEntry() if entry != previous_setup:
                previous_setup = entry
                yield _build_setup_section(entry)
            case entries.TaskEntry():
                if entry.time:
                    yield Section("The run started", timestamp=entry.time)
                yield from _build_block_sections(entry.blocks, full)
            case entries.ReplyEntry():
                yield from _build_block_sections(entry.message.blocks, full)
            case entries.CallEntry():
                yield from _build_block_sections([entry.use], full)
            case entries.NoteEntry():
                yield Section("doorkeep, to the model", entry.text, is_turn=True)
            case entries.DecisionEntry():
                call_label = f"{entry.server}.{entry.tool} ({entry.call_id})"
                heading = f"{_VERDICT_LABELS[entry.verdict]}: {call_label}, because {entry.reason}"
                yield Section(to_single_line(heading), timestamp=entry.time)
            case entries.AnswerEntry(answer=answer):
                answer_label = f"Yes ({answer.scope})" if answer.approved else "No"
                yield Section(to_single_line(f"{answer_label} to {entry.call_id}, by {answer.by}"), answer.note)
            case entries.ResultEntry(result=result):
                text = re.sub(r"\A<tool_output .*\n|\n</tool_output>", "", result.text)
                heading = f"Outcome of {to_single_line(result.call_id)}: {entry.outcome}, {entry.seconds:.1f} s"
                yield Section(heading, _truncate_text(text, full))
            case entries.CompactionEntry():
                yield Section("The conversation was compacted for the model", _truncate_text(entry.summary, full))
            case entries.EndEntry():
                yield Section(f"The run ended: {entry.status}", entry.error or "", timestamp=entry.time)


def _build_setup_section(setup: entries.SetupEntry) -> Section:
    options = {"config": setup.config, **setup.overrides, "--allow": " ".join(setup.allow)}
    details = "".join(f", {name} {value}" for name, value in options.items() if value)
    return Section(to_single_line(f"In {setup.cwd}{details}"))


def _build_block_sections(blocks: Sequence[Block], full: bool) -> Iterator[Section]:
    for block in blocks:
        match block:
            case Text() if block.text.strip():
                body = _truncate_text(block.text, full) if block.source == "attachment" else block.text
                yield Section(_SOURCE_LABELS.get(block.source, block.source), body.strip("\n"), is_turn=True)
            case Image():
                yield Section(f"Attachment: {to_single_line(block.media_type)}", is_turn=True)
            case Thinking() if full:
                yield Section("Model, thinking", block.text, is_turn=True)
            case ToolUse():
                yield Section(to_single_line(f"Call {block.id}: {block.name}"), to_json(block.arguments), is_turn=True)


def _truncate_text(text: str, full: bool) -> str:
    if full:
        return text
    lines = text[:_MAX_EXCERPT_CHARACTERS].split("\n")
    excerpt = "\n".join(lines[:_MAX_EXCERPT_LINES])
    if excerpt == text:
        return text
    return f"{excerpt}\n[{len(text) - len(excerpt):,} more characters; --full shows them]"
