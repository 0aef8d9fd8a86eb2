"""`doorkeep eval`."""

from pathlib import Path
from typing import BinaryIO

import click

from doorkeep.cli.options import POSITIVE_INTEGER, config_override_option, json_option, log_option
from doorkeep.errors import UsageError
lazy from doorkeep.cli.ui.trials import get_trial_exit_code, print_trial_report, run_trials_with_progress
lazy from doorkeep.evals.cases import load_cases
lazy from doorkeep.evals.report import format_junit
lazy from doorkeep.evals.runner import plan_trials


@click.command("eval")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH...")
@config_override_option
@click.option("--model", "models", multiple=True, metavar="MODEL", help="For cases without `replies`. Repeatable.")
@click.option(
    "--repeat", type=POSITIVE_INTEGER, default=1, metavar="N", help="Run each case N times, and report pass rates."
)
@click.option("--jobs", type=POSITIVE_INTEGER, default=4, metavar="N", help="Concurrent runs; 4 by default.")
@click.option("--junit", type=click.File("wb", lazy=False), metavar="FILE", help="Also write JUnit XML.")
@json_option
@log_option
def evaluate_cases(
    paths: tuple[Path, ...],
    config: str | None,
    models: tuple[str, ...],
    repeat: int,
    jobs: int,
    junit: BinaryIO | None,
    as_json: bool,
) -> int:
    """Run the cases in files, or in the *.eval.yaml files of directories."""
    cases = load_cases(paths)
    if models and all(case.replies is not None for case in cases):
        raise UsageError("Every case has `replies`, so none would use --model. Remove `replies` to test a real model.")
    rows = run_trials_with_progress(plan_trials(cases, config, models, repeat), jobs)
    if junit:
        junit.write(format_junit(rows))
    print_trial_report(rows, as_json)
    return get_trial_exit_code(rows)
