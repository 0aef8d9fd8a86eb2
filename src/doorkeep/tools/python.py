"""Python functions as tools."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Annotated, Any, overload

import anyio.to_thread
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from doorkeep.calls import Tool
from doorkeep.config.schema import PYTHON_SERVER
from doorkeep.errors import UsageError
from doorkeep.invocation import Invocation, ToolOutput

CONTEXT_PARAMETER = "context"


class UntitledSchema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def format_validation_errors(error: ValidationError) -> str:
    lines = []
    for details in error.errors()[:6]:
        location = ".".join(map(str, details["loc"])) or "arguments"
        lines.append(f"- {location}: {details['msg']}")
    return "\n".join(lines)


class PythonTool[**Parameters, Result]:
    """A function that a model may call. Calling the instance calls the function directly."""

    def __init__(self, function: Callable[Parameters, Result], name: str | None, read_only: bool) -> None:
        update_wrapper(self, function)
        self._function = function
        name = name or getattr(function, "__name__", None)
        is_generator = inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function)
        if not name or not callable(function) or is_generator:
            raise UsageError("A tool must be a named function and not a generator. Set a name with @tool(name=...).")
        try:
            parameters = dict(inspect.signature(function, eval_str=True).parameters)
            self._context_parameter = parameters.pop(CONTEXT_PARAMETER, None)
            # The fields are numbered, so that a parameter may be named `schema`, `json` or `_id`.
            self._parameter_names = {f"field_{index}": key for index, key in enumerate(parameters)}
            fields: dict[str, Any] = {
                field: _build_field(parameters[key]) for field, key in self._parameter_names.items()
            }
            self._model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._model.model_json_schema(schema_generator=UntitledSchema)
        except (NameError, TypeError, PydanticUserError) as error:
            raise UsageError(f"{name} cannot be a tool: {str(error).splitlines()[0]}") from None
        self.accepts_context = self._context_parameter is not None
        del schema["title"]
        schema.setdefault("required", [])
        definition = {
            "name": name,
            "description": inspect.getdoc(function) or "",
            "inputSchema": schema,
            "annotations": {"readOnlyHint": read_only},
        }
        self.tool = Tool(PYTHON_SERVER, name, definition)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self._function(*args, **kwargs)

    async def run(self, invocation: Invocation) -> ToolOutput:
        try:
            arguments = self._model.model_validate_json(to_json(invocation.arguments))
        except ValidationError as error:
            return ToolOutput(f"The arguments are not valid:\n{format_validation_errors(error)}", is_error=True)
        keywords = {self._parameter_names[field]: value for field, value in arguments}
        if self._context_parameter:
            is_required = self._context_parameter.default is inspect.Parameter.empty
            if is_required or invocation.context is not None:
                keywords[CONTEXT_PARAMETER] = invocation.context
        try:
            value = await self._call_function(keywords)
            return ToolOutput(value if isinstance(value, str) else to_json(value, fallback=str).decode())
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # A tool that awaits a cancelled task also raises CancelledError, although the run is not cancelled.
            if isinstance(error, asyncio.CancelledError) and _is_task_cancelling():
                raise
            return ToolOutput(f"{type(error).__name__}: {error}", is_error=True)

    async def _call_function(self, keywords: dict[str, Any]) -> Any:
        function: Callable[..., Any] = self._function
        if inspect.iscoroutinefunction(function):
            return await function(**keywords)
        # Each call has a separate limiter: blocked tools would exhaust a shared one and stall every other run.
        value = await anyio.to_thread.run_sync(
            partial(function, **keywords), abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )
        return await value if inspect.isawaitable(value) else value


def _is_task_cancelling() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _build_field(parameter: inspect.Parameter) -> Any:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"its parameter {parameter} cannot be passed as a keyword argument")
    if parameter.annotation is parameter.empty:
        raise TypeError(f"its parameter {parameter.name} needs a type annotation")
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[parameter.annotation, Field(alias=parameter.name)], default


@overload
def tool[**Parameters, Result](function: Callable[Parameters, Result], /) -> PythonTool[Parameters, Result]: ...


@overload
def tool[**Parameters, Result](
    *, name: str | None = None, read_only: bool = False
) -> Callable[[Callable[Parameters, Result]], PythonTool[Parameters, Result]]: ...


def tool(function: Any = None, /, *, name: str | None = None, read_only: bool = False) -> Any:
    """Make a typed function a tool. It counts as having side effects unless it is declared `read_only`.

    A parameter named `context` receives the run's `context=`, and is omitted from the tool's schema.
    """
    decorator = partial(PythonTool, name=name, read_only=read_only)
    return decorator(function) if function else decorator
