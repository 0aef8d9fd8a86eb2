"""The adapter for Anthropic's Messages API."""

import anthropic

from doorkeep.config.models import ModelSettings
from doorkeep.errors import ModelError
from doorkeep.messages import Image, JSONObject, StopReason, Text, ToolResult, ToolUse, Usage
from doorkeep.models.adapters.base import Adapter, AssistantBlock, build_schema_prompt, strip_trailing_thinking
from doorkeep.models.adapters.claude_thinking import parse_model_id, resolve_thinking
from doorkeep.models.adapters.parser import ReplyParser, StreamError
from doorkeep.models.api_client import ApiClient
from doorkeep.models.client import Request
from doorkeep.models.json_values import encode_json, get_token_count

_API_VERSION = "2026-10-21"
_THINKING_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_DEFAULT_MAX_TOKENS = 16_000  # This API requires `max_tokens`.
_STOP_REASONS: dict[str, StopReason] = {
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "max_tokens",
    "refusal": "refusal",
    "pause_turn": "pause",
}


class MessagesAdapter(Adapter):
    connection_errors = (*Adapter.connection_errors, anthropic.APIConnectionError)

    def __init__(self, settings: ModelSettings) -> None:
        url_without_query = (settings.base_url or "").partition("?")[0]
        has_version_suffix = url_without_query.rstrip("/").endswith("/v1")
        path = "/messages" if has_version_suffix else "/v1/messages"
        api_client = ApiClient(settings, anthropic.AsyncAnthropic, path, {"anthropic-version": _API_VERSION})
        super().__init__(settings, api_client)
        self.field_renames = {"stop": "stop_sequences"} | self.field_renames
        self._drops_stale_thinking = False

    def create_parser(self) -> ReplyParser:
        return MessagesParser()

    def prepare_retry(self, error: ModelError) -> bool:
        """Newer models bind thinking blocks to the request prefix, which compaction or a new tool list changes."""
        # The API has no error code for this, so the match is on the provider's message.
        if "bound to a different conversation" not in str(error):
            return False
        if not self._drops_stale_thinking:
            self._drops_stale_thinking = True
            headers = self.api_client.headers
            headers["anthropic-beta"] = ",".join([*headers.get_list("anthropic-beta"), _THINKING_BINDING_BETA])
        return True

    def build_options(self, request: Request, tool_choice: str | None) -> JSONObject:
        model = parse_model_id(request.model)
        effort = self.resolve_effort(request)
        thinking, effort = resolve_thinking(model, effort, request.thinking_budget, request.max_output_tokens)
        if self._drops_stale_thinking and thinking.get("type", "adaptive") in ("adaptive", "enabled"):
            thinking = {"type": "adaptive", **thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        if tool_choice == "required":
            can_force_call = not model.requires_thinking and thinking.get("type") != "enabled"
            tool_choice = "any" if can_force_call else None
        output_config: JSONObject = {"effort": effort} if effort else {}
        system = request.system
        if request.response_schema is not None:
            if schema := _convert_schema(request.response_schema):
                output_config["format"] = {"type": "json_schema", "schema": schema}
            else:
                system += "\n\n" + build_schema_prompt(request.response_schema)
        return {
            "system": system.strip() or None,
            "max_tokens": request.max_output_tokens or _DEFAULT_MAX_TOKENS + thinking.get("budget_tokens", 0),
            "tool_choice": {"type": tool_choice} if tool_choice else None,
            "temperature": request.temperature,
            "thinking": thinking or None,
            "output_config": output_config or None,
        }

    def convert_tool(self, name: str, description: str, schema: JSONObject) -> JSONObject:
        return {"name": name, "description": description, "input_schema": schema}

    def convert_assistant_turn(self, blocks: list[AssistantBlock], is_same_author: bool) -> list[JSONObject]:
        content: list[JSONObject] = []
        for block in strip_trailing_thinking(blocks):
            if isinstance(block, Text):
                content.append(_convert_content(block))
            elif isinstance(block, ToolUse):
                call_id = self.convert_call_id(block.id)
                name = self.sanitize_tool_name(block)
                content.append({"type": "tool_use", "id": call_id, "name": name, "input": block.arguments})
            elif signature := block.opaque.get("signature"):
                content.append({"type": "thinking", "thinking": block.text, "signature": signature})
            elif redacted_data := block.opaque.get("redacted"):
                content.append({"type": "redacted_thinking", "data": redacted_data})
        return [{"role": "assistant", "content": content}]

    def convert_user_turn(self, results: list[ToolResult], content: list[Text | Image]) -> list[JSONObject]:
        blocks = [self._convert_result(result) for result in results]
        blocks += [_convert_content(block) for block in content]
        return [{"role": "user", "content": blocks}]

    def _convert_result(self, result: ToolResult) -> JSONObject:
        blocks = self.filter_content([Text(result.text), *result.images]) or [Text("(no output)")]
        return {
            "type": "tool_result",
            "tool_use_id": self.convert_call_id(result.call_id),
            "content": [_convert_content(block) for block in blocks],
            "is_error": result.is_error,
        }


def _convert_content(block: Text | Image) -> JSONObject:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    return {"type": "image", "source": {"type": "base64", "media_type": block.media_type, "data": block.data}}


def _convert_schema(schema: JSONObject) -> JSONObject | None:
    """Return `schema` in the form that the API enforces, or None if it cannot be converted."""
    try:
        strict_schema = anthropic.transform_schema(schema)
    except ValueError, TypeError, AttributeError:
        return None
    # The transformation forbids additional properties, so an object without `properties` could only be empty.
    return None if b'"properties":{}' in encode_json(strict_schema) else strict_schema


class MessagesParser(ReplyParser):
    def __init__(self) -> None:
        super().__init__()
        self._token_counts: JSONObject = {}

    def parse_event(self, event: JSONObject) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._parse_block(event.get("index"), event["delta"])
            case "content_block_start":
                self._parse_block(event.get("index"), event["content_block"])
            case "message_start":
                self._parse_usage(event["message"].get("usage"))
            case "message_delta":
                self._parse_usage(event.get("usage"))
                self._parse_stop_reason(event["delta"].get("stop_reason"))
            case "message_stop":
                self.has_ended = True
            case event_type if event_type == "error" or event.get("error"):
                raise StreamError(event)

    def parse_response(self, response: JSONObject) -> None:
        for index, block in enumerate(response["content"]):
            self._parse_block(index, block)
        self._parse_usage(response.get("usage"))
        self._parse_stop_reason(response.get("stop_reason") or "end_turn")

    def _parse_block(self, index: int | None, fragment: JSONObject) -> None:
        """Parse a block or a delta. `index` identifies the block, because some servers interleave blocks."""
        match fragment["type"]:
            case "text_delta" | "text":
                self.ensure_block("text", index)
                self.append_fragment("text", fragment.get("text"), index)
            case "thinking_delta" | "signature_delta" | "thinking":
                self.append_fragment("thinking", fragment.get("thinking"), index)
                opaque = self.ensure_block("thinking", index).opaque
                if signature := fragment.get("signature"):
                    opaque["signature"] = opaque.get("signature", "") + signature
            case "redacted_thinking":
                self.ensure_block("thinking", index).opaque["redacted"] = fragment["data"]
            case "tool_use":
                arguments = fragment.get("input")
                self.update_call(
                    index, fragment.get("id"), fragment.get("name"), None if arguments == {} else arguments
                )
            case "input_json_delta" if ("tool_use", index) in self.blocks:  # Server-side tool calls are ignored.
                self.update_call(index, arguments=fragment["partial_json"])

    def _parse_stop_reason(self, reason: str | None) -> None:
        if reason:
            self.stop_reason = _STOP_REASONS.get(reason, "end")
        if reason == "schema_enforcement_failed":
            self.call_fault = "the provider could not constrain the reply to its schema"

    def _parse_usage(self, usage: JSONObject | None) -> None:
        if not usage:
            return
        # The values are cumulative totals, not increments.
        self._token_counts |= {name: value for name, value in usage.items() if value}
        cache_read_tokens = get_token_count(self._token_counts, "cache_read_input_tokens")
        cache_write_tokens = get_token_count(self._token_counts, "cache_creation_input_tokens")
        self.usage = Usage(
            input_tokens=get_token_count(self._token_counts, "input_tokens") + cache_read_tokens + cache_write_tokens,
            output_tokens=get_token_count(self._token_counts, "output_tokens"),
            cache_read_tokens=cache_read_tokens,
            cache_write_tokens=cache_write_tokens,
            reasoning_tokens=get_token_count(self._token_counts, "output_tokens_details", "thinking_tokens"),
        )
