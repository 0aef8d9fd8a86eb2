"""Formats a text file for read_file as pages of numbered lines. Secrets are masked before truncation."""

import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import BinaryIO, NamedTuple

from doorkeep_servers.errors import ToolError
from doorkeep_servers.toolkit import PAGE_CHARS

PAGE_LINES = 500
MAX_SECRET_LINES = 128  # The context that is masked with a page, in case a secret crosses the page boundary.
MAX_SECRET_CHARS = 8_000
LOADED_LINE_CHARS = PAGE_CHARS + 2 * MAX_SECRET_CHARS

UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # The representation of errors="surrogateescape".


class Line(NamedTuple):
    text: str
    skipped_chars: int = 0  # The length of the remainder of the line, which is not loaded.


def read_page(file: BinaryIO, path: str, start_line: int, max_lines: int, mask: Callable[[str], str]) -> str:
    lines = _read_lines(file)
    preceding_lines = deque(enumerate(islice(lines, start_line - 1), 1), maxlen=MAX_SECRET_LINES)
    page = collect_page(lines, start_line, max_lines)
    if preceding_lines and not page:
        raise ToolError(f"{path} ends at line {preceding_lines[-1][0]}. Use a smaller start_line.")
    following_lines = list(islice(lines, MAX_SECRET_LINES))
    window = [*(line for _, line in preceding_lines), *page, *following_lines]
    masked_lines = mask("\n".join(line.text for line in window)).split("\n")[len(preceding_lines) :]
    output = []
    for index, line in enumerate(page):
        output.append(f"{start_line + index}\t{_truncate_line(masked_lines[index], line.skipped_chars)}")
    if any(map(UNDECODED_BYTE.search, output)):
        output.append("[This file is not UTF-8: each \ufffd is a byte that could not be decoded.]")
    if following_lines:
        output.append(f"[More follows: call read_file with start_line={start_line + len(page)}.]")
    return UNDECODED_BYTE.sub("\ufffd", "\n".join(output)) or "[The file is empty.]"


def collect_page(lines: Iterable[Line], start_line: int = 1, max_lines: int = PAGE_LINES) -> list[Line]:
    page: list[Line] = []
    char_count = 0
    for line_number, line in enumerate(lines, start_line):
        page.append(line)
        char_count += len(f"{line_number}\t{line.text}\n")
        if len(page) == max_lines or char_count >= PAGE_CHARS:
            break
    return page


def _read_lines(file: BinaryIO) -> Iterator[Line]:
    """Only LF and CRLF end a line, as in search_files and git."""
    stream = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape", newline="\n")
    while text := stream.readline(LOADED_LINE_CHARS):
        chunk = text
        skipped_chars = 0
        while chunk and not chunk.endswith("\n"):
            chunk = stream.readline(LOADED_LINE_CHARS)
            skipped_chars += len(_strip_ending(chunk))
        yield Line(_strip_ending(text), skipped_chars)


def _strip_ending(line: str) -> str:
    return line[:-2] if line.endswith("\r\n") else line.removesuffix("\n")


def _truncate_line(masked_line: str, skipped_chars: int) -> str:
    length = len(masked_line)
    if skipped_chars:
        # The end of a partially loaded line can be the prefix of a secret, which the mask does not recognise.
        length = max(0, length - MAX_SECRET_CHARS)
    length = min(length, PAGE_CHARS)
    omitted_chars = len(masked_line) - length + skipped_chars
    if not omitted_chars:
        return masked_line
    return f"{masked_line[:length]} [{omitted_chars} more characters in this line are not shown.]"
