import pytest

from doorkeep.errors import ModelError
from doorkeep.messages import ToolSpec
from doorkeep.models.providers import PROVIDERS
from support.strict import MODELS, run_conversation

SCHEMA = {"type": "object", "properties": {"paths": {"type": "array", "items": {"type": "string"}}}}
TOOLS = [ToolSpec(f"server__tool_{number}", "Long. " * 200, SCHEMA) for number in range(130)]


def test_every_provider_has_mock_endpoint():
    assert MODELS.keys() == PROVIDERS.keys() - {"local", "script"}


@pytest.mark.parametrize("provider", MODELS)
async def test_mock_endpoint_accepts_conversation(provider):
    history = await run_conversation(provider, TOOLS)
    replies = [message for message in history if message.author.startswith(provider)]
    assert [(len(reply.calls), reply.text) for reply in replies] == [(2, ""), (2, ""), (0, "Done."), (0, "Done.")]


@pytest.mark.parametrize(
    ("provider", "override", "expected"),
    [
        ("openai", {"api": "chat"}, "require /v1/responses"),
        ("openai", {"omit": []}, "unsupported field"),
        ("azure", {"max_tool_description": None}, "description too long"),
        ("anthropic", {"omit": []}, "unsupported field"),
        ("gemini", {"needs_call_signature": False}, "thought_signature"),
        ("deepseek", {"needs_reasoning_content": False}, "must be passed back"),
        ("deepseek", {"efforts": {}}, "unknown effort"),
        ("deepseek", {"response_format": "json_schema"}, "json_object"),
        ("glm", {"tool_choices": ["auto", "required"]}, "tool_choice"),
        ("groq", {"rename": {}}, "max_tokens"),
        ("groq", {"max_tools": None}, "more than 128"),
        ("mistral", {"omit": []}, "stream_options"),
        ("mistral", {"call_id_pattern": ".+"}, "invalid call id"),
        ("mistral", {"needs_turn_after_results": False}, "user directly after tool"),
    ],
)
async def test_mock_endpoint_rejects_request_without_provider_default(provider, override, expected):
    with pytest.raises(ModelError, match=expected):
        await run_conversation(provider, TOOLS, **override)


@pytest.mark.parametrize(
    ("provider", "schema"),
    [
        ("anthropic", {"type": "object", "oneOf": [SCHEMA]}),
        ("gemini", {"type": "object", "properties": {"a": {"type": "array"}}}),
        ("glm", {"type": "object", "properties": {"a": {"anyOf": [{"$ref": "#"}]}}}),
    ],
)
async def test_mock_endpoint_validates_tool_schemas(provider, schema):
    with pytest.raises(ModelError, match="invalid_schema: "):
        await run_conversation(provider, [ToolSpec("invalid_schema", "", schema)])
