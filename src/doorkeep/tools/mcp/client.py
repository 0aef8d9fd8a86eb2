"""One open MCP session, in any supported protocol version. Importing this module imports the SDK."""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import mcp_types as mcp
from mcp import Client, MCPError
from mcp.client import NotificationFilter
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError
from pydantic_core import to_json

from doorkeep import __version__
from doorkeep.calls import Elicitor, Listing
from doorkeep.deadline import Deadline
from doorkeep.errors import DoorkeepError, ServerError
from doorkeep.invocation import CallLostError, Invocation, ToolOutput
from doorkeep.messages import JSONObject
from doorkeep.owned_task import get_first_cause
from doorkeep.propagation import suppress_baggage
from doorkeep.tools.mcp.compat import SendMessage, apply_workarounds, unwrap_definitions
from doorkeep.tools.mcp.elicitation import ElicitationHandler
from doorkeep.tools.mcp.failures import diagnose_error, translate_request_error
from doorkeep.tools.mcp.results import convert_content
from doorkeep.tools.mcp.transport import MAX_MESSAGE_BYTES, UNREADABLE, Fault, McpTransport
from doorkeep_servers import SELF_TIMED_TOOLS, SESSION_META_KEY

MAX_PAGES = 1000
MAX_ITEMS = 20_000
_FAULT_WAIT_SECONDS = 0.25
_MAX_RESUBSCRIBE_DELAY = 300
_RESOURCE_FIELDS = {"uri", "uri_template", "name", "description", "mime_type"}
_PROMPT_FIELDS = {"name", "description", "arguments"}

# The SDK logs errors that the host also reports. Without a handler, Python would print those records to stderr.
for _logger_name in ("mcp", "client"):
    logging.getLogger(_logger_name).addHandler(logging.NullHandler())


