import asyncio

import job

from doorkeep import Host
from doorkeep.events import TextDelta


def handle_event(event):
    if isinstance(event, TextDelta):
        job.text_deltas.append(event.text)


async def main():
    async with Host.from_config("bench.yaml") as host:

        async def run_task(task):
            return (await host.run(task, on_event=handle_event)).output

        await job.run_tasks(run_task)


asyncio.run(main())
