"""The adapter for OpenAI's Responses API. Requests set `store: false`."""

from openai import AsyncOpenAI

from doorkeep.config.models import ModelSettings
from doorkeep.messages import Image, JSONObject, Text, ToolResult, ToolUse, Usage
from doorkeep.models.adapters.base import (
    Adapter,
    AssistantBlock,
    build_data_url,
    format_result_text,
    strip_trailing_thinking,
)
from doorkeep.models.adapters.parser import ReplyParser, StreamError
from doorkeep.models.api_client import ApiClient
from doorkeep.models.client import Request
from doorkeep.models.json_values import encode_json, get_token_count

_MIN_OUTPUT_TOKENS = 16  # The API rejects a smaller `max_output_tokens`.


class ResponsesAdapter(Adapter):
    history_field = b"input"

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, ApiClient(settings, AsyncOpenAI, "/responses"))

    def create_parser(self) -> ReplyParser:
        return ResponsesParser()

    def build_options(self, request: Request, tool_choice: str | None) -> JSONObject:
        effort = self.resolve_effort(request)
        max_output_tokens = request.max_output_tokens
        if max_output_tokens:
            max_output_tokens = max(max_output_tokens, _MIN_OUTPUT_TOKENS)
        schema = request.response_schema
        text_format = {"type": "json_schema", "name": "result", "schema": schema, "strict": False}
        return {
            "instructions": request.system or None,
            "store": False,
            "max_output_tokens": max_output_tokens,
            "tool_choice": tool_choice,
            "temperature": request.temperature,
            "reasoning": {"effort": effort} if effort else None,
            "text": None if schema is None else {"format": text_format},
        }

    def convert_tool(self, name: str, description: str, schema: JSONObject) -> JSONObject:
        return {"type": "function", "name": name, "description": description, "parameters": schema, "strict": False}

    def convert_assistant_turn(self, blocks: list[AssistantBlock], is_same_author: bool) -> list[JSONObject]:
        items: list[JSONObject] = []
        phase_fields: JSONObject = {}
        for block in strip_trailing_thinking(blocks):
            if isinstance(block, Text):
                content = [{"type": "output_text", "text": block.text}]
                items.append({"type": "message", "role": "assistant", "content": content, **phase_fields})
                phase_fields = {}
            elif isinstance(block, ToolUse):
                call_fields = {"call_id": self.convert_call_id(block.id), "name": self.sanitize_tool_name(block)}
                items.append(
                    {"type": "function_call", **call_fields, "arguments": encode_json(block.arguments).decode()}
                )
            elif "item" in block.opaque:
                items.append(block.opaque["item"])
            elif "phase" in block.opaque:
                phase_fields = block.opaque
        return items

    def convert_user_turn(self, results: list[ToolResult], content: list[Text | Image]) -> list[JSONObject]:
        items: list[JSONObject] = []
        for result in results:
            text = format_result_text(result)
            output = _convert_content([Text(text), *self.filter_content(result.images)]) if result.images else text
            items.append(
                {"type": "function_call_output", "call_id": self.convert_call_id(result.call_id), "output": output}
            )
        if content:
            items.append({"role": "user", "content": _convert_content(content)})
        return items


def _convert_content(blocks: list[Text | Image]) -> list[JSONObject]:
    items: list[JSONObject] = []
    for block in blocks:
        if isinstance(block, Text):
            items.append({"type": "input_text", "text": block.text})
        else:
            items.append({"type": "input_image", "image_url": build_data_url(block), "detail": "auto"})
    return items


class ResponsesParser(ReplyParser):
    def parse_event(self, event: JSONObject) -> None:
        key = event.get("output_index", event.get("item_id"))  # llama.cpp sends no `output_index`.
        event_type = event.get("type")
        match event_type:
            case "response.output_text.delta" | "response.refusal.delta":
                self.append_fragment("text", event["delta"], key)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.append_fragment("thinking", event["delta"], key)
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                self.append_fragment("thinking", "\n\n", key)
            case "response.function_call_arguments.delta":
                self.update_call(key, arguments=event["delta"])
            case "response.output_item.added" | "response.output_item.done":
                item = event["item"]
                if key is None:
                    key = item.get("id") or item.get("call_id")
                self._start_item(key, item)
                if event_type == "response.output_item.done":
                    self._complete_item(key, item)
            case "response.completed" | "response.incomplete" | "response.failed":
                self.parse_response(event["response"])
            case _ if event_type == "error" or event.get("error"):
                raise StreamError(event)

    def parse_response(self, response: JSONObject) -> None:
        if usage := response.get("usage"):
            self.usage = Usage(
                get_token_count(usage, "input_tokens"),
                get_token_count(usage, "output_tokens"),
                get_token_count(usage, "input_tokens_details", "cached_tokens"),
                get_token_count(usage, "input_tokens_details", "cache_write_tokens"),
                get_token_count(usage, "output_tokens_details", "reasoning_tokens"),
            )
        if response.get("error") or response.get("status") in ("failed", "cancelled"):
            raise StreamError(response.get("error") or "the response failed")
        if not self.blocks:
            for index, item in enumerate(response["output"]):
                self._start_item(index, item)
                self._complete_item(index, item)
        if response.get("status") == "incomplete":
            is_filtered = (response.get("incomplete_details") or {}).get("reason") == "content_filter"
            self.stop_reason = "refusal" if is_filtered else "max_tokens"
        self.stop_reason = self.stop_reason or "end"
        self.has_ended = True

    def _start_item(self, key: object, item: JSONObject) -> None:
        if item["type"] == "function_call":
            self.update_call(key, item.get("call_id"), item.get("name"))
        elif item["type"] == "reasoning":
            self.ensure_block("thinking", key)
        elif item.get("phase") and ("text", key) not in self.blocks:
            # `phase` must be resent with the text, so it is stored in an empty thinking block before the text.
            self.ensure_block("thinking", key).opaque["phase"] = item["phase"]

    def _complete_item(self, key: object, item: JSONObject) -> None:
        """Add the content of a finished `item` that no delta delivered."""
        match item["type"]:
            case "function_call" if item.get("arguments"):
                self._complete_call(key, item["arguments"])
            case "reasoning":
                self._complete_reasoning(key, item)
            case "message":
                self._complete_message(key, item.get("content") or [])

    def _complete_call(self, key: object, arguments: object) -> None:
        block = self.update_call(key)
        if not block.fragments:
            self.update_call(key, arguments=arguments)
        elif isinstance(arguments, str):
            block.fragments = [arguments]

    def _complete_reasoning(self, key: object, item: JSONObject) -> None:
        block = self.ensure_block("thinking", key)
        content = item.get("content") or []
        if not block.fragments:
            sections = item.get("summary") or content
            self.append_fragment("thinking", "\n\n".join(section["text"] for section in sections), key)
        # An item with only an id cannot be resent, because the provider stored nothing under that id.
        if item.get("encrypted_content") or content:
            block.opaque["item"] = {name: value for name, value in item.items() if name != "status"}

    def _complete_message(self, key: object, content: list[JSONObject]) -> None:
        if ("text", key) not in self.blocks:
            text = "".join(section.get("text") or section.get("refusal", "") for section in content)
            self.append_fragment("text", text, key)
        if any(section.get("type") == "refusal" for section in content):
            self.stop_reason = "refusal"
