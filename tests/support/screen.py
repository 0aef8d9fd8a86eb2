"""Runs the command in a real pseudo-terminal."""

import os
import pty
import re
import select
import subprocess
import time

from support.project import COMMAND

# Makes the terminal the command's controlling terminal, so that Ctrl-C reaches it.
_ATTACH_SCRIPT = (
    "import fcntl, os, sys, termios; fcntl.ioctl(2, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
)


class PseudoTerminal:
    def __init__(self, *argv, cwd, stdin=None, env=None):
        self._master_descriptor, slave_descriptor = pty.openpty()
        self.process = subprocess.Popen(
            [COMMAND[0], "-S", "-c", _ATTACH_SCRIPT, *COMMAND, *map(str, argv)],
            cwd=cwd,
            env=os.environ | {"NO_COLOR": "1"} | (env or {}),
            stdin=slave_descriptor if stdin is None else stdin,
            stdout=slave_descriptor,
            stderr=slave_descriptor,
            start_new_session=True,
        )
        os.close(slave_descriptor)
        self._output = b""
        self._search_offset = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master_descriptor)

    @property
    def text(self):
        return self._output.decode(errors="replace").replace("\r\n", "\n")

    def send_keys(self, keys):
        os.write(self._master_descriptor, keys.encode())

    def wait_for_output(self, pattern):
        """Wait for `pattern` to appear after the previous match, and return its match."""
        deadline = time.monotonic() + 60
        while not (match := re.compile(pattern).search(self.text, self._search_offset)):
            assert self._read_output(deadline), f"{pattern!r} did not appear in:\n{self.text}"
        self._search_offset = match.end()
        return match

    def wait_for_exit(self):
        deadline = time.monotonic() + 60
        while self._read_output(deadline):
            pass
        assert "Traceback" not in self.text, self.text
        return self.process.wait(10)

    def _read_output(self, deadline):
        if not select.select([self._master_descriptor], [], [], max(0, deadline - time.monotonic()))[0]:
            return False
        try:
            chunk = os.read(self._master_descriptor, 65536)
        except OSError:
            return False
        self._output += chunk
        return bool(chunk)
