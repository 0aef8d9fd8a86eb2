"""The checks of `doorkeep doctor`: the configuration files, each server, and each model of the fallback chain."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Unpack

import anyio

from doorkeep.config.layer import Layer
from doorkeep.config.models import ModelSettings
from doorkeep.config.secrets import MIN_LENGTH
from doorkeep.config.settings import Settings
from doorkeep.configured_servers import Confinement, describe_missing_servers, get_confinement, select_servers
from doorkeep.errors import DoorkeepError
from doorkeep.events import Event, Notice
from doorkeep.host import Host, ServerStatus
from doorkeep.messages import Message, Text, ToolSpec, ToolUse
from doorkeep.models.client import Request
from doorkeep.models.lookup import Model
from doorkeep.models.timeout import ModelTimeoutError, complete_with_timeout
from doorkeep.options import HostOptions
from doorkeep.package_versions import find_unversioned_package
lazy from doorkeep.models.local import is_installed

type DiagnosticCode = Literal[
    "notice",
    "no_servers",
    "readable_secrets",
    "server_unavailable",
    "tools_changed",
    "unversioned_package",
    "model_unavailable",
    "model_timeout",
    "no_tool_call",
    "too_many_tools",
    "tools_fill_context",
    "unknown_context_window",
]

_PING_TOOL = ToolSpec("ping", "Checks the connection.", {"type": "object", "properties": {}})
_PING_MESSAGE = Message("user", (Text("Call the tool ping, and say nothing else.", "host"),))
_FEWER_TOOLS_HINT = "Disable a server with `enabled: false`, or hide tools with a `deny` rule."


@dataclass(frozen=True)
class Diagnostic:
    code: DiagnosticCode
    message: str  # The cause and the remedy.


@dataclass(kw_only=True)
class Finding:
    failures: list[Diagnostic] = field(default_factory=list)
    warnings: list[Diagnostic] = field(default_factory=list)

    @property
    def status(self) -> Literal["ok", "warning", "failed"]:
        if self.failures:
            return "failed"
        return "warning" if self.warnings else "ok"

    def add_failure(self, code: DiagnosticCode, message: str) -> None:
        self.failures.append(Diagnostic(code, message))

    def add_warning(self, code: DiagnosticCode, message: str) -> None:
        self.warnings.append(Diagnostic(code, message))


@dataclass
class ConfigFinding(Finding):
    paths: list[Path]


@dataclass
class ServerFinding(Finding):
    server: ServerStatus
    confinement: Confinement


@dataclass
class ModelFinding(Finding):
    name: str | None = None  # `name` and `settings` are None if no model could be resolved.
    settings: ModelSettings | None = None
    response_seconds: float | None = None  # None unless the test request succeeded.
    calls_tools: bool = False
    context_window: int | None = None


async def run_diagnostics(
    settings: Settings, on_finding: Callable[[Finding], None] | None = None, **options: Unpack[HostOptions]
) -> list[Finding]:
    """Start every enabled server and send each model one small request. No session is saved.

    `on_finding` receives each finding as soon as it is known. `options` are those of `Host`.
    """
    findings: list[Finding] = []

    def record_finding(finding: Finding) -> None:
        findings.append(finding)
        if on_finding:
            on_finding(finding)

    eager_settings = select_servers(settings, settings.servers, start="eager", required=False)
    model_name = options.get("model")
    if isinstance(model_name, str):
        del options["model"]
        eager_settings = replace(eager_settings, config=eager_settings.config.model_copy(update={"model": model_name}))
    options["save"] = False
    async with Host(eager_settings, **options) as host:
        record_finding(_check_config(settings))
        await host.tools()
        servers = host.describe_servers()
        for server in servers:
            record_finding(_check_server(server, host.settings))
        for model_finding in await _check_models(host, servers):
            record_finding(model_finding)
    return findings


def _check_config(settings: Settings) -> ConfigFinding:
    finding = ConfigFinding([layer.path for layer in settings.layers])
    for note in settings.notes:
        finding.add_warning("notice", note)
    if not settings.config.servers:
        finding.add_warning("no_servers", describe_missing_servers(settings))
    for layer in settings.layers:
        for path in _find_files_with_secrets(layer):
            if os.name == "posix" and path.stat().st_mode & 0o044:
                message = f"{path} contains secrets and is readable by other users. Run: chmod 600 {path}"
                finding.add_warning("readable_secrets", message)
    return finding


def _find_files_with_secrets(layer: Layer) -> set[Path]:
    variable_values = [use.value for use in layer.variable_uses if use.value]
    paths = set()
    for secret in layer.list_secret_values():
        if not secret or len(secret) < MIN_LENGTH:
            continue
        if secret in layer.dotenv.values():
            paths.add(layer.path.with_name(".env"))
        elif not any(value in secret for value in variable_values):
            paths.add(layer.path)
    return paths


def _check_server(status: ServerStatus, settings: Settings) -> ServerFinding:
    server = settings.servers[status.name]
    finding = ServerFinding(status, get_confinement(server))
    if status.state != "up":
        stderr_tail = "".join(f"\n  | {line}" for line in status.stderr_tail)
        message = status.failure or f"The server started and then disconnected.{stderr_tail}"
        finding.add_failure("server_unavailable", message)
    if status.changes_message:
        finding.add_failure("tools_changed", status.changes_message)
    for warning in status.warnings:
        finding.add_warning("notice", warning)
    if package := find_unversioned_package(server):
        finding.add_warning(
            "unversioned_package",
            f"{settings.secrets.mask_text(package)} has no exact version, so any start may run new code. "
            "Write it as NAME@1.2.3, or an image as NAME:1.2.3.",
        )
    return finding


async def _check_models(host: Host, servers: Sequence[ServerStatus]) -> list[ModelFinding]:
    try:
        models = host.resolve_models()
    except DoorkeepError as error:
        return [ModelFinding(failures=[Diagnostic("model_unavailable", str(error))])]
    return [await _check_model(host, name, model_settings, servers) for name, model_settings in models.items()]


async def _check_model(
    host: Host, name: str, model_settings: ModelSettings, servers: Sequence[ServerStatus]
) -> ModelFinding:
    finding = ModelFinding(name, model_settings)
    if model_settings.provider == "local":  # It is not started, since that may download a large file.
        if not is_installed():
            message = 'The local model needs the `local` extra. In a clone, run: pip install ".[local]"'
            finding.add_failure("model_unavailable", message)
        return finding

    def collect_notice(event: Event) -> None:
        if isinstance(event, Notice):
            finding.add_warning("notice", event.text)

    timeout = host.settings.config.limits.model_timeout
    try:
        model = await host.open_model(name, collect_notice)
        if model_settings.provider != "script":
            await _send_test_request(model, finding, timeout)
            _check_capacity(model, finding, servers)
    except ModelTimeoutError:
        message = f"No response within {timeout:g} s. Check the endpoint, or raise `model_timeout`."
        finding.add_failure("model_timeout", message)
    except DoorkeepError as error:
        finding.add_failure("model_unavailable", host.settings.secrets.mask_text(str(error)))
    return finding


async def _send_test_request(model: Model, finding: ModelFinding, timeout: float) -> None:
    start_time = anyio.current_time()
    request = Request(model.settings.id, [_PING_MESSAGE], 2048, tools=[_PING_TOOL])
    reply = await complete_with_timeout(model, request, prompt_size=0, timeout=timeout)
    finding.response_seconds = anyio.current_time() - start_time
    finding.calls_tools = any(isinstance(block, ToolUse) for block in reply.message.blocks)
    if not finding.calls_tools:
        finding.add_warning(
            "no_tool_call",
            "The model did not call the test tool. Select a model with tool support, or enable it in the endpoint.",
        )


def _check_capacity(model: Model, finding: ModelFinding, servers: Sequence[ServerStatus]) -> None:
    tool_count = sum(server.offered_tool_count for server in servers)
    token_count = sum(server.offered_token_count for server in servers)
    if model.max_tools and tool_count > model.max_tools:
        message = f"The servers offer {tool_count} tools, but the model accepts at most {model.max_tools}."
        finding.add_warning("too_many_tools", f"{message} {_FEWER_TOOLS_HINT}")

    finding.context_window = model.settings.context_window
    if not finding.context_window:
        message = "The model's context window is not known. Set `context_window` in its entry under `models`."
        finding.add_warning("unknown_context_window", message)
    elif token_count > finding.context_window / 2:
        message = f"The tool definitions use about {token_count:,} tokens of the context window."
        finding.add_warning("tools_fill_context", f"{message} {_FEWER_TOOLS_HINT}")
