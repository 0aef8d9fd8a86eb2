"""Creates a run from a host's services, a session and the caller's options, and tracks the active runs."""

import logging
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import cached_property

import anyio

from doorkeep.agent.assembly import CallerInputs, assemble_run
from doorkeep.agent.logs import LOGGER, RunLog
from doorkeep.agent.output_schema import OutputSchema, OutputType
from doorkeep.agent.run import Run
from doorkeep.calls import Answer, ApprovalRequest, Approver, Reviewer
from doorkeep.errors import UsageError
from doorkeep.events import Listener
from doorkeep.journal.entries import SetupEntry, TaskEntry
from doorkeep.journal.session import Session
from doorkeep.messages import Image, Source, Text
from doorkeep.options import RunOptions, check_run_options, extract_overrides, normalize_patterns
from doorkeep.runtime.live_config import Subscriber
from doorkeep.runtime.run_config import RunConfig
from doorkeep.runtime.services import HostServices
from doorkeep.text import replace_surrogates
from doorkeep.tools.schemas import remove_empty_keywords
from doorkeep.trust.run_grants import PrivateGrants, RunGrants, is_same_approver
from doorkeep.trust.submitted import export_policies
lazy from doorkeep.agent.traces import RunTrace, is_tracing_enabled

_STOP_TIMEOUT_SECONDS = 5


