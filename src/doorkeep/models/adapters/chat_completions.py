"""The adapter for the Chat Completions API, including the providers' variations of it."""

import math
from typing import Any

from openai import AsyncOpenAI

from doorkeep.config.models import ModelSettings
from doorkeep.messages import Image, JSONObject, StopReason, Text, Thinking, ToolResult, ToolUse, Usage
from doorkeep.models.adapters.base import (
    Adapter,
    AssistantBlock,
    build_data_url,
    build_schema_prompt,
    format_result_text,
)
from doorkeep.models.adapters.parser import ReplyParser, StreamError
from doorkeep.models.api_client import ApiClient
from doorkeep.models.client import Request
from doorkeep.models.json_values import encode_json, get_token_count, normalize_call_id, parse_arguments
from doorkeep.models.reply_builder import PartialBlock

_STOP_REASONS: dict[str, StopReason] = {
    **dict.fromkeys(("length", "max_tokens", "model_length", "model_context_window_exceeded"), "max_tokens"),
    **dict.fromkeys(("content_filter", "sensitive", "safety", "refusal"), "refusal"),
}
_ERROR_FINISH_REASONS = ("error", "abort", "insufficient_system_resource", "malformed_function_call")
# The placeholder signature that Gemini accepts for a call that another model generated.
_PLACEHOLDER_SIGNATURE = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
_SEPARATOR_TURN = {"role": "assistant", "content": "I have the results."}


class ChatAdapter(Adapter):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, ApiClient(settings, AsyncOpenAI, "/chat/completions"))

    def create_parser(self) -> ReplyParser:
        return ChatParser(self.settings.sends_finish_reason)

    def build_options(self, request: Request, tool_choice: str | None) -> JSONObject:
        response_format: JSONObject = {"type": self.settings.response_format}
        if self.settings.response_format == "json_schema":
            response_format["json_schema"] = {"name": "result", "schema": request.response_schema}
        return {
            "stream_options": {"include_usage": True},
            "max_tokens": request.max_output_tokens,
            "tool_choice": tool_choice,
            "temperature": request.temperature,
            "seed": request.seed,
            "response_format": None if request.response_schema is None else response_format,
            **self._build_reasoning_options(self.resolve_effort(request), request.thinking_budget),
        }

    def _build_reasoning_options(self, effort: str | None, budget: int | None) -> JSONObject:
        match self.settings.effort_field:
            case "reasoning" if budget and effort != "none":
                return {"reasoning": {"max_tokens": budget}}
            case "reasoning" if effort:
                return {"reasoning": {"effort": effort}}
            case "thinking" if effort == "none":
                return {"thinking": {"type": "disabled"}}
            case "thinking" if effort:
                return {"thinking": {"type": "enabled"}, "reasoning_effort": effort}
        return {"reasoning_effort": effort}

    def convert_tool(self, name: str, description: str, schema: JSONObject) -> JSONObject:
        return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}

    def build_history(self, request: Request, turns: list[tuple[str, bytes]]) -> list[bytes]:
        if request.response_schema is not None and self.settings.response_format == "json_object":
            turns.append(
                ("user", encode_json({"role": "user", "content": build_schema_prompt(request.response_schema)}))
            )
        items = [encode_json({"role": "system", "content": request.system})] if request.system else []
        previous_role = ""
        for role, turn in turns:
            if previous_role == "tool" and role == "user" and self.settings.needs_turn_after_results:
                items.append(encode_json(_SEPARATOR_TURN))
            items.append(turn)
            previous_role = role
        return items

    def convert_assistant_turn(self, blocks: list[AssistantBlock], is_same_author: bool) -> list[JSONObject]:
        text = "".join(block.text for block in blocks if isinstance(block, Text))
        turn: JSONObject = {"role": "assistant", "content": text or None}
        for block in blocks:
            if isinstance(block, Thinking):
                turn |= _convert_thinking(block, text)
        if self.settings.needs_reasoning_content:
            turn.setdefault("reasoning_content", "")
        calls = [block for block in blocks if isinstance(block, ToolUse)]
        if calls:
            is_signed = is_same_author and any(call.opaque for call in calls)
            turn["tool_calls"] = [self._convert_call(call, is_signed) for call in calls]
        return [turn]

    def _convert_call(self, call: ToolUse, is_signed: bool) -> JSONObject:
        function = {"name": self.sanitize_tool_name(call), "arguments": encode_json(call.arguments).decode()}
        tool_call: JSONObject = {"id": self.convert_call_id(call.id), "type": "function", "function": function}
        if is_signed:
            tool_call |= call.opaque
        elif self.settings.needs_call_signature:
            tool_call |= _PLACEHOLDER_SIGNATURE
        return tool_call

    def convert_user_turn(self, results: list[ToolResult], content: list[Text | Image]) -> list[JSONObject]:
        turns: list[JSONObject] = []
        # A tool message cannot contain images, so they are sent in a user message after the last result.
        image_content: list[Text | Image] = []
        for result in results:
            call_id = self.convert_call_id(result.call_id)
            attachments = self.filter_content(result.images)
            placeholders = [block.text for block in attachments if isinstance(block, Text)]
            images = [block for block in attachments if isinstance(block, Image)]
            text = "\n".join([format_result_text(result), *placeholders])
            turns.append({"role": "tool", "tool_call_id": call_id, "content": text})
            if images:
                image_content += [Text(f"Images from the result of call {call_id}:"), *images]
        content = image_content + content
        if content:
            if turns and self.settings.needs_turn_after_results:
                turns.append(_SEPARATOR_TURN)
            turns.append({"role": "user", "content": _convert_content(content)})
        return turns


