"""The top level of `doorkeep.yaml`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, StringConstraints, field_validator

from doorkeep.config.base import PathText, Section
from doorkeep.config.cluster import Cluster
from doorkeep.config.models import ModelSettings
from doorkeep.config.servers import Server

HOST_SERVER = "doorkeep"  # The server name of the built-in tools.
PYTHON_SERVER = "python"  # The server name of the tools that are passed to the library.

SUBMIT_RESULT = "submit_result"
READ_RESULT = "read_result"
FIND_TOOLS = "find_tools"
BUILTIN_TOOL_NAMES = (SUBMIT_RESULT, READ_RESULT, FIND_TOOLS)

EffortLevel = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ServerName = Annotated[str, StringConstraints(min_length=1, max_length=200)]


class Effort(Section):
    first: EffortLevel | None = None
    later: EffortLevel | None = None


def _expand_effort_shorthand(effort: object) -> object:
    return {"first": effort, "later": effort} if isinstance(effort, str) else effort


class Limits(Section):
    max_steps: PositiveInt = 25
    max_tokens: PositiveInt = 2_000_000
    max_cost: PositiveFloat | None = None
    max_session_tokens: PositiveInt | None = None
    max_session_cost: PositiveFloat | None = None
    max_repeats: PositiveInt = 8
    run_timeout: PositiveFloat = 3600
    model_timeout: PositiveFloat = 180
    tool_timeout: PositiveFloat = 120
    max_tool_output: PositiveInt = 40_000


class Config(Section):
    model: str | None = None
    models: dict[str, ModelSettings] = {}
    system: str | None = None
    effort: Annotated[Effort, BeforeValidator(_expand_effort_shorthand)] = Effort()
    thinking_budget: PositiveInt | None = None
    limits: Limits = Limits()
    structured_output: Literal["tool", "response_format"] = "tool"
    tool_search: Literal["auto", "on", "off"] = "auto"
    servers: dict[ServerName, Server] = {}
    lock: PathText | None = None
    cluster: Cluster | None = None

    @field_validator("servers")
    @classmethod
    def _validate_server_names(cls, servers: dict[str, Any]) -> dict[str, Any]:
        if HOST_SERVER in servers:
            raise ValueError(f"the name '{HOST_SERVER}' is reserved for the built-in tools; choose another server name")
        if not all(name.isprintable() for name in servers):
            raise ValueError("a server name contains an invisible character")
        return servers
