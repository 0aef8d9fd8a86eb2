"""Tests the adapters against the llama.cpp server, which implements all three APIs."""

from contextlib import AsyncExitStack
from pathlib import Path

import platformdirs
import pytest

from doorkeep.errors import ModelError
from doorkeep.messages import Message, Text, ToolResult, ToolSpec
from doorkeep.models.client import Request
from doorkeep.models.lookup import open_model, resolve_model
from support.clients import APIS

pytestmark = pytest.mark.real_model
PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [ToolSpec("list_files", "List a directory.", PATH_SCHEMA), ToolSpec("read_file", "Read a file.", PATH_SCHEMA)]
TOOL_RESULTS = {"list_files": "notes/memo-7.txt", "read_file": "The code word is heliotrope."}
SYSTEM_PROMPT = "You know nothing of a file until you have read it."
TASK = "List the directory notes, read the one file in it, and tell me the code word."


@pytest.fixture(scope="module")
async def clients():
    options = {"cache_dir": platformdirs.user_cache_path("doorkeep"), "notify": print}
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(open_model(resolve_model("local", {}, {}, Path()), **options))
        client_by_api = {}
        for api in APIS:
            settings = server.settings.model_copy(update={"provider": "llama.cpp", "api": api})
            model = await stack.enter_async_context(open_model(settings, **options))
            client_by_api[api] = model.client
        yield client_by_api


async def complete_with_retry(client, request):
    try:
        return await client.complete(request)
    except ModelError as error:  # The server may close a connection while it is being reused.
        assert error.retryable
        return await client.complete(request)


@pytest.mark.parametrize("apis", [*([api] * 3 for api in APIS), APIS, APIS[::-1]], ids="-".join)
async def test_task_with_two_calls_completes(clients, apis):
    history = [Message("user", (Text(TASK),))]
    for api in apis:
        reply = await complete_with_retry(
            clients[api], Request("local", history, 100, SYSTEM_PROMPT, TOOLS, temperature=0)
        )
        history.append(reply.message)
        if calls := reply.message.calls:
            history.append(Message("tool", tuple(ToolResult(call.id, TOOL_RESULTS[call.name]) for call in calls)))
    assert [call.name for message in history for call in message.calls] == ["list_files", "read_file"]
    assert (reply.stop, "heliotrope" in reply.message.text) == ("end", True)
