import asyncio

import job
from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


async def handle_events(context, events):
    async for event in events:
        if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
            job.text_deltas.append(event.delta.content_delta)
        elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
            job.text_deltas.append(event.part.content)


async def main():
    servers = [MCPToolset(StdioTransport(**entry, keep_alive=False)) for entry in job.SERVERS.values()]
    model = OpenAIChatModel("bench", provider=OpenAIProvider(base_url=job.URL, api_key="unused"))
    async with job.open_servers(servers), Agent(model, instructions=job.SYSTEM_PROMPT, toolsets=servers) as agent:

        async def run_task(task):
            limits = UsageLimits(request_limit=job.MAX_STEPS)
            return (await agent.run(task, usage_limits=limits, event_stream_handler=handle_events)).output

        await job.run_tasks(run_task)


asyncio.run(main())
