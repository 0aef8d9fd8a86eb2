"""stdout and stderr that record a write error instead of raising it, so that the run can record its end."""

import io
import os
import sys
from collections.abc import Buffer
from typing import Any
lazy import select


class _GuardedOutput(io.RawIOBase):
    """Discards all output after the first write error."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.name = raw.name
        self.error: OSError | None = None

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def isatty(self) -> bool:
        return bool(self._raw.isatty())

    def write(self, data: Buffer, /) -> int:
        if not self.error:
            try:
                while (byte_count := self._raw.write(data)) is None:  # A non-blocking descriptor is full.
                    select.select([], [self._raw], [])
                return int(byte_count)
            except OSError as error:
                self.error = error
        return memoryview(data).nbytes


_outputs: dict[str, _GuardedOutput] = {}


def guard_streams() -> None:
    """Guard the process's own stdout and stderr. A stream that an embedding program has replaced is not changed."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        stream = getattr(sys, name)
        if stream is not getattr(sys, f"__{name}__"):
            continue
        if stream is None:
            # Occupy the closed descriptor, or the next opened file would get it. Writes still fail with EBADF.
            os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
            stream = open(descriptor, "w" if descriptor else "r", closefd=False)  # noqa: SIM115
            setattr(sys, f"__{name}__", stream)
        if descriptor:
            _outputs[name] = _GuardedOutput(getattr(stream.buffer, "raw", stream.buffer))
            buffer = io.BufferedWriter(_outputs[name])
            stream = io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)
        setattr(sys, name, stream)


def get_write_error(name: str) -> OSError | None:
    return _outputs[name].error if name in _outputs else None


def report_write_errors() -> bool:
    """Flush both streams, and return whether any output was lost."""
    sys.stdout.flush()
    if error := get_write_error("stdout"):
        print(
            f"doorkeep: Cannot write to stdout: {error.strerror}. The output is incomplete. "
            "Saved sessions are not affected: see `doorkeep sessions`.",
            file=sys.stderr,
        )
    sys.stderr.flush()
    return any(output.error for output in _outputs.values())
