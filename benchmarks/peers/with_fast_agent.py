import json
from pathlib import Path

import job
from fast_agent import FastAgent
from fast_agent.utils.async_utils import run_coroutine  # Uses uvloop, like the fast-agent command.

config = {
    "default_model": "generic.bench",
    "generic": {"base_url": job.URL, "api_key": "unused"},
    "mcp": {"servers": job.SERVERS},
    "logger": {"type": "none"},
}
Path("fast-agent.yaml").write_text(json.dumps(config))
# `isolated` disables skills, plugins, session history, file logging and telemetry.
fast_agent = FastAgent("bench", config_path="fast-agent.yaml", parse_cli_args=False, quiet=True, isolated=True)


# With `use_history=False`, one agent can run concurrent tasks over the same connections.
@fast_agent.agent(name="bench", instruction=job.SYSTEM_PROMPT, servers=list(job.SERVERS), use_history=False)
async def main():
    async with fast_agent.run() as app:
        app.bench.add_stream_listener(lambda chunk: job.text_deltas.append(chunk.text))
        await job.run_tasks(app.bench.send)


run_coroutine(main())