class RunFactory:
    def __init__(self, services: HostServices, approver: Approver | None, reviewer: Reviewer | None) -> None:
        self._services = services
        self._approver = approver
        self._reviewer = reviewer
        self._private_grants: PrivateGrants = {}
        self._schemas_by_class: dict[type, OutputSchema] = {}
        self._active_runs: dict[Run, anyio.Event] = {}  # Each event is set when its run has ended.

    @asynccontextmanager
    async def claim_session(self, session_id: str | None) -> AsyncIterator[Session]:
        """Be the only writer of a stored session, or of a new one, until the block ends."""
        store = self._services.store
        session = Session(store, session_id)
        async with store.claim_session(session.id):
            yield await Session.load_session(store, session_id) if session_id else session

    @asynccontextmanager
    async def open_run(self, session_id: str | None, options: RunOptions, *, restore: bool) -> AsyncIterator[Run]:
        """With `restore`, the run keeps the session's last output schema, `allow` and `on_ask`."""
        check_run_options(options)
        async with self.claim_session(session_id) as session, self.create_run(session, options, restore=restore) as run:
            yield run

    @asynccontextmanager
    async def create_run(self, session: Session, options: RunOptions, *, restore: bool) -> AsyncIterator[Run]:
        """As `open_run`, for a session that the caller has claimed."""
        live_config = self._services.live_config
        reload_notice = await live_config.reload_files()
        previous_setup = session.setup if restore and session.setup else self._default_setup
        output_schema = self._get_output_schema(options.get("output"), previous_setup)
        setup = self._build_setup(session, previous_setup, options, output_schema)
        run_config = RunConfig(live_config.build_config(setup.overrides), setup)
        run = assemble_run(self._services, session, run_config, self._collect_inputs(options, output_schema))

        if reload_notice:
            run.events.emit_notice(reload_notice)
        previous_model = session.setup.overrides.get("model") if session.setup else None
        if previous_model and previous_model != run_config.model_name and "model" not in setup.overrides:
            run.events.emit_notice(
                f"This session used the model {previous_model}. The configuration now names {run_config.model_name}."
            )
        subscriber = Subscriber(session.id, run_config, run.loop.budget.check_prices, run.events.emit_notice)
        with live_config.add_subscriber(subscriber), self._track_run(run), _observe_run(run):
            yield run

    def create_direct_run(self, listener: Listener | None) -> Run:
        """A run for a call that the user makes. It needs no model, and making the call is the approval."""

        async def approve_call(request: ApprovalRequest) -> Answer:
            return Answer(True, by="direct call")

        run_config = RunConfig(self._services.settings.config, self._default_setup)
        inputs = self._collect_inputs({"approver": approve_call, "on_event": listener}, None)
        return assemble_run(self._services, Session(self._services.store), run_config, inputs)

    def build_task_entry(self, task: str, options: RunOptions) -> TaskEntry:
        attachments = options.get("attachments", ())
        if isinstance(attachments, str | Image):
            attachments = [attachments]
        if not task.strip() and not attachments:
            raise UsageError("The task is empty. Pass a non-empty task.")
        task_blocks = [self._build_text(task, "typed" if options.get("typed") else "task")] if task.strip() else []
        return TaskEntry((*task_blocks, *self._build_attachments(attachments)))

    async def interrupt_runs(self) -> None:
        for run in self._active_runs:
            run.cancel_scope.cancel()
        for run_ended in list(self._active_runs.values()):
            with anyio.move_on_after(_STOP_TIMEOUT_SECONDS):
                await run_ended.wait()

    @cached_property
    def _default_setup(self) -> SetupEntry:
        settings = self._services.settings
        config_path = str(settings.config_path) if settings.config_path else None
        policies = export_policies(settings) if settings.config.cluster else {}
        return SetupEntry(str(settings.cwd), config_path, policies=policies)

    def _build_setup(
        self, session: Session, previous_setup: SetupEntry, options: RunOptions, output_schema: OutputSchema | None
    ) -> SetupEntry:
        overrides = extract_overrides(options, self._services.models)
        allow_patterns = [*previous_setup.allow, *normalize_patterns(options.get("allow", ()))]
        return replace(
            self._default_setup,
            overrides=self._services.live_config.merge_overrides(session.setup, overrides),
            overrides_time=time.time(),
            schema=output_schema.schema if output_schema else None,
            allow=tuple(dict.fromkeys(allow_patterns)),
            on_ask=options.get("on_ask") or previous_setup.on_ask,
            has_context=previous_setup.has_context or options.get("context") is not None,
            policies=previous_setup.policies,
        )

    def _collect_inputs(self, options: RunOptions, output_schema: OutputSchema | None) -> CallerInputs:
        run_approver = options.get("approver")
        host_approver = None if options.get("on_ask") else self._approver
        private_approver = None if is_same_approver(run_approver, self._approver) else run_approver
        grants = RunGrants(
            self._services.trust_store, self._services.settings.cwd, private_approver, self._private_grants
        )
        return CallerInputs(
            approver=run_approver or host_approver,
            reviewer=self._reviewer,
            grants=grants,
            listener=options.get("on_event"),
            output_schema=output_schema,
            tool_context=options.get("context"),
        )

    def _get_output_schema(self, output_type: OutputType | None, previous_setup: SetupEntry) -> OutputSchema | None:
        """A session stores only the JSON Schema. If this host has seen a class with that schema, the class is used."""
        if isinstance(output_type, type):
            if output_type not in self._schemas_by_class:
                self._schemas_by_class[output_type] = OutputSchema(output_type)
            return self._schemas_by_class[output_type]
        schema = previous_setup.schema if output_type is None else output_type
        if schema is None:
            return None
        for output_schema in self._schemas_by_class.values():
            if output_schema.schema == schema:
                return output_schema
        # A stored schema may contain a null keyword, which is refused in a new one.
        return OutputSchema(remove_empty_keywords(schema) if output_type is None else schema)

    def _build_attachments(self, attachments: Sequence[str | Image]) -> list[Text | Image]:
        return [
            attachment if isinstance(attachment, Image) else self._build_text(attachment, "attachment")
            for attachment in attachments
        ]

    def _build_text(self, text: str, source: Source) -> Text:
        return Text(self._services.settings.secrets.mask_text(replace_surrogates(text)), source)

    @contextmanager
    def _track_run(self, run: Run) -> Iterator[None]:
        self._active_runs[run] = anyio.Event()
        try:
            yield
        finally:
            self._active_runs.pop(run).set()


@contextmanager
def _observe_run(run: Run) -> Iterator[None]:
    """Add the trace and the log as observers, if the program has set up either."""
    active_model = run.loop.model_caller.active_model
    if LOGGER.isEnabledFor(logging.INFO):
        run.events.add_observer(RunLog(run.session, active_model, run.run_config.deadline))
    # Unless that module has been imported, no tracer provider can have been set.
    if "opentelemetry.trace" not in sys.modules or not is_tracing_enabled():
        yield
        return
    run_trace = RunTrace(run.session, active_model)
    run.events.add_observer(run_trace)
    with run_trace.attach_context():
        yield
