"""Reads files and piped input as attachments. An attachment never counts as typed by the user."""

import base64
import json
import mimetypes
import select
import sys
from collections.abc import Sequence
from pathlib import Path

from doorkeep.cli.ui.output import print_warning
from doorkeep.errors import UsageError
from doorkeep.messages import IMAGE_TYPES, Image
from doorkeep.text import to_json, to_single_line

MAX_BYTES = 20_000_000
MAX_IMAGE_BYTES = 3_750_000  # 5 MB as base64, which is the limit of some providers.


def frame_attachment(name: str, text: str) -> str:
    return f"<attachment name={to_json(name)}>\n{text}\n</attachment>"


def read_task_attachments(file_names: Sequence[str]) -> list[str | Image]:
    """Read the files of --file, followed by any piped input."""
    files = [read_attachment(name, Path()) for name in file_names]
    return [*files, *read_piped_input()]


def read_attachment(name: str, cwd: Path) -> str | Image:
    display_name = to_single_line(name)
    try:
        with (cwd / name).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot attach {display_name}: {error.strerror}.") from None
    media_type = mimetypes.guess_type(name)[0]
    if media_type not in IMAGE_TYPES:
        text = _decode_text(content, display_name, expected_type="text or an image (PNG, JPEG, GIF or WebP)")
        return frame_attachment(name, text)
    if not 0 < len(content) <= MAX_IMAGE_BYTES:
        raise UsageError(f"The image {display_name} is empty or over 3.75 MB. Attach a copy within that limit.")
    return Image(media_type, base64.b64encode(content).decode())


def read_piped_input() -> list[str]:
    if sys.stdin is None or sys.stdin.isatty():
        return []
    if sys.platform != "win32" and not select.select([sys.stdin], [], [], 2)[0]:
        print_warning("Waiting for the piped input to end. If there is none, add < /dev/null.")
    text = _decode_text(sys.stdin.buffer.read(MAX_BYTES + 1), "The piped input", expected_type="text")
    return [f"<piped_input>\n{text}\n</piped_input>"] if text.strip() else []


def _decode_text(content: bytes, source_name: str, *, expected_type: str) -> str:
    if len(content) > MAX_BYTES:
        raise UsageError(f"{source_name} is over 20 MB. Let the model read it in parts, through a server's file tool.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        if b"\0" in content:
            raise UsageError(f"{source_name} is not {expected_type}.") from None
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{source_name} is not UTF-8 at line {line_number}. Convert it first, as with: iconv -f ENCODING -t UTF-8"
        ) from None
    if "\0" in text:
        raise UsageError(f"{source_name} is not {expected_type}.")
    return text
