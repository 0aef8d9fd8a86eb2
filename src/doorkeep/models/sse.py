"""Parses server-sent events from a byte stream with arbitrary chunk boundaries."""

import json
from codecs import BOM_UTF8
from typing import Any

from pydantic_core import from_json


class EventSplitter:
    def __init__(self) -> None:
        self.non_event_data = bytearray()  # A non-streaming JSON response or an error page.
        self._buffered_chunks: list[bytes] = []
        self._data_lines: list[bytes] = []

    def feed_chunk(self, chunk: bytes) -> list[bytes]:
        """Return the payload of each event that `chunk` completes."""
        self._buffered_chunks.append(chunk)
        if b"\n" not in chunk and b"\r" not in chunk:
            return []
        lines = b"".join(self._buffered_chunks).splitlines(keepends=True)
        # A trailing \r may be the start of \r\n, so its line also stays buffered.
        self._buffered_chunks = [] if chunk.endswith(b"\n") else [lines.pop()]
        payloads = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data_lines.append(line[5:])
            elif line.isspace():
                if payload := b"".join(self._data_lines).strip():
                    payloads.append(payload)
                self._data_lines.clear()
            elif line.startswith(BOM_UTF8 + b"data:"):
                self._data_lines.append(line[8:])
            else:
                line = line.removeprefix(BOM_UTF8)
                if not line.startswith((b":", b"event:", b"id:", b"retry:")):
                    self.non_event_data += line
        return payloads


def parse_json(payload: bytes) -> Any:
    try:
        return from_json(payload)
    except ValueError:
        # `from_json` rejects a lone surrogate, which occurs when a token boundary splits a surrogate pair.
        return json.loads(payload.decode(errors="surrogateescape"), strict=False)
