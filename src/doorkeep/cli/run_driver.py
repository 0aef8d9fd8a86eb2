"""Drives one run from the command line, from opening the host to the exit code."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import click

from doorkeep.calls import ApprovalRequest
from doorkeep.cli.session_store import open_store
from doorkeep.cli.settings import load_cli_settings
from doorkeep.cli.signals import run_interruptibly
from doorkeep.cli.ui.output import print_json, print_server_stderr
from doorkeep.cli.ui.progress import ProgressPrinter, print_run_outcome
from doorkeep.cli.ui.terminal import Terminal
from doorkeep.config.reading import read_document
from doorkeep.config.settings import Settings
from doorkeep.errors import UsageError
from doorkeep.events import Event, RunFinished, RunResult
from doorkeep.host import Host, OverrideOptions, RunOptions
from doorkeep.journal.session import Session
from doorkeep.options import HostOptions
from doorkeep.serializers import encode_event, encode_run_result

EXIT_CODES = {"done": 0, "failed": 1, "paused": 3, "limit": 4, "interrupted": 130}
APPROVER_NAME = "command line"  # Recorded as `by` for `approve` and `deny`.

type RunAction = Callable[[Host, RunOptions], Awaitable[RunResult]]


@dataclass(frozen=True)
class RunFlags:
    config: str | None
    model: str | None
    effort: str | None
    thinking_budget: int | None
    max_steps: int | None
    max_tokens: int | None
    max_cost: float | None
    allow: tuple[str, ...]
    verbose: bool
    on_ask: Literal["pause", "deny"] | None = None
    schema: str | None = None
    events: bool = False
    as_json: bool = False
    save: bool = True

    def get_overrides(self) -> OverrideOptions:
        limit_flags = {"max_steps": self.max_steps, "max_tokens": self.max_tokens, "max_cost": self.max_cost}
        limits = {name: value for name, value in limit_flags.items() if value is not None}
        return {"model": self.model, "effort": self.effort, "thinking_budget": self.thinking_budget, "limits": limits}

    def get_run_options(self) -> RunOptions:
        for pattern in self.allow:
            if "." not in pattern and pattern != "*":
                raise UsageError(f"--allow takes SERVER.TOOL, as in --allow '{pattern}.*' or --allow '*.{pattern}'.")
        schema = read_document(Path(self.schema)).data if self.schema else None
        if self.schema and not isinstance(schema, dict):
            raise UsageError(f'{self.schema} contains no JSON Schema: expected an object like {{"type": "object"}}.')
        return RunOptions(allow=self.allow, on_ask=self.on_ask, output=schema)

    def get_options_with_overrides(self) -> RunOptions:
        return self.get_run_options() | cast(RunOptions, self.get_overrides())


def build_host_options(terminal: Terminal | None, *, verbose: bool) -> HostOptions:
    options = HostOptions(on_stderr=print_server_stderr if verbose else None)
    if terminal:
        options["approver"] = terminal.ask_approval
        options["reviewer"] = terminal.ask_review
        options["elicitor"] = terminal.ask_elicitation
    return options


def open_host(settings: Settings, terminal: Terminal | None, *, verbose: bool = False, save: bool = True) -> Host:
    options = build_host_options(terminal, verbose=verbose)
    options["save"] = save
    return Host(settings, **options)


async def load_stored_session(session_id: str) -> Session:
    async with open_store() as store:
        return await Session.load_session(store, session_id)


def load_session_settings(session: Session, config: str | None) -> Settings:
    """Load the configuration and working directory that `session` recorded. `config` replaces the recorded file."""
    assert session.setup
    cwd = Path(session.setup.cwd)
    if not cwd.is_dir():
        raise UsageError(
            f"Session {session.id} ran in {cwd}, which no longer exists. Restore the directory, or start a new session."
        )
    config_path = str(Path(config).absolute()) if config else session.setup.config
    return load_cli_settings(config_path, cwd)


def drive_run(flags: RunFlags, session_id: str | None, action: RunAction) -> int:
    """Open a host, run `action` on it, print the progress and the result, and return the exit code."""
    options = flags.get_options_with_overrides()
    terminal = None if flags.on_ask else Terminal.detect_terminal()
    if not flags.save and not terminal and not flags.on_ask:
        options["on_ask"] = "deny"  # An unsaved run could not be approved after a pause.
    finished_results: list[RunResult] = []
    pending_requests: list[ApprovalRequest] = []
    progress_printer = ProgressPrinter(live=sys.stdout.isatty() and not (flags.as_json or flags.events))
    has_schema = flags.schema is not None

    def handle_event(event: Event) -> None:
        if flags.events:
            print_json(encode_event(event))
        else:
            progress_printer(event)
        if isinstance(event, RunFinished):
            finished_results.append(event.result)

    async def run_action() -> RunResult:
        nonlocal has_schema
        if session_id:
            session = await load_stored_session(session_id)
            settings = load_session_settings(session, flags.config)
            if session.setup and session.setup.schema is not None:
                has_schema = True
        else:
            settings = load_cli_settings(flags.config)
        async with open_host(settings, terminal, verbose=flags.verbose, save=flags.save) as host:
            result = await action(host, options | {"on_event": handle_event})
            if result.status == "paused":
                pending_requests.extend(await host.pending(result.session))
            return result

    try:
        result = run_interruptibly(run_action)
    except click.Abort:
        if not finished_results:
            raise
        result = finished_results[-1]
    if flags.as_json:
        print_json(_encode_result_summary(result))
    elif result.status == "done" and not flags.events:
        progress_printer.print_answer(result, structured=has_schema)
    print_run_outcome(result, saved=flags.save, requests=pending_requests)
    return EXIT_CODES[result.status]


def prompt_for_pending_calls(flags: RunFlags, session_id: str) -> int:
    """Resume a paused run with a terminal prompt for each pending call, and return the exit code."""
    session = run_interruptibly(lambda: load_stored_session(session_id))
    call_ids = [call.id for call in session.pending_calls]
    if not call_ids:
        raise UsageError(f"No call of session {session_id} is waiting for approval.")
    if flags.on_ask or not Terminal.detect_terminal():
        raise UsageError(f"There is no terminal to prompt on, so pass the ids of the calls: {' '.join(call_ids)}")
    return drive_run(flags, session_id, lambda host, options: host.resume(session_id, **options))


def _encode_result_summary(result: RunResult) -> dict[str, Any]:
    summary = encode_run_result(result)
    del summary["currency"]
    summary["usage"] = {"input_tokens": result.usage.input_tokens, "output_tokens": result.usage.output_tokens}
    return summary
