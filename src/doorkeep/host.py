"""The library's entry point. Every front end goes through `Host`."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from os import PathLike
from pathlib import Path
from typing import Literal, Self, Unpack

import anyio

from doorkeep.agent.context.usage import ContextUsage
from doorkeep.agent.gate.approval_request import build_approval_request
from doorkeep.agent.gate.python_calls import check_python_call
from doorkeep.answers import build_answer_entries
from doorkeep.calls import Answer, ApprovalRequest, Call, Reviewer, Tool
from doorkeep.config import directories
from doorkeep.config.models import ModelSettings
from doorkeep.config.schema import PYTHON_SERVER, Config
from doorkeep.config.settings import ConfigSource, Settings, load_settings
from doorkeep.errors import NotAccepted, UsageError
from doorkeep.events import Event, Listener, Notice, RunResult, ToolFinished
from doorkeep.inspection import ServerStatus, ToolStatus, describe_server, describe_tool
from doorkeep.journal.entries import Entry
from doorkeep.journal.session import Session
from doorkeep.journal.store import SessionSummary, SqliteStore, Store, prune_sessions
from doorkeep.messages import Image, JSONObject
from doorkeep.models.lookup import Model
from doorkeep.options import (
    HostOptions,
    OverrideOptions,
    RunOptions,
    check_option_names,
    check_run_options,
    extract_overrides,
    normalize_patterns,
)
from doorkeep.run_factory import RunFactory
from doorkeep.runtime.live_config import LiveConfig
from doorkeep.runtime.model_pool import ModelPool
from doorkeep.runtime.project_consent import ProjectConsent
from doorkeep.runtime.server_manager import Notify, ServerManager
from doorkeep.runtime.server_prompts import fetch_prompt, list_prompts
from doorkeep.runtime.services import HostServices
from doorkeep.runtime.tool_registry import ToolRegistry
from doorkeep.tools.mcp.connection import Connection, ServerCallbacks
from doorkeep.tools.mcp.server_cache import ServerCache
from doorkeep.tools.mcp.server_tools import get_unused_name
from doorkeep.tools.python import PythonTool, tool
from doorkeep.trust.authorizer import CallDecision
from doorkeep.trust.consent import has_consent
from doorkeep.trust.store import TrustStore

__all__ = ["ContextUsage", "Host", "OverrideOptions", "RunOptions", "ServerStatus", "ToolStatus"]

_MAX_SEARCH_RESULTS = 10


class Host:
    """Serves any number of concurrent runs over shared connections. Use it as an async context manager."""

    def __init__(self, settings: Settings, **options: Unpack[HostOptions]) -> None:
        check_option_names(options, HostOptions)
        state_directory = directories.get_state_directory()
        self.settings = settings
        self.store: Store = options.get("store") or SqliteStore(state_directory if options.get("save", True) else None)
        self._reviewer = options.get("reviewer")
        self._starts_servers = options.get("start_servers", True)
        self._state: Literal["new", "open", "closed"] = "new"

        trust_store = options.get("trust") or TrustStore(state_directory)
        server_cache = ServerCache(state_directory)
        callbacks = ServerCallbacks(options.get("elicitor"), options.get("on_stderr"))
        tool_sources = options.get("tool_sources", {})
        server_names = [name for name in settings.servers if name not in tool_sources]
        self._servers = ServerManager(
            {name: Connection(name, settings, server_cache, callbacks) for name in server_names}
        )

        functions = options.get("tools", ())
        python_tools = [function if isinstance(function, PythonTool) else tool(function) for function in functions]
        self._registry = ToolRegistry(settings, self._servers, trust_store, python_tools, tool_sources)

        self._consent = ProjectConsent(trust_store, self._reviewer)
        self._models = ModelPool(settings)
        overrides = extract_overrides(options, self._models)
        self._live_config = LiveConfig(settings, self._models, overrides, self._consent.confirm_consent)
        self._services = HostServices(
            settings,
            self.store,
            trust_store,
            server_cache,
            self._servers,
            self._registry,
            self._models,
            self._live_config,
        )
        self._runs = RunFactory(self._services, options.get("approver"), self._reviewer)

    @classmethod
    def from_config(
        cls, source: ConfigSource = None, *, cwd: str | PathLike[str] | None = None, **options: Unpack[HostOptions]
    ) -> Self:
        """From a file, or the same data as a mapping. With neither, from the user's and the project's files."""
        return cls(load_settings(source, Path(cwd) if cwd else None), **options)

    async def __aenter__(self) -> Self:
        """Start the servers, without waiting for them."""
        if self._state == "closed":
            raise UsageError("This host has been closed. Create a new one.")
        try:
            await self._consent.require_consent(self.settings)
            self._state = "open"
            if self._starts_servers:
                await self._servers.start_servers()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Interrupt the active runs, and release everything. Any task may call this."""
        self._state = "closed"
        try:
            with anyio.CancelScope(shield=True):
                await self._runs.interrupt_runs()
        finally:
            await self._services.close()

    # Runs

    async def run(self, task: str, *, session: str | None = None, **options: Unpack[RunOptions]) -> RunResult:
        """Run `task` in a new session, or after the history of `session`."""
        task_entry = self._runs.build_task_entry(task, options)
        self._require_open()
        async with self._runs.open_run(session, options, restore=False) as run:
            return await run.execute_steps(task_entry)

    @asynccontextmanager
    async def stream(
        self, task: str, *, session: str | None = None, **options: Unpack[RunOptions]
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """`run`, as its events. The last is `RunFinished`. Leaving the block early interrupts the run."""
        send_stream, receive_stream = anyio.create_memory_object_stream[Event](math.inf)
        cancel_scope = anyio.CancelScope()
        listener = options.get("on_event")

        def forward_event(event: Event) -> None:
            send_stream.send_nowait(event)
            if listener:
                listener(event)

        async def produce_events() -> None:
            with send_stream, cancel_scope:
                await self.run(task, session=session, **options)

        options["on_event"] = forward_event
        with receive_stream:
            producer = asyncio.create_task(produce_events())
            try:
                yield receive_stream
            finally:
                cancel_scope.cancel()
                with anyio.CancelScope(shield=True):
                    await producer

    async def resume(self, session: str, task: str | None = None, **options: Unpack[RunOptions]) -> RunResult:
        """Continue `session` with the settings that it recorded. Without `task`, finish its unfinished run."""
        task_entry = None if task is None else self._runs.build_task_entry(task, options)
        self._require_open()
        async with self._runs.open_run(session, options, restore=True) as run:
            if task_entry:
                return await run.execute_steps(task_entry)
            self._check_python_calls(run.session, (), options)
            return await run.resume()

    async def approve(self, session: str, *calls: str, by: str = "library", **options: Unpack[RunOptions]) -> RunResult:
        """Approve pending calls by id, and continue the run."""
        return await self._answer_and_resume(session, calls, Answer(True, by=by), options)

    async def deny(
        self, session: str, *calls: str, note: str = "", by: str = "library", **options: Unpack[RunOptions]
    ) -> RunResult:
        """Deny pending calls by id, and continue the run. `note` is sent to the model."""
        return await self._answer_and_resume(session, calls, Answer(False, note=note, by=by), options)

    # Recording now, for `resume` to be called later or in another process

    async def submit(
        self, task: str | None, *, session: str | None = None, name: str | None = None, **options: Unpack[RunOptions]
    ) -> str:
        """Record `task` without running it, or with None, that the last run is to continue. Return the session's id.

        `name` is the id for a new session. If it exists, nothing is recorded.
        """
        if name and not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            raise UsageError("A session's `name` must be up to 64 letters, digits, hyphens and underscores.")
        task_entry = None if task is None and session else self._runs.build_task_entry(task or "", options)
        async with self._runs.open_run(session, options, restore=not task_entry) as run:
            run.session.id = session or name or run.session.id
            if task_entry:
                await run.record_task(task_entry)
            elif not run.session.is_done:
                await run.session.append_entries(run.run_config.setup)
            return run.session.id

    async def answer(self, session: str, calls: Sequence[str], answer: Answer) -> list[Call]:
        """Record an approval or a denial, without continuing the run. Return the calls that are still pending."""
        async with self._runs.claim_session(session) as claimed_session:
            await claimed_session.append_entries(
                *build_answer_entries(claimed_session, calls, answer, self.settings.secrets)
            )
            return claimed_session.pending_calls

    async def result(self, session: str) -> RunResult | None:
        """How the last run ended, according to the journal. None while it is running or waiting to."""
        stored_session = await self.load_session(session)
        end_entry = stored_session.run.end_entry
        return stored_session.build_result(end_entry) if end_entry and stored_session.is_at_rest else None

    async def owns(self, session: str) -> bool:
        """Whether `session` ran with this host's configuration and working directory, or on its cluster."""
        return self._owns_session(await self.load_session(session))

    async def pending(self, session: str) -> list[ApprovalRequest]:
        """The pending calls of `session`, with the facts that an approver gets. It starts no server."""
        stored_session = await self.load_session(session)
        settings = self._find_preview_settings(stored_session) if stored_session.pending_calls else None
        return [await build_approval_request(call, stored_session, settings) for call in stored_session.pending_calls]

    # Models, settings and context

    def switch(self, *, session: str | None = None, **overrides: Unpack[OverrideOptions]) -> None:
        """Change the model, effort, thinking budget or limits from the next step on, for `session` or for all."""
        check_option_names(overrides, OverrideOptions)
        self._live_config.apply_overrides(extract_overrides(overrides, self._models), session)

    async def choices(self, session: str | None = None) -> Config:
        """The configuration that the next step would use."""
        setup = (await self.load_session(session)).setup if session else None
        return self._live_config.build_config(self._live_config.merge_overrides(setup, {}))

    async def model(self, session: str | None = None) -> ModelSettings:
        """The settings of the model that the next step would use."""
        return self._models.resolve_settings((await self.choices(session)).model or "")

    def resolve_models(self, name: str | None = None) -> dict[str, ModelSettings]:
        """The settings of the model `name`, by default the configured one, and then of each of its fallbacks."""
        first_name = self._models.get_model_name(name or self.settings.config.model)
        return {
            model_name: self._models.resolve_settings(model_name)
            for model_name in self._models.get_fallback_chain(first_name)
        }

    async def open_model(self, name: str, on_event: Listener | None = None) -> Model:
        """The model `name`, which remains open until this host is closed."""
        return await self._models.get_model(name, _create_notifier(on_event))

    async def context(self, session: str | None = None) -> ContextUsage:
        """The estimated token usage of the context window, by category."""
        await self.tools()
        async with self._runs.open_run(session, {}, restore=True) as run:
            return await run.measure_context()

    async def compact(self, session: str, on_event: Listener | None = None) -> bool:
        """Summarise all but the last step now. Return whether that freed any space."""
        self._require_open()
        async with self._runs.open_run(session, {"on_event": on_event}, restore=True) as run:
            return await run.compact_history()

    # Tools

    async def tools(self, on_event: Listener | None = None) -> list[Tool]:
        """Wait for the servers, and return all their tools. Failures and warnings go to `on_event` as notices."""
        self._require_open()
        await self._registry.load_tools(_create_notifier(on_event))
        if self._reviewer:
            await self._registry.review_changes(self._reviewer)
        return [registered_tool.tool for registered_tool in self._registry.catalog]

    def describe_tools(self, *, allow: Sequence[str] = (), search: str | None = None) -> list[ToolStatus]:
        """The tools known so far, with what would be decided for each. With `search`, the best matches first."""
        patterns = normalize_patterns(allow)
        if search is None:
            registered_tools = list(self._registry.catalog)
        else:
            registered_tools = self._registry.search_tools(search, patterns, _MAX_SEARCH_RESULTS)
        return [describe_tool(registered_tool, self._registry, patterns) for registered_tool in registered_tools]

    def resolve_tool(self, name: str) -> Tool | None:
        """The tool that `name` means, whether it is SERVER.TOOL or a name that a model wrote."""
        registered_tool = self._registry.catalog.resolve_name(name)
        return registered_tool.tool if registered_tool else None

    async def explain(
        self, name: str, arguments: JSONObject | None = None, *, task: str = "", allow: Sequence[str] = ()
    ) -> CallDecision:
        """What would be decided for a call of SERVER.TOOL, after the user has typed `task`."""
        await self.tools()
        requested_tool = self._registry.require_tool(name).tool
        patterns = normalize_patterns(allow)
        return self._registry.explain_call(requested_tool, arguments or {}, allow=patterns, typed_texts=[task])

    async def call(
        self, name: str, arguments: JSONObject | None = None, on_event: Listener | None = None
    ) -> ToolFinished:
        """Call SERVER.TOOL directly. That counts as the approval; `deny` rules still apply."""
        await self.tools()
        registered_tool = self._registry.require_tool(name)
        if self._registry.pins.is_withheld(registered_tool.tool):
            raise NotAccepted(self._registry.pins.describe_changes(registered_tool.tool.server))
        unique_name = self._registry.catalog.get_unique_name(registered_tool)
        return await self._runs.create_direct_run(on_event).call_tool(unique_name, arguments or {})

    # Servers

    def describe_servers(self) -> list[ServerStatus]:
        """The state of each enabled server right now. It waits for none."""
        self._registry.register_listings()
        return [describe_server(connection, self._registry) for connection in self._servers.connections.values()]

    async def connect_server(self, server: str) -> None:
        """Start `server` if it is lazy or has disconnected, and wait for it."""
        self._require_open()
        await self._servers.get_connection(server).ensure_connected()
        await self._registry.sync_listings()

    async def restart(self, server: str) -> None:
        self._require_open()
        await self._servers.get_connection(server).restart_server()
        await self._registry.sync_listings()

    async def review_changes(self, reviewer: Reviewer, server: str) -> None:
        """Ask `reviewer` about the changed tools of `server`, if any, even if they were declined before."""
        self._servers.get_connection(server)
        await self._registry.refresh_tools([server])
        await self._registry.review_changes(reviewer, server)

    def require_unchanged_tools(self) -> None:
        """Raise `NotAccepted` if a server differs from its pins."""
        self._registry.pins.require_unchanged()

    async def call_resource_tool(
        self, server: str, operation: Literal["list_resources", "read_resource"], arguments: JSONObject | None = None
    ) -> ToolFinished:
        """Access the resources of `server` through the gate. A server's own tool of that name is never called."""
        await self.connect_server(server)
        snapshot = self._servers.get_connection(server).snapshot
        if not snapshot or not snapshot.has_resources:
            raise UsageError(f"The server {server} has no resources.")
        return await self.call(f"{server}.{get_unused_name(operation, snapshot)}", arguments)

    async def prompts(self) -> dict[str, list[JSONObject]]:
        """The prompts of each connected server: `name`, `description` and `arguments`."""
        await self.tools()
        return await list_prompts(self._servers)

    async def prompt(self, server: str, name: str, arguments: Mapping[str, str] | None = None) -> list[str | Image]:
        """A server's prompt, as `attachments` for a run. It never counts as typed."""
        self._require_open()
        connection = self._servers.get_connection(server)
        return await fetch_prompt(connection, name, dict(arguments or {}), self.settings.config.limits.tool_timeout)

    # Stored sessions

    async def sessions(self, search: str = "") -> list[SessionSummary]:
        """Newest first. With `search`, those that contain all its words."""
        return await self.store.list_summaries(search)

    async def load_session(self, session: str) -> Session:
        """The state that is derived from the journal of `session`."""
        return await Session.load_session(self.store, session)

    async def transcript(self, session: str, start: int = 0) -> list[Entry]:
        """The entries of `session`, from index `start` on."""
        return await self.store.load_entries(session, start)

    async def delete(self, session: str) -> None:
        await self.store.delete_session(session)

    async def prune(self, older_than_seconds: float) -> list[str]:
        """Delete the sessions that have been unused for `older_than_seconds`, and return their ids."""
        return await prune_sessions(self.store, older_than_seconds)

    async def _answer_and_resume(
        self, session_id: str, call_ids: Sequence[str], answer: Answer, options: RunOptions
    ) -> RunResult:
        self._require_open()
        check_run_options(options)
        async with self._runs.claim_session(session_id) as session:
            entries = build_answer_entries(session, call_ids, answer, self.settings.secrets)
            if not answer.approved:  # A denial is recorded even if the run cannot be created.
                await session.append_entries(*entries)
            self._check_python_calls(session, call_ids, options)
            async with self._runs.create_run(session, options, restore=True) as run:
                if answer.approved:
                    await session.append_entries(*entries)
                return await run.resume()

    def _check_python_calls(self, session: Session, answered_ids: Sequence[str], options: RunOptions) -> None:
        """A call that remains pending needs only its tool. One that is about to run also needs its `context`."""
        if PYTHON_SERVER in self.settings.servers:
            return
        lacks_context = bool(session.setup and session.setup.has_context) and options.get("context") is None
        for state in session.open_calls:
            if not state.is_denied:
                will_run = state.is_approved or state.use.id in answered_ids
                check_python_call(state.call, self._registry.python_tools, lacks_context=lacks_context and will_run)

    def _owns_session(self, session: Session) -> bool:
        if self.settings.config.cluster:
            return True
        config_path = str(self.settings.config_path) if self.settings.config_path else None
        return bool(
            session.setup and (session.setup.cwd, session.setup.config) == (str(self.settings.cwd), config_path)
        )

    def _find_preview_settings(self, session: Session) -> Settings | None:
        """The settings that `session` ran with, if its files are on this machine and its project is accepted."""
        if self.settings.config.cluster or not session.setup:
            return None
        if self._owns_session(session):
            return self.settings
        try:
            settings = load_settings(session.setup.config, Path(session.setup.cwd))
        except UsageError:
            return None
        is_accepted = all(has_consent(layer, self._services.trust_store) for layer in settings.layers)
        return settings if is_accepted else None

    def _require_open(self) -> None:
        if self._state != "open":
            raise UsageError("This host is not open. Use it inside `async with`.")


def _create_notifier(listener: Listener | None) -> Notify:
    def notify(text: str) -> None:
        if listener:
            listener(Notice(text))

    return notify
