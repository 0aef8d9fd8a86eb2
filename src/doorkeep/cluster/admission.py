"""Admission of runs to a worker, so that a crash can be attributed to one run."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager


class Admission:
    """A first-in, first-out lock with a shared and an exclusive mode."""

    def __init__(self) -> None:
        self._entry_lock = asyncio.Lock()
        self._run_count = 0
        self._run_exited = asyncio.Event()

    @asynccontextmanager
    async def admit_run(self, *, exclusive: bool) -> AsyncIterator[Callable[[], None]]:
        """Yield an idempotent function that downgrades the run from exclusive to shared."""
        with ExitStack() as exclusion:
            await self._entry_lock.acquire()
            exclusion.callback(self._entry_lock.release)
            while exclusive and self._run_count:
                self._run_exited.clear()
                await self._run_exited.wait()
            if not exclusive:
                exclusion.close()
            self._run_count += 1
            try:
                yield exclusion.close
            finally:
                self._run_count -= 1
                self._run_exited.set()
