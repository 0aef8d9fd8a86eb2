"""Renders streamed Markdown as terminal lines. Each complete block is rendered only once."""

import re
from collections.abc import Callable, Iterator

from markdown_it import MarkdownIt
from rich import markdown
from rich.color import ColorSystem
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.theme import Theme

from doorkeep.cli.ui.output import is_color_enabled
from doorkeep.text import escape_controls

_MAX_BLOCK_LENGTH = 6000  # In characters. A longer block is rendered in chunks.
_MAX_PREVIEW_LENGTH = 1500  # In characters, counted from the end of the incomplete block.
_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")

# Each disabled rule would hide text or a link target, or decode text into terminal control characters.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable(["entity", "autolink", "image", "reference"])


class _Heading(markdown.Heading):
    LEVEL_ALIGN = {}


class _CodeBlock(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True, padding=(0, 0, 0, 2))


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = False
            for column in table.columns:
                column.overflow = "fold"  # An ellipsis would hide the rest of the cell.
            yield table


class _Markdown(markdown.Markdown):
    elements = markdown.Markdown.elements | {
        "heading_open": _Heading,
        "fence": _CodeBlock,
        "code_block": _CodeBlock,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)  # Link targets are printed as text.
        self.parsed = _PARSER.parse(text)
        for token in self._flatten_tokens(self.parsed):
            if token.type == "softbreak":
                token.type = "hardbreak"  # Line breaks in a chat reply are preserved.


_CONSOLE = Console(theme=Theme({"markdown.code": "cyan", "markdown.code_block": "none"}))


def render_markdown(text: str, width: int) -> list[str]:
    options = _CONSOLE.options.update_width(max(10, width - 1))
    rows = _CONSOLE.render_lines(_Markdown(escape_controls(text)), options, pad=False)
    lines = ["".join(_render_segments(row)).rstrip() for row in rows]
    rendered_text = "\n".join(lines).strip("\n")
    return rendered_text.split("\n") if rendered_text else []


def _render_segments(segments: list[Segment]) -> Iterator[str]:
    color_system = ColorSystem.STANDARD if is_color_enabled() else None
    for text, style, _ in Segment.simplify(segments):
        yield style.render(text, color_system=color_system) if style and text.strip() else text


class MarkdownStream:
    """Splits streamed text into blocks, and calls `on_block(text, is_continuation)` for each complete block."""

    def __init__(self, on_block: Callable[[str, bool], None]) -> None:
        self._on_block = on_block
        self._block = ""  # The complete lines of the current block.
        self._partial_line = ""
        self._opening_fence = ""  # The first line of the current code block, or "" outside of one.
        self._is_after_blank_line = False
        self._is_continuation = False

    @property
    def pending_text(self) -> str:
        """The incomplete block, or only its end if it exceeds `_MAX_PREVIEW_LENGTH`."""
        text = self._block + self._partial_line
        if len(text) <= _MAX_PREVIEW_LENGTH:
            return text
        tail = text[-_MAX_PREVIEW_LENGTH:]
        return f"{self._opening_fence}\n" + tail[tail.find("\n") + 1 :]

    def feed_text(self, text: str) -> None:
        *lines, self._partial_line = (self._partial_line + text).split("\n")
        for line in lines:
            self._add_line(line)
        if len(self._partial_line) > _MAX_BLOCK_LENGTH:
            self._split_partial_line()

    def flush(self) -> None:
        self._add_line(self._partial_line)
        self._partial_line = ""
        self._opening_fence = ""
        self._emit_block()

    def _split_partial_line(self) -> None:
        """Split the line at its last space, or at its end if the remainder would exceed the preview."""
        line, _, remainder = self._partial_line.rpartition(" ")
        if len(remainder) > _MAX_PREVIEW_LENGTH:
            line = self._partial_line
            remainder = ""
        self._partial_line = remainder
        self._add_line(line)

    def _add_line(self, line: str) -> None:
        if self._is_after_blank_line and line[:1].strip():
            self._emit_block()
        self._block += f"{line}\n"
        if fence_match := _FENCE.match(line):
            self._update_fence(line, fence_match[1])
        self._is_after_blank_line = not self._opening_fence and not line.strip()
        if len(self._block) > _MAX_BLOCK_LENGTH:
            self._emit_block()
            if self._opening_fence:
                self._block = f"{self._opening_fence.strip()}\n"
            self._is_continuation = not self._is_after_blank_line

    def _update_fence(self, line: str, delimiter: str) -> None:
        if not self._opening_fence:
            self._opening_fence = line[:100]
            return
        opening_match = _FENCE.match(self._opening_fence)
        if line.strip() == delimiter and opening_match and opening_match[1] in delimiter:
            self._opening_fence = ""

    def _emit_block(self) -> None:
        if self._block.strip():
            self._on_block(self._block, self._is_continuation)
        self._block = ""
        self._is_continuation = False
