"""Exposes typed functions as MCP tools. The SDK's MCPServer configures logging, and its schemas are twice as long."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Annotated, Any
lazy from importlib.metadata import version

import anyio
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
lazy from mcp import types
lazy from mcp.server.lowlevel import Server

from doorkeep_servers import SESSION_META_KEY
from doorkeep_servers.errors import ToolError

PositiveInteger = Annotated[int, Field(ge=1)]  # A `type` alias would add `$defs` to the input schemas.
PAGE_CHARS = 16_000

# The unvalidated session id in the `_meta` of the current call, or None if the client sent none.
current_session_id = ContextVar[object]("current_session_id", default=None)


@dataclass
class Tool:
    """`function` returns text. Its docstring is the tool description, which costs tokens in every model request."""

    function: Callable[..., Any]
    read_only: bool = False
    destructive: bool = True
    open_world: bool = False
    # These take the arguments of `function`. See `preview_call` and `snapshot_targets` in the package.
    preview_function: Callable[..., str] | None = None
    snapshot_function: Callable[..., dict[str, str]] | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def _arguments_model(self) -> type[BaseModel]:
        return _build_arguments_model(self.name, inspect.signature(self.function))

    def build_definition(self) -> dict[str, Any]:
        schema = _build_schema(self._arguments_model)
        annotations = {
            "readOnlyHint": self.read_only,
            "destructiveHint": self.destructive and not self.read_only,
            "openWorldHint": self.open_world,
        }
        return {
            "name": self.name,
            "description": self.function.__doc__,
            "inputSchema": schema,
            "annotations": annotations,
        }

    def preview_call(self, arguments: Mapping[str, Any]) -> str | None:
        if self.preview_function is None:
            return None
        try:
            preview = self.preview_function(**self._validate_arguments(arguments))
        except ToolError as error:
            preview = f"This call will fail: {error}"
        return _replace_surrogates(preview)

    def snapshot_targets(self, arguments: Mapping[str, Any]) -> dict[str, str]:
        if self.snapshot_function is None:
            return {}
        try:
            return self.snapshot_function(**self._validate_arguments(arguments))
        except ToolError, OSError:
            return {}  # This differs from any snapshot that is taken once the call can succeed.

    async def call(self, arguments: Mapping[str, Any]) -> str:
        bound_function = partial(self.function, **self._validate_arguments(arguments))
        try:
            if inspect.iscoroutinefunction(self.function):
                return str(await bound_function())
            # Cancellation waits for a write in progress, so that no side effect occurs after this method returns.
            return str(await anyio.to_thread.run_sync(bound_function, abandon_on_cancel=self.read_only))
        except (OSError, UnicodeError) as error:
            raise ToolError(f"{self.name} failed: {error}. Check the arguments, or tell the user.") from error

    def _validate_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return dict(self._arguments_model.model_validate(arguments))
        except ValidationError as error:
            details = "; ".join(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
            parameter_names = ", ".join(self._arguments_model.model_fields)
            raise ToolError(f"{details}. {self.name} takes: {parameter_names}.") from error


@cache  # An eval builds a server for each case.
def _build_arguments_model(tool_name: str, signature: inspect.Signature) -> type[BaseModel]:
    fields: dict[str, Any] = {
        name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in signature.parameters.items()
    }
    return create_model(tool_name, __config__=ConfigDict(extra="forbid"), **fields)


@cache
def _build_schema(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema()
    for subschema in (schema, *schema["properties"].values()):
        del subschema["title"]
    return schema


def create_mcp_server(name: str, tools: Mapping[str, Tool]) -> Server[Any]:
    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[types.Tool(**tool.build_definition()) for tool in tools.values()])

    async def call_tool(context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            if params.name not in tools:
                raise ToolError(f"There is no tool named {params.name}. Use one of: {', '.join(tools)}.")
            with current_session_id.set((params.meta or {}).get(SESSION_META_KEY)):
                text = await tools[params.name].call(params.arguments or {})
        except ToolError as error:
            return _build_result(str(error), is_error=True)
        return _build_result(text, is_error=False)

    return Server(f"doorkeep-{name}", version=version("doorkeep"), on_list_tools=list_tools, on_call_tool=call_tool)


def _build_result(text: str, *, is_error: bool) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=_replace_surrogates(text))], is_error=is_error)


def _replace_surrogates(text: str) -> str:
    """File names that are not valid UTF-8 contain lone surrogates, which cannot be encoded in a JSON message."""
    return text.encode(errors="replace").decode()
