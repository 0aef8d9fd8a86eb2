import asyncio

import job
from agno.agent import Agent
from agno.models.openai.like import OpenAILike
from agno.tools.mcp import MCPTools
from mcp import StdioServerParameters


async def main():
    # "auto" selects the latest protocol version, with which agno does not ping before each call.
    servers = [
        MCPTools(name=name, server_params=StdioServerParameters(**entry), protocol_mode="auto", timeout_seconds=120)
        for name, entry in job.SERVERS.items()
    ]
    async with job.open_servers(servers):
        model = OpenAILike(id="bench", base_url=job.URL, api_key="unused")
        agent = Agent(model=model, instructions=job.SYSTEM_PROMPT, tools=servers, telemetry=False)

        async def run_task(task):
            fragments = [
                event.content async for event in agent.arun(task, stream=True, session_id=task) if event.content
            ]
            job.text_deltas += fragments
            return "".join(fragments)

        await job.run_tasks(run_task)


asyncio.run(main())
