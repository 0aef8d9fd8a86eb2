"""The keyword arguments of the library's calls."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from doorkeep.agent.output_schema import OutputType
from doorkeep.calls import Approver, Elicitor, Reviewer
from doorkeep.errors import UsageError
from doorkeep.events import Listener
from doorkeep.invocation import ToolSource
from doorkeep.journal.store import Store
from doorkeep.messages import Image
from doorkeep.models.client import ModelClient
from doorkeep.models.lookup import Model
from doorkeep.runtime.model_pool import ModelPool
from doorkeep.text import format_suggestion
from doorkeep.tools.mcp.connection import StderrListener
from doorkeep.tools.python import PythonTool
from doorkeep.trust.store import TrustStore


class OverrideOptions(TypedDict, total=False):
    model: str | ModelClient | Model | None
    effort: str | Mapping[str, str] | None
    thinking_budget: int | None
    limits: Mapping[str, float | None] | None


class HostOptions(OverrideOptions, total=False):
    tools: Sequence[PythonTool[..., Any]]
    approver: Approver | None
    reviewer: Reviewer | None
    elicitor: Elicitor | None
    on_stderr: StderrListener | None
    save: bool
    store: Store | None
    trust: TrustStore | None
    tool_sources: Mapping[str, ToolSource]  # By server name. Each replaces that server, which is not started.
    start_servers: bool  # On entering. False for a front end whose runs are executed elsewhere.


class RunOptions(OverrideOptions, total=False):
    typed: bool  # The user typed the task, so the URLs in it carry the user's authority.
    attachments: Sequence[str | Image]
    output: OutputType | None
    approver: Approver | None
    context: object
    allow: Sequence[str]
    on_ask: Literal["pause", "deny"] | None
    on_event: Listener | None


def check_option_names(options: Mapping[str, object], options_type: Any) -> None:
    known_names = options_type.__optional_keys__
    for name in options.keys() - known_names:
        raise TypeError(f"Unexpected argument '{name}'.{format_suggestion(name, known_names)}")


def check_run_options(options: RunOptions) -> None:
    check_option_names(options, RunOptions)
    if options.get("on_ask") not in (None, "pause", "deny"):
        raise UsageError("`on_ask` must be 'pause' or 'deny'.")


def extract_overrides(options: OverrideOptions, models: ModelPool) -> dict[str, Any]:
    """The options that override the configuration, flattened as a session stores them."""
    model = options.get("model")
    overrides = {
        "model": models.get_model_name(model) if model else None,
        "effort": options.get("effort"),
        "thinking_budget": options.get("thinking_budget"),
    }
    explicit_overrides = {name: value for name, value in overrides.items() if value is not None}
    return explicit_overrides | dict(options.get("limits") or {})


def normalize_patterns(allow: str | Sequence[str]) -> tuple[str, ...]:
    """A string is one pattern, not a sequence of characters."""
    return (allow,) if isinstance(allow, str) else tuple(allow)
