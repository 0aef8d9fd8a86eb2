"""The state of one chat: its host, its session, and the values in the status line."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from importlib import import_module

import anyio.to_thread

from doorkeep import events
from doorkeep.cli.ui.output import print_warning
from doorkeep.cli.ui.progress import ProgressPrinter
from doorkeep.cli.ui.terminal import Terminal
from doorkeep.config.models import ENVIRONMENT_MODEL_NAME, ModelSettings
from doorkeep.config.schema import Config
from doorkeep.errors import UsageError
from doorkeep.host import ContextUsage, Host, RunOptions
from doorkeep.journal.entries import UsageEntry
from doorkeep.journal.session import Session
from doorkeep.journal.state import UsageTotals
from doorkeep.messages import Image, JSONObject
from doorkeep.text import to_single_line

_STATUS_SEPARATOR = " \u00b7 "


@dataclass
class Chat:
    host: Host
    view: ProgressPrinter
    terminal: Terminal | None
    run_options: RunOptions
    is_typed: bool  # Whether stdin is a terminal.
    is_saved: bool
    session_id: str | None = None
    result: events.RunResult | None = None  # The result of the run that the latest input line started.
    is_running: bool = False
    should_exit: bool = False
    prompts: dict[str, JSONObject] = field(default_factory=dict)  # The keys have the form SERVER:NAME.
    config: Config = field(default_factory=Config)
    model: ModelSettings = field(default_factory=ModelSettings)
    _usage_totals: UsageTotals = field(default_factory=UsageTotals)
    _context_tokens: int = 0
    _context_window: int | None = None

    @property
    def model_name(self) -> str:
        name = self.config.model or ""
        return to_single_line(self.model.id if name == ENVIRONMENT_MODEL_NAME else name)

    @property
    def effort(self) -> str:
        levels = self.config.effort.first, self.config.effort.later
        if not any(levels):
            return ""
        return "/".join(dict.fromkeys(level or "unset" for level in levels))

    async def switch_session(self, session: Session | None) -> None:
        """Switch to the stored `session`, or to a new session if it is None."""
        session_id = session.id if session else None
        await self.load_settings(session_id)
        self.session_id = session_id
        self._usage_totals = session.usage_totals if session else UsageTotals()
        self._context_tokens = session.run.reply.usage.total if session and session.run.reply else 0

    async def load_settings(self, session_id: str | None) -> None:
        config = await self.host.choices(session_id)
        model = await self.host.model(session_id)
        self.config = config
        if model == self.model:
            return
        self.model = model
        self._context_window = model.context_window
        if model.provider != "script":
            # The SDK is imported in a thread now, so that the first request does not block keyboard input.
            sdk_name = "anthropic" if model.api == "messages" else "openai"
            await anyio.to_thread.run_sync(import_module, sdk_name)

    async def load_prompts(self) -> None:
        prompts_by_server = await self.host.prompts()
        self.prompts = {}
        for server_name, prompts in prompts_by_server.items():
            for prompt in prompts:
                self.prompts[f"{server_name}:{prompt['name']}"] = prompt

    async def measure_context(self) -> ContextUsage:
        usage = await self.host.context(self.session_id)
        self._context_tokens = sum(usage.parts.values())
        self._context_window = usage.window
        return usage

    async def send_message(self, text: str, attachments: Sequence[str | Image] = ()) -> None:
        if not self.model.vision and any(isinstance(attachment, Image) for attachment in attachments):
            print_warning(
                "This model is not known to support images, so a text note replaces each image. "
                "If it supports them, set `vision: true` for it."
            )
        options = self.run_options | {"typed": self.is_typed, "attachments": attachments, "on_event": self.handle_event}
        await self._execute_run(self.host.run(text, session=self.session_id, **options))

    async def resume_run(self) -> None:
        if not self.session_id or (await self.host.load_session(self.session_id)).is_done:
            raise UsageError("This session has no unfinished run. /resume SESSION opens another; /sessions lists them.")
        options = self.run_options | {"on_event": self.handle_event}
        await self._execute_run(self.host.resume(self.session_id, **options))

    def handle_event(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self.session_id = event.session
        elif isinstance(event, events.StepFinished):
            self._context_tokens = event.usage.total
            self._context_window = event.context_window
            self._usage_totals.add_entry(UsageEntry(event.usage, event.cost, event.currency))
        elif isinstance(event, events.RunFinished):
            self.result = event.result
        self.view(event)

    def format_status(self, width: int) -> str:
        """Return the status line. Trailing fields are omitted until it is shorter than `width`."""
        servers = self.host.describe_servers()
        model_name = to_single_line(self.model_name, max(8, width // 3))
        fields = [
            f"{model_name} {self.effort}".strip(),
            self._format_context_usage(width),
            self._format_cost(),
            ", ".join(f"{server.name} is starting" for server in servers if server.state == "starting"),
            ", ".join(f"{server.name} failed" for server in servers if server.state == "failed"),
            "" if self.is_saved else "not saved",
            "/help",
        ]
        while True:
            line = _STATUS_SEPARATOR.join(filter(None, fields))
            if len(line) < width or len(fields) == 1:
                return line
            fields.pop()

    def _format_context_usage(self, width: int) -> str:
        if not self._context_tokens:
            return ""
        text = f"{self._context_tokens / 1000:.1f}k"
        if self._context_window:
            text += f" ({self._context_tokens / self._context_window:.0%})"
        return f"context {text}" if width >= 60 else text

    def _format_cost(self) -> str:
        totals = self._usage_totals
        if not totals.cost:
            return ""
        unpriced_suffix = "" if totals.is_priced else "+"
        return f"{totals.cost:.4f} {totals.currency}{unpriced_suffix}"

    async def _execute_run(self, run: Awaitable[events.RunResult]) -> None:
        self.is_running = True
        try:
            self.result = await run
        finally:
            self.is_running = False
        if self.result.status == "done":
            self.view.print_answer(self.result, structured=not isinstance(self.result.output, str))
        await self.load_settings(self.session_id)  # The configuration file may have changed during the run.
