"""Buffers a command's output, masks its secrets and then truncates it."""

from collections.abc import Callable

from anyio.abc import ByteReceiveStream

from doorkeep_servers.toolkit import PAGE_CHARS

RETAINED_BYTES = PAGE_CHARS // 2  # Returned from each end of the output.
_BUFFER_BYTES = 64 * 1024  # Buffered at each end, so that `mask_secrets` receives complete secrets.
_MAX_SECRET_BYTES = 32 * 1024


class OutputBuffer:
    """Retains the head and the tail of a stream of any length."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._dropped_bytes = 0

    async def read_stream(self, stream: ByteReceiveStream) -> None:
        async for chunk in stream:
            self._buffer += chunk
            self._dropped_bytes += max(0, len(self._buffer) - 2 * _BUFFER_BYTES)
            del self._buffer[_BUFFER_BYTES:-_BUFFER_BYTES]

    def format_text(self, mask_secrets: Callable[[str], str]) -> str:
        def mask_bytes(data: bytearray) -> bytes:
            return mask_secrets(data.decode(errors="replace")).encode(errors="replace")

        if self._dropped_bytes:
            head = mask_bytes(self._buffer[:_BUFFER_BYTES])
            tail = mask_bytes(self._buffer[_BUFFER_BYTES:])
            total_bytes = len(head) + self._dropped_bytes + len(tail)
            # Next to the dropped bytes there may be a partial secret, which the mask does not recognize.
            head = head[:-_MAX_SECRET_BYTES]
            tail = tail[_MAX_SECRET_BYTES:]
        else:
            head = tail = mask_bytes(self._buffer)
            total_bytes = len(head)
            if total_bytes <= 2 * RETAINED_BYTES:
                return head.decode().rstrip("\n")
        head = head[:RETAINED_BYTES]
        tail = tail[-RETAINED_BYTES:]
        omitted_bytes = total_bytes - len(head) - len(tail)
        marker = f"\n[{omitted_bytes:,} bytes omitted. Redirect the output to a file to see all.]\n"
        return (head + marker.encode() + tail).decode(errors="ignore").rstrip("\n")
