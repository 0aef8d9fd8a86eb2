"""Runs a command's coroutine, and turns termination signals into cancellation."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable

import anyio
import click

_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")  # Windows has no SIGHUP.


def run_interruptibly[Result](main: Callable[[], Awaitable[Result]]) -> Result:
    """SIGINT, SIGTERM and SIGHUP cancel `main`, which then cleans up. A second SIGINT or SIGTERM exits immediately.

    A second SIGHUP does not: closing a terminal sends it twice, from the shell and from the kernel.
    """
    previous_handlers = {number: signal.getsignal(number) for number in signal.Signals if number.name in _SIGNAL_NAMES}

    async def run_until_cancelled() -> Result:
        loop = asyncio.get_running_loop()
        with anyio.CancelScope() as scope:

            def handle_signal(signal_number: int, frame: object) -> None:
                if scope.cancel_called and signal_number in (signal.SIGINT, signal.SIGTERM):
                    os._exit(130)  # Each child process has a watchdog that terminates it.
                loop.call_soon_threadsafe(scope.cancel)

            for number, handler in previous_handlers.items():
                is_under_nohup = number.name == "SIGHUP" and handler == signal.SIG_IGN
                if not is_under_nohup:
                    signal.signal(number, handle_signal)
            return await main()
        raise click.Abort

    try:
        return asyncio.run(run_until_cancelled())
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
