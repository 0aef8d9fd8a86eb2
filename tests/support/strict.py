"""Mock endpoints that reject the requests that each provider is documented to reject.

`await run_conversation(provider, tools)` runs a multi-step conversation against one, and raises at the first rejection.
The validation rules are independent of doorkeep's provider table.
"""

import json
import re
from itertools import chain
from pathlib import Path

from doorkeep.config.models import ModelSettings
from doorkeep.messages import Image, Message, Text, Thinking, ToolResult, ToolUse
from doorkeep.models.client import Request
from doorkeep.models.lookup import open_model, resolve_model
from support.endpoint import Endpoint, RawResponse, error_reply
from support.streams import Call, Turn, encode_events, generate_chat_events

API_KEY = "mock-api-key-0123456789"
MODELS = {
    "openai-compatible": "some-model",
    "openrouter": "anthropic/claude-opus-5.5",
    "openai": "gpt-6.2",
    "azure": "my-deployment",
    "anthropic": "claude-opus-5-5",
    "gemini": "gemini-3-pro",
    "deepseek": "deepseek-reasoner",
    "glm": "glm-5.2",
    "groq": "openai/gpt-oss-120b",
    "mistral": "magistral-medium-latest",
    "ollama": "qwen3",
    "llama.cpp": "model",
    "vllm": "Qwen/Qwen3-8B",
    "lmstudio": "qwen3-8b",
}
PIXEL_IMAGE = Image("image/png", "iVBORw0KGgo=")
# The field in which each provider sends reasoning and expects it to be resent. The default is `reasoning_content`.
REASONING_FIELDS = {
    "openrouter": "reasoning_details",
    "mistral": "content",
    **dict.fromkeys(("groq", "ollama", "vllm"), "reasoning"),
}
MISTRAL_FIELDS = {"model", "messages", "stream", "tools", "tool_choice", "max_tokens", "temperature", "random_seed"}
MISTRAL_FIELDS |= {"reasoning_effort", "response_format"}


class ValidationFailure(Exception):
    pass


def require_condition(condition, error_message):
    if not condition:
        raise ValidationFailure(error_message)


def iterate_subschemas(schema):
    if not isinstance(schema, dict):
        return
    yield schema
    for key, value in schema.items():
        if key in ("properties", "patternProperties", "$defs", "definitions"):
            children = value.values()
        elif key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not"):
            children = value if isinstance(value, list) else [value]
        else:
            continue
        for child in children:
            yield from iterate_subschemas(child)


def check_tools(provider, tools):
    """`tools` is a list of (name, description, schema) tuples."""
    limit = {"openai": 128, "azure": 128, "groq": 128, "gemini": 512}.get(provider)
    require_condition(limit is None or len(tools) <= limit, f"more than {limit} tools")
    require_condition(len({name for name, _, _ in tools}) == len(tools), "tool names must be unique")
    for name, description, schema in tools:
        require_condition(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name), f"invalid tool name {name}")
        require_condition(provider != "gemini" or name[0].isalpha(), f"{name} must start with a letter")
        require_condition(provider != "azure" or len(description) <= 1024, f"{name}: description too long")
        require_condition(schema.get("type") == "object", f"{name}: the root must be an object")
        require_condition(not schema.keys() & {"anyOf", "oneOf", "allOf"}, f"{name}: a combinator at the root")
        for node in iterate_subschemas(schema):
            require_condition(provider not in ("glm", "azure") or "$ref" not in node, f"{name}: $ref")
            if provider in ("gemini", "openrouter"):
                require_condition(node.get("type") != "array" or "items" in node, f"{name}: an array without items")
                require_condition(not isinstance(node.get("type"), list), f"{name}: a list of types")
                require_condition("$schema" not in node, f"{name}: $schema")


def check_call(provider, call_id, name, arguments):
    pattern = {"mistral": "[A-Za-z0-9]{9}", "anthropic": "[A-Za-z0-9_-]+", "openrouter": "[A-Za-z0-9_-]+"}
    require_condition(re.fullmatch(pattern.get(provider, ".{1,40}"), call_id), f"invalid call id {call_id!r}")
    require_condition(re.fullmatch("[A-Za-z0-9_-]{1,64}", name), f"invalid name in the history: {name!r}")
    require_condition(isinstance(arguments, dict), "arguments must be an object")


