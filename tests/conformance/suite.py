"""Runs the suite for one revision: `suite.py REVISION DIRECTORY`. Its mock servers require a network namespace.

The suite starts all scenarios concurrently. Forty interpreters importing the SDK would take a minute and break the
scenario that measures a delay, so they run sequentially in this process, each with a new DOORKEEP_HOME and `Host`.
"""

import asyncio
import json
import os
import shlex
import sys
from pathlib import Path

from driver import run_scenario

SCENARIO_TIMEOUT = 30  # The suite's default timeout in seconds, measured from when the scenario acquires the lock.


async def main(revision, directory):
    scenario_lock = asyncio.Lock()
    errors = {}

    async def handle_relay(reader, writer):
        scenario, url, context = (await reader.readline()).decode().split(" ", 2)
        async with scenario_lock:
            os.environ["DOORKEEP_HOME"] = str(directory / "homes" / scenario)
            try:
                await asyncio.wait_for(run_scenario(url, json.loads(context)), SCENARIO_TIMEOUT)
                errors[scenario] = ""
            except Exception as error:
                errors[scenario] = f"{type(error).__name__}: {error}"
        writer.write(errors[scenario].encode())
        writer.close()

    async with await asyncio.start_server(handle_relay, "127.0.0.1", 0) as server:
        relay_argv = [
            sys.executable,
            "-S",
            str(Path(__file__).with_name("relay.py")),
            server.sockets[0].getsockname()[1],
        ]
        options = ["--requirements", revision, "--timeout", "600000", "--output-dir", directory / "results"]
        process = await asyncio.create_subprocess_exec(
            "conformance", "client", "--command", shlex.join(map(str, relay_argv)), *options
        )
        exit_code = await process.wait()
    (directory / "errors.json").write_text(json.dumps(errors, indent=1))
    return exit_code


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1], Path(sys.argv[2]))))
