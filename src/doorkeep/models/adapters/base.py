"""The logic that all adapters share: building a request body from cached encodings, and streaming the response."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from string import ascii_letters, digits
from typing import ClassVar

import anyio
import httpx2

from doorkeep.config.models import ModelSettings
from doorkeep.errors import ModelError
from doorkeep.messages import (
    IMAGE_TYPES,
    Block,
    Image,
    JSONObject,
    Message,
    Text,
    Thinking,
    ToolResult,
    ToolSpec,
    ToolUse,
)
from doorkeep.models.adapters.parser import ReplyParser, StreamError
from doorkeep.models.api_client import ApiClient
from doorkeep.models.client import MessageStart, ModelClient, Request, StreamEvent
from doorkeep.models.json_values import encode_json
from doorkeep.models.providers import merge_mappings
from doorkeep.models.sse import EventSplitter

type AssistantBlock = Text | Thinking | ToolUse

MAX_STREAM_BYTES = 256 << 20  # 500,000 tokens at 500 bytes per event.
DRAIN_TIMEOUT = 0.25  # In seconds.
_IMAGE_PLACEHOLDER = Text("[Image omitted: this model does not support images.]", "host")
_CALL_ID_ALPHABET = ascii_letters + digits


class Adapter(ModelClient, ABC):
    history_field: ClassVar[bytes] = b"messages"
    connection_errors: ClassVar[tuple[type[Exception], ...]] = (httpx2.HTTPError, OSError)

    def __init__(self, settings: ModelSettings, api_client: ApiClient) -> None:
        self.settings = settings
        self.api_client = api_client
        self.field_renames = settings.rename
        self._call_id_pattern = re.compile(settings.call_id_pattern)
        # This must include every setting that affects the encoding of a message or a tool.
        self._cache_key_prefix = repr(
            (
                settings.api,
                settings.vision,
                settings.call_id_pattern,
                settings.max_tool_description,
                settings.needs_reasoning_content,
                settings.needs_call_signature,
                settings.needs_turn_after_results,
            )
        )

    @abstractmethod
    def create_parser(self) -> ReplyParser: ...

    @abstractmethod
    def build_options(self, request: Request, tool_choice: str | None) -> JSONObject:
        """Return the body's fields other than the model, tools and history. Fields that are None are not sent."""

    @abstractmethod
    def convert_tool(self, name: str, description: str, schema: JSONObject) -> JSONObject: ...

    @abstractmethod
    def convert_assistant_turn(self, blocks: list[AssistantBlock], is_same_author: bool) -> list[JSONObject]:
        """Opaque fields may be sent only if `is_same_author`, which means that this model generated `blocks`."""

    @abstractmethod
    def convert_user_turn(self, results: list[ToolResult], content: list[Text | Image]) -> list[JSONObject]: ...

    def build_history(self, request: Request, turns: list[tuple[str, bytes]]) -> list[bytes]:
        """Return the items of `history_field`. `turns` contains each message's role and encoding."""
        return [encoded_turn for _, encoded_turn in turns]

    def prepare_retry(self, error: ModelError) -> bool:
        """Adjust later requests to avoid `error`, if possible. Return whether to resend the failed request."""
        return False

    def build_body(self, request: Request) -> bytes:
        """Encode `request` with the stable fields first, so that consecutive requests share a byte prefix."""
        author = self._format_author(request)
        cache_key = self._cache_key_prefix + author
        turns = self._encode_messages(request.messages, author, cache_key)
        history = b",".join(self.build_history(request, turns))

        is_choice_supported = request.tool_choice in self.settings.tool_choices
        if request.tool_choice == "none" and not is_choice_supported:
            tools = b""  # Omitting the tools has the same effect as `none`.
        else:
            tools = self._encode_tools(request.tools, cache_key)
        sends_choice = tools and is_choice_supported and request.tool_choice != "auto"
        options = self._resolve_options(request, request.tool_choice if sends_choice else None)

        leading_fields = {"model": request.model}
        for name in ("system", "instructions"):
            if name in options:
                leading_fields[name] = options.pop(name)
        prefix = encode_json(leading_fields).removesuffix(b"}")
        suffix = encode_json(options | {"stream": True}).removeprefix(b"{")
        return b'%b,%b"%b":[%b],%b' % (prefix, tools, self.history_field, history, suffix)

    async def stream(self, request: Request) -> AsyncGenerator[StreamEvent]:
        response = await self._send_request(request)
        errors = self.api_client.errors
        parser = self.create_parser()
        splitter = EventSplitter()
        chunks = response.aiter_bytes()
        byte_count = 0
        try:
            yield MessageStart(self._format_author(request))
            while not parser.has_ended:
                chunk = await anext(chunks, None)
                if chunk is None:
                    parser.parse_remainder(splitter, errors)
                    break
                byte_count += len(chunk)
                if byte_count > MAX_STREAM_BYTES:
                    raise errors.build_error(f"sent more than {MAX_STREAM_BYTES >> 20} MB in one reply")
                parser.parse_events(splitter.feed_chunk(chunk))
                for event in parser.pending_events:
                    yield event
                parser.pending_events.clear()
            # The connection is reusable only if the response is read to its end.
            with anyio.move_on_after(DRAIN_TIMEOUT), suppress(*self.connection_errors):
                async for _ in chunks:
                    pass
            parser.finish_reply()
        except Exception as error:
            model_error = self._convert_error(error)
            model_error.usage = parser.usage
            raise model_error from None
        finally:
            await self.api_client.transport.release_response(response)
        for event in parser.pending_events:
            yield event

    async def aclose(self) -> None:
        await self.api_client.transport.aclose()

    def resolve_effort(self, request: Request) -> str | None:
        if not request.effort:
            return request.effort
        return self.settings.efforts.get(request.effort, request.effort)

    def convert_call_id(self, call_id: str) -> str:
        """Return `call_id` if the endpoint accepts it, or else a nine-character hash, which every endpoint accepts."""
        if self._call_id_pattern.fullmatch(call_id):
            return call_id
        digest = sha256(encode_json(call_id)).digest()
        return "".join(_CALL_ID_ALPHABET[byte % len(_CALL_ID_ALPHABET)] for byte in digest[:9])

    def sanitize_tool_name(self, call: ToolUse) -> str:
        """Return a valid name for `call`. A model can generate a name that its provider rejects in the history."""
        return re.sub("[^A-Za-z0-9_-]", "_", call.name[:64]) or "unnamed"

    def filter_content(self, blocks: Iterable[Block]) -> list[Text | Image]:
        """Return the non-blank text and the images in `blocks`, with a placeholder for each unsupported image."""
        content: list[Text | Image] = []
        for block in blocks:
            if isinstance(block, Image):
                is_supported = self.settings.vision and block.media_type in IMAGE_TYPES
                content.append(block if is_supported else _IMAGE_PLACEHOLDER)
            elif isinstance(block, Text) and block.text.strip():
                content.append(block)
        return content

    async def _send_request(self, request: Request) -> httpx2.Response:
        try:
            return await self.api_client.post_body(self.build_body(request))
        except ModelError as error:
            if not self.prepare_retry(error):
                raise
            return await self.api_client.post_body(self.build_body(request))

    def _format_author(self, request: Request) -> str:
        return f"{self.settings.provider}/{request.model}"

    def _encode_messages(self, messages: Sequence[Message], author: str, cache_key: str) -> list[tuple[str, bytes]]:
        turns: list[tuple[str, bytes]] = []
        for message in messages:
            encoded_turn = message.encoded.get(cache_key)
            if encoded_turn is None:
                encoded_turn = encode_json(self._convert_message(message, author))[1:-1]  # Without the brackets.
                message.encoded[cache_key] = encoded_turn
            if encoded_turn:
                turns.append((message.role, encoded_turn))
        return turns

    def _convert_message(self, message: Message, author: str) -> list[JSONObject]:
        if message.role != "assistant":
            results = [block for block in message.blocks if isinstance(block, ToolResult)]
            content = self.filter_content(message.blocks)
            if not content and not results:
                content = [Text("(empty)")]
            return self.convert_user_turn(results, content)
        if not message.calls and not message.text.strip():
            return []
        is_same_author = message.author == author
        blocks: list[AssistantBlock] = []
        for block in message.blocks:
            match block:
                case ToolUse():
                    blocks.append(block)
                case Text() if block.text.strip():
                    blocks.append(block)
                case Thinking() if is_same_author:
                    blocks.append(block)
        return self.convert_assistant_turn(blocks, is_same_author)

    def _encode_tools(self, specs: Sequence[ToolSpec], cache_key: str) -> bytes:
        if not specs:
            return b""
        for spec in specs:
            if cache_key not in spec.encoded:
                description = spec.description[: self.settings.max_tool_description]
                spec.encoded[cache_key] = encode_json(self.convert_tool(spec.name, description, spec.schema))
        return b'"tools":[%b],' % b",".join([spec.encoded[cache_key] for spec in specs])

    def _resolve_options(self, request: Request, tool_choice: str | None) -> JSONObject:
        """Apply the `omit`, `rename` and `body` settings to the result of `build_options`."""
        options = self.build_options(request, tool_choice)
        omitted_names = self.settings.omit
        options = {name: value for name, value in options.items() if value is not None and name not in omitted_names}
        return merge_mappings(self._rename_fields(options), self._rename_fields(self.settings.body))

    def _rename_fields(self, fields: JSONObject) -> JSONObject:
        return {self.field_renames.get(name, name): value for name, value in fields.items()}

    def _convert_error(self, error: Exception) -> ModelError:
        errors = self.api_client.errors
        if isinstance(error, ModelError):
            return error
        if isinstance(error, StreamError):
            with suppress(ValueError, RecursionError):
                return errors.build_api_error(error.body)
        if isinstance(error, self.connection_errors):
            return errors.build_error("sent a truncated reply", str(error), retryable=True)
        # For speed, the parsers do not validate an event's structure. A malformed event can raise any exception.
        hint = f"Check that the endpoint implements the model's `api`, which is `{self.settings.api}`."
        return errors.build_error("sent a malformed reply", type(error).__name__, hint, retryable=True)


def format_result_text(result: ToolResult) -> str:
    """Return the text of `result` for an API that has no error flag."""
    text = result.text if result.text.strip() else "(no output)"
    if result.is_error and text[:5].lower() != "error":
        return f"Error: {text}"
    return text


def strip_trailing_thinking(blocks: list[AssistantBlock]) -> list[AssistantBlock]:
    """Remove the thinking blocks that end a truncated reply, which some APIs reject."""
    last_index = max(index for index, block in enumerate(blocks) if not isinstance(block, Thinking))
    return blocks[: last_index + 1]


def build_schema_prompt(schema: JSONObject) -> str:
    """Return the prompt for an endpoint that cannot enforce `schema`. The host always validates the answer."""
    return f"Answer with JSON that matches this schema: {encode_json(schema).decode()}"


def build_data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"
