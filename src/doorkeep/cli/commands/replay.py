"""`doorkeep replay`."""

import os
from pathlib import Path

import click

from doorkeep.cli.options import FILE, complete_session_id, config_override_option, json_option
from doorkeep.cli.ui.output import print_warning
from doorkeep.errors import UsageError
lazy from doorkeep.cli.session_store import query_store
lazy from doorkeep.cli.ui.trials import get_trial_exit_code, print_trial_report, run_trials_with_progress
lazy from doorkeep.config.reading import Document
lazy from doorkeep.evals.cases import parse_cases
lazy from doorkeep.evals.recording import record_case, to_yaml
lazy from doorkeep.evals.runner import plan_trials
lazy from doorkeep.journal.store import Store
lazy from doorkeep.messages import JSONObject


@click.command("replay")
@click.argument("session_ids", nargs=-1, required=True, metavar="SESSION...", shell_complete=complete_session_id)
@config_override_option
@click.option("--save", "save_path", type=FILE, metavar="FILE", help="Write the case to a new file, for `eval`.")
@json_option
def replay_sessions(session_ids: tuple[str, ...], config: str | None, save_path: str | None, as_json: bool) -> int:
    """Run stored sessions again with no model and no server, and show the decisions that would differ."""

    async def record_cases(store: Store) -> list[JSONObject]:
        return [await record_case(store, session_id) for session_id in dict.fromkeys(session_ids)]

    recorded_cases = query_store(record_cases)
    if config:
        recorded_cases = [case | {"config": os.path.abspath(config)} for case in recorded_cases]
    if save_path:
        _save_cases(recorded_cases, save_path)
    cases = parse_cases(Document(Path(save_path or "replay"), recorded_cases))
    rows = run_trials_with_progress(plan_trials(list(cases)))
    print_trial_report(rows, as_json)
    return get_trial_exit_code(rows)


def _save_cases(cases: list[JSONObject], path: str) -> None:
    try:
        with open(path, "x", encoding="utf-8", opener=_open_private_file) as file:
            file.write(to_yaml(cases if len(cases) > 1 else cases[0]))
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Pass the path of a new file to --save.") from None
    print_warning(f"{path} contains the conversation and the tools' results. Review it before you share it.")


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