def check_chat(provider, body):
    functions = [tool["function"] for tool in body.get("tools", [])]
    check_tools(
        provider, [(function["name"], function["description"], function["parameters"]) for function in functions]
    )
    require_condition(
        functions or not body.keys() & {"tools", "tool_choice"}, "tools or tool_choice is set, but there are no tools"
    )
    require_condition(None not in body.values(), "a null field")
    if provider in ("openai", "azure"):
        require_condition(
            not functions or body.get("reasoning_effort") == "none", "tools with reasoning require /v1/responses"
        )
    unsupported_limit_field = "max_tokens" if provider in ("openai", "azure", "groq") else "max_completion_tokens"
    require_condition(unsupported_limit_field not in body, f"{unsupported_limit_field} is rejected or ignored")
    choices = {"glm": ["auto"], "ollama": [], "deepseek": ["auto", "none"]}.get(provider, ["auto", "none", "required"])
    require_condition("tool_choice" not in body or body["tool_choice"] in choices, "unsupported tool_choice")
    require_condition(
        provider != "mistral" or body.keys() <= MISTRAL_FIELDS, f"extra fields {body.keys() - MISTRAL_FIELDS}"
    )
    if provider in ("deepseek", "glm"):
        require_condition(body.get("reasoning_effort", "low") in ("low", "high", "max"), "unknown effort")
        require_condition(body.get("response_format", {}).get("type") != "json_schema", "only json_object is supported")
    pending_call_ids = []
    previous_role = None
    for index, message in enumerate(body["messages"]):
        role = message["role"]
        require_condition(role != "system" or index == 0, "a system message is allowed only at index 0")
        require_condition(
            provider != "mistral" or (previous_role, role) != ("tool", "user"), "user directly after tool"
        )
        previous_role = role
        if role == "tool":
            require_condition(
                pending_call_ids and message["tool_call_id"] == pending_call_ids.pop(0), "a result without its call"
            )
            require_condition(isinstance(message["content"], str) and message["content"], "a result must be text")
            continue
        require_condition(not pending_call_ids, "a call without its result")
        calls = message.get("tool_calls", [])
        require_condition(message["content"] or calls, "an empty message")
        extra = message.keys() - {"role", "content", "tool_calls", REASONING_FIELDS.get(provider, "reasoning_content")}
        require_condition(not extra, f"unknown message fields {extra}")
        for call in calls:
            check_call(provider, call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
            require_condition(provider == "gemini" or "extra_content" not in call, "another provider's signature")
            pending_call_ids.append(call["id"])
        if calls and provider == "deepseek":
            require_condition("reasoning_content" in message, "reasoning_content must be passed back")
        if calls and provider == "gemini":
            signature = calls[0].get("extra_content", {}).get("google", {}).get("thought_signature", "")
            require_condition(
                re.match("signed:|skip_thought_signature_validator", signature), "missing thought_signature"
            )
    require_condition(not pending_call_ids, "a call without its result")


def check_messages(provider, body):
    tools = body.get("tools", [])
    check_tools(provider, [(tool["name"], tool["description"], tool["input_schema"]) for tool in tools])
    require_condition(
        not body.keys() & {"temperature", "top_p", "top_k", "seed", "stream_options"}, "an unsupported field"
    )
    require_condition(body.get("max_tokens"), "max_tokens is required")
    require_condition(body.get("thinking", {}).get("type", "adaptive") == "adaptive", "thinking.type must be adaptive")
    require_condition(
        body.get("tool_choice", {}).get("type", "auto") in ("auto", "none"), "tool_choice must be auto or none"
    )
    for node in iterate_subschemas(body.get("output_config", {}).get("format", {}).get("schema")):
        require_condition(
            node.get("type") != "object" or node.get("additionalProperties") is False,
            "additionalProperties must be false",
        )
    require_condition(body["messages"][0]["role"] == "user", "the first message must have the role user")
    pending_call_ids = []
    for message in body["messages"]:
        blocks = message["content"]
        require_condition(
            blocks and "thinking" not in blocks[-1]["type"], "an empty message, or one that ends in thinking"
        )
        require_condition(
            [block.get("tool_use_id") for block in blocks[: len(pending_call_ids)]] == pending_call_ids,
            "results must come first",
        )
        require_condition(
            sum(block["type"] == "tool_result" for block in blocks) == len(pending_call_ids),
            "a result without its call",
        )
        pending_call_ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
        nested_blocks = chain.from_iterable(block.get("content", []) for block in blocks)
        for block in [*blocks, *nested_blocks]:
            require_condition(block["type"] != "text" or block["text"].strip(), "a blank text block")
            require_condition(
                block["type"] != "thinking" or block["signature"] == f"signed:{block['thinking']}", "invalid signature"
            )
            if block["type"] == "image":
                require_condition(
                    re.fullmatch("image/(png|jpeg|gif|webp)", block["source"]["media_type"]), "unknown image type"
                )
            if block["type"] == "tool_use":
                check_call(provider, block["id"], block["name"], block["input"])
    require_condition(not pending_call_ids, "a call without its result")


def check_responses(provider, body):
    tools = body.get("tools", [])
    check_tools(provider, [(tool["name"], tool["description"], tool["parameters"]) for tool in tools])
    require_condition(all(tool["strict"] is False for tool in tools), "strict is the default, and rejects most schemas")
    require_condition(
        not body.keys() & {"temperature", "seed", "max_tokens", "messages", "reasoning_effort"}, "unsupported field"
    )
    require_condition(
        body["store"] is False and body.get("max_output_tokens", 16) >= 16, "invalid store or max_output_tokens"
    )
    pending_call_ids = []
    for item, next_item in zip(body["input"], [*body["input"][1:], {"role": "user"}], strict=True):
        if item.get("type") == "reasoning":
            require_condition(
                item.get("encrypted_content", "").startswith("signed:"), "reasoning that cannot be decrypted"
            )
            require_condition(next_item.get("role") != "user", "reasoning without its following item")
        elif item.get("type") == "function_call":
            check_call(provider, item["call_id"], item["name"], json.loads(item["arguments"]))
            pending_call_ids.append(item["call_id"])
        elif item.get("type") == "function_call_output":
            require_condition(
                pending_call_ids and item["call_id"] == pending_call_ids.pop(0), "a result without its call"
            )
        else:
            prefix = "output_" if item["role"] == "assistant" else "input_"
            require_condition(
                item["content"] and all(part["type"].startswith(prefix) for part in item["content"]), "invalid content"
            )
    require_condition(not pending_call_ids, "a call without its result")


def check_request(provider, body):
    """Raise `ValidationFailure` if `provider` would reject `body`."""
    if provider == "anthropic":
        check_messages(provider, body)
    elif "input" in body:
        check_responses(provider, body)
    else:
        check_chat(provider, body)


def build_reasoning_delta(provider, text):
    field = REASONING_FIELDS.get(provider, "reasoning_content")
    if field == "reasoning_details":
        return {"reasoning": text, field: [{"type": "reasoning.text", "index": 0, "text": text}]}
    if field == "content":
        return {field: [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]}
    return {field: text}


class StrictEndpoint(Endpoint):
    """Calls the first and last tool for `call_step_count` requests, then answers. Its reasoning must be resent."""

    def __init__(self, provider, call_step_count=2):
        super().__init__(self._build_reply)
        self.provider = provider
        self.call_step_count = call_step_count
        self.reasoning_texts = []

    def _build_reply(self, body):
        provider = self.provider
        step = len(self.reasoning_texts)
        try:
            require_condition(self.headers[-1].get("authorization") == f"Bearer {API_KEY}", "invalid API key")
            require_condition(
                provider != "anthropic" or "anthropic-version" in self.headers[-1], "no anthropic-version"
            )
            check_request(provider, body)
            require_condition(
                all(reasoning_text in json.dumps(body) for reasoning_text in self.reasoning_texts),
                "reasoning was not passed back",
            )
        except ValidationFailure as error:
            return error_reply(400, f"{provider}: {error}")
        reasoning_text = f"thought number {step}"
        self.reasoning_texts.append(reasoning_text)
        names = [tool.get("function", tool)["name"] for tool in body.get("tools", [])]
        signature = {"extra_content": {"google": {"thought_signature": f"signed:{reasoning_text}"}}}
        calls = []
        if step < self.call_step_count:
            calls = [Call(name, {}, f"call{step:03}x{index}") for index, name in enumerate(names[:1] + names[-1:])]
        turn = Turn("" if calls else "Done.", tuple(calls), reasoning_text)
        if provider == "gemini":  # Gemini sends no reasoning text, only a signature on the first call.
            turn.thinking = ""
            if calls:
                calls[0].extra = signature
            else:
                self.reasoning_texts.pop()
        if not self.paths[-1].endswith("/chat/completions"):
            return turn
        call_ids = [call.id for call in calls]
        events = generate_chat_events(turn, call_ids, lambda text: build_reasoning_delta(provider, text))
        return RawResponse(encode_events(*events))


async def run_conversation(provider, tools, **overrides):
    """Continue another model's history with two tool steps, a text answer and a JSON answer. Return the history."""
    foreign_call = ToolUse(
        "functions.some/tool:0|" + "x" * 40, tools[0].name, {}, opaque={"extra_content": {"other": 1}}
    )
    history = [
        Message("user", (Text("Look at this.", "typed"), PIXEL_IMAGE)),
        Message("assistant", (Thinking("foreign", {"field": "other", "signature": "x"}), foreign_call), "other/model"),
        Message("tool", (ToolResult(foreign_call.id, "Interrupted.", is_error=True),)),
        Message("assistant", (), "other/model"),
        Message("user", (Text("Go on.", "typed"),)),
    ]
    step_options = [
        {"effort": "high", "tool_choice": "required"},
        {"effort": "medium", "thinking_budget": 2000},
        {"effort": "none"},
        {"tool_choice": "none", "response_schema": {"type": "object", "properties": {"n": {"type": "integer"}}}},
    ]
    with StrictEndpoint(provider) as endpoint:
        entry = {
            "provider": provider,
            "id": MODELS[provider],
            "base_url": endpoint.url,
            "api_key": API_KEY,
            "vision": True,
        }
        settings = resolve_model("m", {"m": ModelSettings(**entry | overrides)}, {}, Path())
        async with open_model(settings, cache_dir=Path(), notify=print) as model:
            offered_tools = tools[: model.max_tools]
            for options in step_options:
                request = Request(
                    settings.id, history, 4000, "Be brief.", offered_tools, temperature=0.5, seed=1, **options
                )
                reply = await model.client.complete(request)
                history.append(reply.message)
                results = tuple(ToolResult(call.id, "", images=(PIXEL_IMAGE,)) for call in reply.message.calls)
                history.append(Message("tool", results) if results else Message("user", (Text("More."),)))
    return history