class McpClient:
    def __init__(
        self,
        server_name: str,
        transport: McpTransport,
        *,
        probe_timeout: float,  # Seconds to wait for the response to `server/discover`. 0 skips the probe.
        roots: Sequence[Path],
        elicitor: Elicitor | None,
        on_change: Callable[[], None],
    ) -> None:
        self.transport = transport
        self.excluded_tools: list[str] = []
        self.in_flight_count = 0
        self.needs_health_check = False  # A request was lost or cancelled, and no listing has succeeded since.
        self._server_name = server_name
        self._elicitation_handler = ElicitationHandler(server_name, elicitor)
        self._on_change = on_change
        self._has_resources: bool | None = None

        async def list_roots(context: object) -> mcp.ListRootsResult:
            return mcp.ListRootsResult.model_validate({"roots": [{"uri": root.as_uri()} for root in roots]})

        # Elicitation is always declared, so that a server lists the same tools with and without an elicitor.
        self._client = Client(
            transport.sdk_transport,
            mode="auto" if probe_timeout else "legacy",
            client_info=mcp.Implementation(name="doorkeep", version=__version__),
            elicitation_callback=self._elicitation_handler.handle_request,
            list_roots_callback=list_roots if roots else None,
            message_handler=self._detect_unreadable_message,
            middleware=[
                _send_without_baggage,
                self._normalize_5xx_error,
                partial(apply_workarounds, is_stdio=transport.is_stdio, probe_timeout=probe_timeout),
                NotificationFilter(self._detect_list_change),
            ],
            validate_tool_results=False,  # A schema mismatch would discard the result of a call that has run.
            cache=None,
        )

    @asynccontextmanager
    async def open_session(self) -> AsyncIterator[None]:
        """Raise when the transport closes, so that a crashed server's child processes are killed immediately."""

        async def raise_when_closed() -> None:
            await self.transport.closed.wait()
            fault = self.transport.fault
            raise ConnectionError(fault.message if fault else "the transport closed")

        try:
            async with anyio.create_task_group() as monitor_group:
                monitor_group.start_soon(raise_when_closed)
                async with self._client, anyio.create_task_group() as subscription_group:
                    if self.is_modern:
                        subscription_group.start_soon(self._subscribe_to_changes)
                    yield
                    subscription_group.cancel_scope.cancel()
                monitor_group.cancel_scope.cancel()
        except Exception as group:
            self.transport.close(diagnose_error(get_first_cause(group), self.transport))
            raise
        finally:
            self.transport.closed.set()

    @property
    def protocol_version(self) -> str:
        return self._client.protocol_version

    @property
    def is_modern(self) -> bool:
        return self.protocol_version in MODERN_PROTOCOL_VERSIONS

    async def fetch_listing(self) -> Listing:
        async with self._track_request():
            wrapped_tools = []
            if self._client.server_capabilities.tools:
                wrapped_tools = await _fetch_all_pages(self._client.list_tools, "tools")
            definitions, self.excluded_tools = unwrap_definitions(wrapped_tools)
            self.needs_health_check = False
            return Listing(definitions, self._client.instructions or "")

    async def has_resources(self) -> bool:
        """Python servers declare the `resources` capability even when they have no resources."""
        if self._has_resources is None:
            self._has_resources = False
            async with self._track_request():
                if self._client.server_capabilities.resources:
                    await self._detect_resources()
        return bool(self._has_resources)

    async def call_tool(self, name: str, invocation: Invocation) -> ToolOutput:
        async def report_progress(progress: float, total: float | None, message: str | None) -> None:
            invocation.deadline.restart_timer()
            invocation.on_progress(progress, total, message)

        if self.transport.is_bundled and name in SELF_TIMED_TOOLS:
            # The tool enforces its `timeout` argument and returns its partial output.
            invocation.deadline.set_timeout(math.inf)
        meta: Any = {SESSION_META_KEY: invocation.session_id} if self.transport.is_bundled else None
        async with self._track_request(invocation.deadline) as decline_notes:
            try:
                result = await self._client.call_tool(
                    name, invocation.arguments, progress_callback=report_progress, meta=meta
                )
            except MCPError as error:
                if error.code != mcp.URL_ELICITATION_REQUIRED:
                    raise
                message = await self._elicitation_handler.handle_required_urls(error.data)
                return ToolOutput("\n".join([message, *decline_notes]), is_error=True)
            note_blocks = [mcp.TextContent(text=note) for note in decline_notes]
            return convert_content([*result.content, *note_blocks], result.structured_content, is_error=result.is_error)

    async def list_resources(self) -> ToolOutput:
        async with self._track_request():
            resources = await _fetch_all_pages(self._client.list_resources, "resources")
            resources += await _fetch_all_pages(self._client.list_resource_templates, "resource_templates")
        lines = [resource.model_dump_json(include=_RESOURCE_FIELDS, exclude_none=True) for resource in resources]
        return ToolOutput("\n".join(lines))

    async def read_resource(self, invocation: Invocation) -> ToolOutput:
        async with self._track_request(invocation.deadline):
            result = await self._client.read_resource(invocation.arguments["uri"])
            return convert_content(result.contents)

    async def list_prompts(self) -> list[JSONObject]:
        async with self._track_request():
            if not self._client.server_capabilities.prompts:
                return []
            prompts = await _fetch_all_pages(self._client.list_prompts, "prompts")
        return [prompt.model_dump(include=_PROMPT_FIELDS, exclude_none=True) for prompt in prompts]

    async def get_prompt(self, name: str, invocation: Invocation) -> ToolOutput:
        async with self._track_request(invocation.deadline):
            result = await self._client.get_prompt(name, invocation.arguments)
        return convert_content(message.content for message in result.messages)

    @asynccontextmanager
    async def _track_request(self, deadline: Deadline | None = None) -> AsyncIterator[list[str]]:
        """Translate every exception to a `ServerError`. With a `deadline`, the server may send elicitations."""
        self.in_flight_count += 1
        with self._elicitation_handler.track_call(deadline) as decline_notes, self.transport.track_request():
            try:
                yield decline_notes
            except anyio.get_cancelled_exc_class():
                self.needs_health_check = True
                raise
            except Exception as group:
                error = await self._translate_error(get_first_cause(group))
                if isinstance(error, CallLostError):
                    self.needs_health_check = True
                raise error from None
            finally:
                self.in_flight_count -= 1

    async def _translate_error(self, error: BaseException) -> DoorkeepError:
        if isinstance(error, ConnectionClosedError) and error.message == "Connection closed":
            with anyio.move_on_after(_FAULT_WAIT_SECONDS):  # The transport records the cause slightly later.
                await self.transport.closed.wait()
            self.transport.close(Fault("the server closed the connection"))
        if isinstance(error, DoorkeepError):
            return error
        return translate_request_error(error, self.transport, self._server_name)

    async def _detect_resources(self) -> None:
        with suppress(MCPError, ValidationError):
            resource_page = await self._client.list_resources()
            self._has_resources = bool(resource_page.resources)
        if not self._has_resources:
            with suppress(MCPError, ValidationError):
                template_page = await self._client.list_resource_templates()
                self._has_resources = bool(template_page.resource_templates)

    async def _subscribe_to_changes(self) -> None:
        """Modern protocol versions send list changes only on this stream. If it ends, a change may have been missed."""
        capabilities = self._client.server_capabilities
        watches_tools = bool(capabilities.tools and capabilities.tools.list_changed)
        watches_resources = bool(capabilities.resources and capabilities.resources.list_changed)
        if not watches_tools and not watches_resources:
            return
        retry_delay = 1
        while True:
            with suppress(Exception):
                async with self._client.listen(
                    tools_list_changed=watches_tools, resources_list_changed=watches_resources
                ) as notifications:
                    retry_delay = 1
                    async for _ in notifications:
                        pass  # `_detect_list_change` has already handled the notification.
            self._on_change()
            await anyio.sleep(retry_delay)
            retry_delay = min(retry_delay * 4, _MAX_RESUBSCRIBE_DELAY)

    async def _normalize_5xx_error(self, message: Any, send_message: SendMessage) -> JSONObject:
        """After HTTP 5xx a call may have run, whatever error code the body has. For some codes the SDK would resend."""
        try:
            return await send_message(message)
        except MCPError as error:
            if message.method == "tools/call" and (self.transport.error_status or 0) >= 500:
                raise MCPError(mcp.INTERNAL_ERROR, error.message) from None
            raise

    def _detect_list_change(self, message: Any) -> Any:
        """A notification filter runs before the SDK delivers the result that follows the notification."""
        if message.method == "notifications/resources/list_changed" and self._has_resources is False:
            self._has_resources = None
            self._on_change()
        elif message.method == "notifications/tools/list_changed":
            self._on_change()
        return message

    async def _detect_unreadable_message(self, message: object) -> None:
        """On HTTP+SSE, an unparsable response cannot be matched to its request, so the transport is closed."""
        if isinstance(message, ValidationError) and "jsonrpc" in str(message.errors()[0]["input"]):
            self.transport.close(UNREADABLE)


async def _send_without_baggage(message: Any, send_message: SendMessage) -> JSONObject:
    """The SDK derives `_meta` from the context in which `send_message` is called, and makes the HTTP request in it."""
    with suppress_baggage():
        return await send_message(message)


async def _fetch_all_pages(fetch_page: Callable[..., Awaitable[Any]], field_name: str) -> list[Any]:
    items: list[Any] = []
    used_cursors: set[str | None] = set()
    cursor = None
    byte_count = 0
    for _ in range(MAX_PAGES):
        used_cursors.add(cursor)
        try:
            page = await fetch_page(cursor=cursor)
        except MCPError as error:
            if error.code == mcp.METHOD_NOT_FOUND and field_name != "tools":
                return items
            raise
        items += getattr(page, field_name)
        cursor = page.next_cursor
        if not cursor:
            return items
        byte_count += len(to_json(page))
        if cursor in used_cursors or len(items) > MAX_ITEMS or byte_count > MAX_MESSAGE_BYTES:
            break
    raise ServerError(f"the list of {field_name} does not end within {MAX_PAGES:,} pages, {MAX_ITEMS:,} items or 64 MB")
