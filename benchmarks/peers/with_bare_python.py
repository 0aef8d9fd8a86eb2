"""The baseline: only the standard library, without validation, a journal or error handling."""

import asyncio
import itertools
import json
from subprocess import PIPE
from urllib.parse import urlsplit

import job

request_ids = itertools.count()
pending_requests = {}
reader_tasks = []


async def send_request(server, method, **params):
    request_id = next(request_ids)
    future = asyncio.get_running_loop().create_future()
    pending_requests[request_id] = future
    request = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
    server.stdin.write(json.dumps(request).encode() + b"\n")
    return await future


async def read_responses(server):
    async for line in server.stdout:
        response = json.loads(line)
        pending_requests.pop(response["id"]).set_result(response["result"])


async def start_server(command, args):
    server = await asyncio.create_subprocess_exec(command, *args, stdin=PIPE, stdout=PIPE, limit=1 << 30)
    reader_tasks.append(asyncio.create_task(read_responses(server)))
    listing = await send_request(server, "tools/list")
    return server, listing["tools"]


async def stream_deltas(reader, writer, request):
    body = json.dumps(request).encode()
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
    await reader.readuntil(b"\r\n\r\n")
    while True:
        chunk_size = int(await reader.readline(), 16)
        chunk = await reader.readexactly(chunk_size + 2)  # Each chunk ends with CRLF.
        if chunk_size == 0:
            return
        for event in chunk.strip().split(b"\n\n"):
            if event != b"data: [DONE]":
                for choice in json.loads(event.removeprefix(b"data: "))["choices"]:
                    yield choice["delta"]


async def main():
    listings = await asyncio.gather(*(start_server(**entry) for entry in job.SERVERS.values()))
    server_by_tool = {}
    tools = []
    for server, server_tools in listings:
        for tool in server_tools:
            server_by_tool[tool["name"]] = server
            function = {"name": tool["name"], "description": tool["description"], "parameters": tool["inputSchema"]}
            tools.append({"function": function})
    url = urlsplit(job.URL)

    async def execute_call(call):
        name = call["function"]["name"]
        arguments = json.loads(call["function"]["arguments"])
        result = await send_request(server_by_tool[name], "tools/call", name=name, arguments=arguments)
        return {"role": "tool", "tool_call_id": call["id"], "content": result["content"][0]["text"]}

    async def run_task(task):
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        messages = [{"role": "user", "content": task}]
        while True:
            calls = []
            fragments = []
            async for delta in stream_deltas(reader, writer, {"stream": True, "tools": tools, "messages": messages}):
                calls += delta.get("tool_calls", ())
                fragments.append(delta.get("content", ""))
            if not calls:
                writer.close()
                job.text_deltas += fragments
                return "".join(fragments)
            messages.append({"role": "assistant", "tool_calls": calls})
            messages += await asyncio.gather(*map(execute_call, calls))

    await job.run_tasks(run_task)
    for server, _ in listings:
        server.stdin.close()
    await asyncio.gather(*(server.wait() for server, _ in listings))


asyncio.run(main())
