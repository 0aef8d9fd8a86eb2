"""Runs eval trials with a progress bar and prints their report, for `eval` and `replay`."""

import sys

import click

from doorkeep.cli.signals import run_interruptibly
from doorkeep.cli.ui.output import print_json, print_warning
from doorkeep.evals.report import build_rows, explain_failures, format_table
from doorkeep.evals.runner import SETUP_CHECK_NAME, Trial, run_trials
from doorkeep.messages import JSONObject


def run_trials_with_progress(trials: list[Trial], job_count: int = 4) -> list[JSONObject]:
    """Run `trials`, and return the rows of the report."""
    notes: list[str] = []
    for trial in trials:
        notes += trial.settings.notes
    for note in dict.fromkeys(notes):
        print_warning(note)
    with click.progressbar(length=len(trials), show_pos=True, file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
        run_interruptibly(lambda: run_trials(trials, job_count, lambda: bar.update(1)))
    return build_rows(trials)


def print_trial_report(rows: list[JSONObject], as_json: bool) -> None:
    if as_json:
        print_json(rows)
        return
    for row in rows:
        if row["failures"]:
            click.echo("\n".join(explain_failures(row)) + "\n")
    click.echo("\n".join(format_table(rows)))


def get_trial_exit_code(rows: list[JSONObject]) -> int:
    """Return 2 if a case could not be set up, 1 for any other failure, and otherwise 0."""
    failure_kinds: set[str] = set()
    for row in rows:
        failure_kinds.update(failure["what"] for failure in row["failures"])
    if SETUP_CHECK_NAME in failure_kinds:
        return 2
    return 1 if failure_kinds else 0