def _convert_thinking(block: Thinking, reply_text: str) -> JSONObject:
    """Return the message fields that resend `block` in the format in which it was received."""
    if details := block.opaque.get("reasoning_details"):
        return {"reasoning_details": details}
    field = block.opaque.get("field")
    if field == "content":
        content: list[JSONObject] = [{"type": "thinking", "thinking": [{"type": "text", "text": block.text}]}]
        if reply_text:
            content.append({"type": "text", "text": reply_text})
        return {"content": content}
    return {field: block.text} if field else {}


def _convert_content(blocks: list[Text | Image]) -> str | list[JSONObject]:
    texts = [block.text for block in blocks if isinstance(block, Text)]
    if len(texts) == len(blocks):
        return "\n\n".join(texts)  # Some endpoints accept only a string.
    items: list[JSONObject] = []
    for block in blocks:
        if isinstance(block, Text):
            items.append({"type": "text", "text": block.text})
        else:
            items.append({"type": "image_url", "image_url": {"url": build_data_url(block)}})
    return items


class ChatParser(ReplyParser):
    def __init__(self, sends_finish_reason: bool) -> None:
        super().__init__()
        self._sends_finish_reason = sends_finish_reason
        self._calls: list[PartialBlock] = []
        self._call_key_by_index: dict[object, int] = {}
        self._call_key_by_id: dict[str, int] = {}

    def parse_event(self, event: JSONObject) -> None:
        choices = event.get("choices")
        choice = choices[0] if choices else {}
        usage = event.get("usage") or choice.get("usage")
        if not usage and event.get("x_groq"):
            usage = event["x_groq"].get("usage")
        if usage:
            self._parse_usage(usage)
        if event.get("error") or choice.get("error") or event.get("object") == "error":
            raise StreamError(choice if choice.get("error") else event)
        if delta := choice.get("delta"):
            text = delta.get("content")
            if len(delta) == 1 and type(text) is str:  # The fast path, for nearly every event.
                self.append_fragment("text", text)
            else:
                self._parse_delta(delta)
        if finish_reason := choice.get("finish_reason"):
            if finish_reason.lower().endswith(_ERROR_FINISH_REASONS):
                raise StreamError(f"`finish_reason` is `{finish_reason}`")
            if self.stop_reason in (None, "end"):
                self.stop_reason = _STOP_REASONS.get(finish_reason.lower(), "end")

    def parse_response(self, response: JSONObject) -> None:
        if not response.get("choices"):
            raise StreamError(response)
        choice = response["choices"][0]
        message = choice["message"]
        calls = [{**call, "index": index} for index, call in enumerate(message.get("tool_calls") or ())]
        delta = {**message, "tool_calls": calls}
        self.stop_reason = "end"
        self.parse_event({**response, "choices": [{**choice, "delta": delta}]})

    def finish_reply(self) -> None:
        if self.has_ended and not self._sends_finish_reason:
            self.stop_reason = self.stop_reason or "end"
        super().finish_reply()

    def _parse_delta(self, delta: JSONObject) -> None:
        field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        self._append_thinking(field, delta.get(field))
        for detail in delta.get("reasoning_details") or ():
            self._parse_reasoning_detail(detail)
        content = delta.get("content")
        if isinstance(content, list):
            for item in content:
                for thinking_item in item.get("thinking") or ():
                    self._append_thinking("content", thinking_item.get("text"))
                self.append_fragment("text", item.get("text"))
        else:
            self.append_fragment("text", content)
        if delta.get("refusal"):
            self.append_fragment("text", delta["refusal"])
            self.stop_reason = "refusal"
        for fragment in delta.get("tool_calls") or ():
            self._parse_call_fragment(fragment)

    def _append_thinking(self, field: str, text: str | None) -> None:
        if text:
            self.append_fragment("thinking", text)
            self.ensure_block("thinking").opaque.setdefault("field", field)

    def _parse_reasoning_detail(self, detail: JSONObject) -> None:
        """Add an entry of OpenRouter's `reasoning_details`. Text entries are fragmented; encrypted ones are not."""
        details = self.ensure_block("thinking").opaque.setdefault("reasoning_details", [])
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        previous_detail = details[-1] if details else None
        if (
            not field
            or previous_detail is None
            or any(previous_detail.get(key) != detail.get(key) for key in ("type", "index"))
        ):
            details.append(detail)
            return
        text = (previous_detail.get(field) or "") + (detail.get(field) or "")
        previous_detail.update({key: value for key, value in detail.items() if value})
        previous_detail[field] = text

    def _parse_call_fragment(self, fragment: JSONObject) -> None:
        """Add `fragment` to its call. Endpoints omit, repeat or change `index` and `id`, so neither is sufficient."""
        function = fragment.get("function") or {}
        index = fragment.get("index")
        call_id = normalize_call_id(fragment.get("id"))
        name = function.get("name")
        arguments = function.get("arguments")
        if index is None:
            last_key = len(self._calls) - 1 if self._calls else None
            call_key = self._call_key_by_id.get(call_id, last_key)
        else:
            call_key = self._call_key_by_index.get(index)
            if call_key is None and not name:
                call_key = self._call_key_by_id.get(call_id)
        if call_key is None or (name and _starts_new_call(self._calls[call_key], call_id, name, arguments)):
            call_key = len(self._calls)
            self._calls.append(self.ensure_block("tool_use", call_key))
        self._call_key_by_index[index] = call_key
        if call_id:
            self._call_key_by_id[call_id] = call_key
        opaque = self.update_call(call_key, call_id, name, arguments).opaque
        for field, value in fragment.items():
            if value and field not in ("index", "id", "type", "function"):
                opaque[field] = value

    def _parse_usage(self, usage: JSONObject) -> None:
        prompt_tokens = get_token_count(usage, "prompt_tokens")
        completion_tokens = get_token_count(usage, "completion_tokens")
        # Gemini includes thinking tokens only in `total_tokens`.
        unlisted_tokens = (
            max(get_token_count(usage, "total_tokens") - prompt_tokens - completion_tokens, 0) if prompt_tokens else 0
        )
        if prompt_tokens or completion_tokens:
            self.usage = Usage(
                prompt_tokens,
                completion_tokens + unlisted_tokens,
                get_token_count(usage, "prompt_tokens_details", "cached_tokens")
                or get_token_count(usage, "prompt_cache_hit_tokens"),
                get_token_count(usage, "prompt_tokens_details", "cache_write_tokens"),
                get_token_count(usage, "completion_tokens_details", "reasoning_tokens") or unlisted_tokens,
            )
        cost = usage.get("cost")
        upstream_cost: Any = 0
        if usage.get("is_byok"):  # With the user's upstream API key, `cost` is only OpenRouter's fee.
            upstream_cost = (usage.get("cost_details") or {}).get("upstream_inference_cost")
        if _is_valid_cost(cost) and _is_valid_cost(upstream_cost):
            self.cost = usage["cost"] + upstream_cost


def _is_valid_cost(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _starts_new_call(call: PartialBlock, call_id: str, name: str, arguments: Any) -> bool:
    """Return whether a fragment with `name` starts a new call, although its index or id refers to `call`."""
    if not call.name:
        return False
    if name != call.name or (call_id and call.id and call_id != call.id):
        return True
    starts_object = isinstance(arguments, dict) or (isinstance(arguments, str) and arguments.startswith("{"))
    if not starts_object or not call.fragments:
        return False
    _, fault = parse_arguments(call.text)
    return fault is None
