import asyncio

import job
from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from agents.mcp import MCPServerManager, MCPServerStdio
from openai import AsyncOpenAI


async def main():
    set_tracing_disabled(True)
    servers = [
        MCPServerStdio(entry, name=name, cache_tools_list=True, client_session_timeout_seconds=120)
        for name, entry in job.SERVERS.items()
    ]
    async with MCPServerManager(servers, connect_in_parallel=True, strict=True) as manager:
        model = OpenAIChatCompletionsModel("bench", AsyncOpenAI(base_url=job.URL, api_key="unused"))
        agent = Agent(name="bench", instructions=job.SYSTEM_PROMPT, model=model, mcp_servers=manager.active_servers)

        async def run_task(task):
            result = Runner.run_streamed(agent, task, max_turns=job.MAX_STEPS)
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    job.text_deltas.append(event.data.delta)
            return result.final_output

        await job.run_tasks(run_task)


asyncio.run(main())
