"""Tests the converted model, its template and its settings through streamed Chat Completions requests."""

import json

import pytest
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from doorkeep.config.directories import get_cache_directory
from doorkeep.config.models import ModelSettings
from doorkeep.models.local import serve_model
from doorkeep_servers import Options, files
from doorkeep_servers.errors import ToolError

pytestmark = pytest.mark.real_model

SYSTEM_PROMPT = (
    "Use the tools to do the task, one call at a time. "
    "You know nothing about a file until you have read it, so never guess. Answer briefly."
)
SUBMIT_TOOL = {
    "name": "submit_result",
    "description": "Give the final result.",
    "parameters": {"type": "object", "properties": {"codeword": {"type": "string"}}, "required": ["codeword"]},
}


@pytest.fixture(scope="module")
async def model_settings():
    async with serve_model(ModelSettings(provider="local"), cache_dir=get_cache_directory(), notify=print) as settings:
        yield settings


@pytest.fixture
def codeword(tmp_path):
    value = "osprey6053"
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "q7-memo.txt").write_text(f"Meeting on Tuesday.\nThe codeword is {value}.\n")
    return value


async def run_conversation(model_settings, root, task, requires_submission=False):
    """Return the names of the called tools, and the answer or the submitted result."""
    offered_tools = [tool for tool in files.build_tools(Options(root=root)) if tool.name in ("read_file", "list_files")]
    tools = {f"files__{tool.name}": tool for tool in offered_tools}
    specs = [
        {
            "name": name,
            "description": tool.build_definition()["description"],
            "parameters": tool.build_definition()["inputSchema"],
        }
        for name, tool in tools.items()
    ]
    system = SYSTEM_PROMPT
    if requires_submission:
        system += " Give your final answer only by calling submit_result."
        specs.append(SUBMIT_TOOL)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    called_tools = []
    http_client = DefaultAsyncHttpxClient(trust_env=False)
    async with AsyncOpenAI(
        base_url=model_settings.base_url, api_key=model_settings.api_key, http_client=http_client
    ) as client:
        for _ in range(6):
            async with client.chat.completions.stream(
                model="local",
                messages=messages,
                tools=[{"type": "function", "function": spec} for spec in specs],
                temperature=model_settings.temperature,
                max_tokens=200,
                extra_body=model_settings.body,
            ) as stream:
                reply = (await stream.get_final_completion()).choices[0].message
            messages.append(reply.model_dump(exclude_none=True))
            print(messages[-1])
            if not reply.tool_calls:
                if not requires_submission:
                    return called_tools, reply.content
                # The model often returns text before it calls submit_result.
                messages.append({"role": "user", "content": "Call submit_result with the answer."})
                continue
            [call] = reply.tool_calls
            name = call.function.name
            arguments = json.loads(call.function.arguments)
            called_tools.append(name)
            if name == "submit_result":
                return called_tools, arguments
            try:
                output = await tools[name].call(arguments)
            except ToolError as error:
                output = str(error)
            content = f'<tool_output from="files.{tools[name].name}">\n{output}\n</tool_output>'
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
    pytest.fail(f"no answer after {called_tools}")


async def test_model_lists_directory_reads_file_and_answers(model_settings, tmp_path, codeword):
    called_tools, answer = await run_conversation(
        model_settings, tmp_path, "List notes/, read the file in it and tell me the codeword."
    )
    assert (called_tools[0], called_tools[-1]) == ("files__list_files", "files__read_file")
    assert codeword in answer


async def test_model_submits_structured_result(model_settings, tmp_path, codeword):
    called_tools, result = await run_conversation(
        model_settings, tmp_path, "Read notes/q7-memo.txt and find the codeword.", requires_submission=True
    )
    assert called_tools == ["files__read_file", "submit_result"]
    assert result == {"codeword": codeword}
