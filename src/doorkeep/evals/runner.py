"""Plans and runs the trials of eval cases. Each trial has a separate `Host`."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import anyio

from doorkeep.calls import Answer, ApprovalRequest
from doorkeep.config import directories
from doorkeep.config.models import ModelSettings, Price
from doorkeep.config.settings import Settings, load_settings, resolve_path
from doorkeep.errors import DoorkeepError, UsageError
from doorkeep.evals.attempts import list_attempts, split_by_task
from doorkeep.evals.cases import Case, Turn
from doorkeep.evals.checks import Failure, RunChecker
from doorkeep.evals.isolation import IsolatedTrustStore, build_recorded_servers, build_replay_settings
from doorkeep.evals.matching import CallMatcher
from doorkeep.evals.shared_models import SharedModels, resolve_model_names
from doorkeep.events import Event, Notice, RunResult
from doorkeep.filesystem import path_exists
from doorkeep.host import Host
from doorkeep.models.lookup import Model
from doorkeep.models.scripted import ScriptedModel
from doorkeep.text import to_json

SETUP_CHECK_NAME = "setup"  # The `check_name` of the failure of a case that cannot run.
_SCRIPTED_MODEL_NAME = "scripted"
_SCRIPTED_MODEL_SETTINGS = ModelSettings(provider="script", id=_SCRIPTED_MODEL_NAME, price=Price(input=0, output=0))


@dataclass(eq=False)
class Trial:
    """One execution of one case with one model."""

    case: Case
    settings: Settings
    model_name: str
    results: list[RunResult] = field(default_factory=list)  # One for each task.
    failures: list[Failure] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    seconds: float = 0

    def collect_notice(self, event: Event) -> None:
        if isinstance(event, Notice):
            self.notices.append(event.text)


def plan_trials(
    cases: Sequence[Case], config: str | None = None, models: Sequence[str] = (), repeat: int = 1
) -> list[Trial]:
    """Load every configuration first, so that an invalid one is reported before any model request is billed."""
    trials: list[Trial] = []
    settings_cache: dict[str, Settings] = {}
    for case in cases:
        try:
            settings = _load_case_settings(case, config, settings_cache)
            if case.replies is None:
                model_names = resolve_model_names(settings, models or [case.model])
            else:
                model_names = [_SCRIPTED_MODEL_NAME]
        except UsageError as error:
            raise UsageError(f"{case.source_location}: {error}") from None
        for model_name in dict.fromkeys(model_names):
            trials.extend(Trial(case, settings, model_name) for _ in range(repeat))
    return trials


def _load_case_settings(case: Case, config_override: str | None, cache: dict[str, Settings]) -> Settings:
    cwd = resolve_path(case.directory, case.cwd) if case.cwd else directories.get_working_directory()
    if case.recorded is None:
        _check_cwd(cwd)
    source = resolve_path(case.directory, case.config) if isinstance(case.config, str) else case.config
    if config_override:
        source = Path(config_override).absolute()
    allow_unset = case.replies is not None and case.recorded is not None  # A replay needs no credentials.

    cache_key = to_json([source, cwd, case.directory, allow_unset])
    if cache_key not in cache:
        # In an inline configuration, `${config_dir}` is the directory of the case file.
        base_directory = case.directory if isinstance(source, dict) else cwd
        settings = load_settings(source, base_directory, allow_unset=allow_unset)
        cache[cache_key] = replace(settings, cwd=cwd.resolve())
    return cache[cache_key]


def _check_cwd(cwd: Path) -> None:
    try:
        if not (path_exists(cwd) and cwd.is_dir()):
            raise UsageError(f"`cwd` is {cwd}, and there is no such directory.")
    except OSError as error:
        raise UsageError(f"`cwd` is {cwd}, which cannot be read: {error.strerror}.") from None


async def run_trials(trials: Sequence[Trial], jobs: int = 4, on_finished: Callable[[], object] = lambda: None) -> None:
    """Run up to `jobs` trials concurrently, and call `on_finished` after each one."""
    queued_trials = iter(trials)

    async def process_queue(shared_models: SharedModels) -> None:
        for trial in queued_trials:
            start_time = anyio.current_time()
            try:
                with _prepare_settings(trial) as settings:
                    await _run_trial(trial, settings, shared_models)
            except (DoorkeepError, OSError) as error:
                trial.failures.append(Failure(SETUP_CHECK_NAME, "a case that can run", str(error)))
            trial.seconds = anyio.current_time() - start_time
            on_finished()

    async with aclosing(SharedModels()) as shared_models, anyio.create_task_group() as task_group:
        for _ in range(min(jobs, len(trials))):
            task_group.start_soon(process_queue, shared_models)


@contextmanager
def _prepare_settings(trial: Trial) -> Iterator[Settings]:
    """If the case has `files`, the working directory is a temporary directory that contains them."""
    settings = trial.settings if trial.case.recorded is None else build_replay_settings(trial.settings)
    if trial.case.files is None:
        yield settings
        return
    with tempfile.TemporaryDirectory(prefix="doorkeep-eval-") as temp_directory:
        for name, text in trial.case.files.items():
            path = Path(temp_directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode(errors="replace"))
        yield replace(settings, cwd=Path(temp_directory).resolve())


async def _run_trial(trial: Trial, settings: Settings, shared_models: SharedModels) -> None:
    case = trial.case
    tool_sources = {} if case.recorded is None else build_recorded_servers(settings, case.recorded)
    trust_store = IsolatedTrustStore(directories.get_state_directory())
    async with Host(settings, save=False, trust=trust_store, tool_sources=tool_sources) as host:
        for turn_number, turn in enumerate(case.turns, 1):
            model = await _open_turn_model(trial, turn, shared_models)
            result = await _run_turn(host, trial, turn, model)
            trial.results.append(result)
            prefix = f"task {turn_number}, " if case.then else ""
            for failure in await _check_turn(host, turn, result):
                trial.failures.append(replace(failure, check_name=prefix + failure.check_name))


async def _open_turn_model(trial: Trial, turn: Turn, shared_models: SharedModels) -> Model:
    if turn.replies is None:
        return await shared_models.open_model(trial.settings, trial.model_name, trial.collect_notice)
    previous_step_count = sum(result.steps for result in trial.results)
    return Model(ScriptedModel(turn.replies, step_offset=previous_step_count), _SCRIPTED_MODEL_SETTINGS)


async def _run_turn(host: Host, trial: Trial, turn: Turn, model: Model) -> RunResult:
    matcher = CallMatcher(host)

    async def answer_request(request: ApprovalRequest) -> Answer:
        is_approved = any(matcher.matches_call(pattern, request) for pattern in turn.approve)
        return Answer(is_approved, by="the case")

    return await host.run(
        turn.task,
        session=trial.results[-1].session if trial.results else None,
        model=model,
        typed=turn.typed,
        attachments=turn.attachments,
        output=turn.output_schema,
        allow=turn.allow,
        limits=turn.limits.model_dump(exclude_unset=True),
        approver=None if turn.expect.status == "paused" else answer_request,
        on_event=trial.collect_notice,
    )


async def _check_turn(host: Host, turn: Turn, result: RunResult) -> list[Failure]:
    journal = await host.transcript(result.session)
    attempts = list_attempts(split_by_task(journal)[-1])
    failures = list(RunChecker(host, attempts).find_failures(turn.expect, result))
    if result.status == "done" and result.steps < len(turn.replies or ()):  # Calls in unused replies were not tested.
        failures.append(Failure("replies", "all are used", f"reply {result.steps} ended the run: it was the answer"))
    return failures
