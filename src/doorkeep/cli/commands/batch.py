"""`doorkeep batch`."""

import os
import sys
from collections import Counter
from typing import Any
lazy from pathlib import Path

import click

from doorkeep.cli.options import (
    FILE,
    POSITIVE_INTEGER,
    allow_option,
    config_option,
    json_option,
    log_option,
    model_name_option,
    verbose_option,
)
from doorkeep.cli.ui.output import print_json, print_status, print_warning
from doorkeep.cli.ui.streams import get_write_error
from doorkeep.text import to_json, to_single_line
lazy from doorkeep.batch import Batch, Task, read_tasks
lazy from doorkeep.cli.hosts import open_dispatcher
lazy from doorkeep.cli.run_driver import EXIT_CODES, RunFlags
lazy from doorkeep.cli.settings import load_cli_settings
lazy from doorkeep.cli.signals import run_interruptibly
lazy from doorkeep.cli.ui.formatting import format_call_summary
lazy from doorkeep.events import RunResult
lazy from doorkeep.serializers import encode_run_result

_STATUSES_BY_SEVERITY = ("interrupted", "failed", "limit", "paused")
_ERASE_LINE = "\r\x1b[K"


class _BatchReporter:
    """Prints the result of each task, updates the progress bar, and counts the statuses."""

    def __init__(self, task_count: int, *, as_json: bool) -> None:
        self.progress_bar = click.progressbar(
            length=task_count, file=sys.stderr, hidden=not sys.stderr.isatty(), show_pos=True, width=0
        )
        self.status_counts = Counter[str]()
        self._skipped_count = 0
        self._as_json = as_json

    def print_result(self, task: Task, result: RunResult, is_skipped: bool) -> None:
        self.status_counts[result.status] += 1
        if is_skipped:
            self._skipped_count += 1
        if not self.progress_bar.hidden:
            click.echo(_ERASE_LINE, nl=False, err=True)
        if self._as_json:
            print_json({"id": task.id, "skipped": is_skipped, **encode_run_result(result)})
        else:
            columns = [str(task.id), result.status, result.session, _summarize_result(result)]
            click.echo("\t".join(map(to_single_line, columns)))
        self.progress_bar.update(1)

    def get_worst_status(self) -> str:
        return next((status for status in _STATUSES_BY_SEVERITY if self.status_counts[status]), "done")

    def print_summary(self, *, uses_cluster: bool) -> None:
        summary = ", ".join(f"{count} {status}" for status, count in self.status_counts.items())
        if self._skipped_count:
            summary += f" ({self._skipped_count} from an earlier run)"
        print_status(f"{summary}.")
        if self.status_counts["paused"]:
            command_hint = "" if uses_cluster else "with `doorkeep approve SESSION`, or "
            print_status(f"Approve or deny the paused calls {command_hint}on `doorkeep serve`'s page.")
        if self.get_worst_status() not in ("done", "paused"):
            print_status("Run the batch again to continue the unfinished tasks.")


def _summarize_result(result: RunResult) -> str:
    if result.status != "done":
        return result.error or "; ".join(map(format_call_summary, result.pending))
    return result.output if isinstance(result.output, str) else to_json(result.output)


@click.command("batch")
@click.argument("file", type=FILE)
@config_option
@model_name_option
@click.option("-j", "--concurrency", type=POSITIVE_INTEGER, default=4, show_default=True, help="Concurrent tasks.")
@click.option("--max-cost", type=click.FloatRange(0, min_open=True), help="Limit on the cost of the whole batch.")
@click.option("--max-tokens", type=POSITIVE_INTEGER, help="Limit on input and output tokens of the whole batch.")
@click.option("--max-steps", type=POSITIVE_INTEGER, help="Limit on model requests of each task.")
@allow_option
@click.option(
    "--on-ask", type=click.Choice(["pause", "deny"]), help="For a call that needs approval.  [default: pause]"
)
@click.option("--schema", type=FILE, metavar="FILE", help="A JSON Schema that each answer must match.")
@click.option("--name", help="A new name runs every task again.  [default: FILE's full path]")
@json_option
@verbose_option
@log_option
def run_batch(
    file: str, concurrency: int, max_tokens: int | None, max_cost: float | None, name: str | None, **run_flags: Any
) -> int:
    """Run the tasks in FILE: one per line, or JSON lines. A second run skips the finished tasks."""
    limits: dict[str, Any] = {"max_tokens": max_tokens, "max_cost": max_cost}
    budget = {limit_name: value for limit_name, value in limits.items() if value}
    flags = RunFlags(**run_flags, effort=None, thinking_budget=None, max_tokens=None, max_cost=None)
    options = flags.get_options_with_overrides()
    tasks = read_tasks(Path(file), name or os.path.realpath(file))
    settings = load_cli_settings(flags.config)
    reporter = _BatchReporter(len(tasks), as_json=flags.as_json)

    async def run_tasks() -> None:
        async with open_dispatcher(settings, flags.verbose) as (host, dispatcher):
            batch = Batch(host, dispatcher, options, budget)

            def handle_result(task: Task, result: RunResult, is_skipped: bool) -> None:
                reporter.print_result(task, result, is_skipped)
                if get_write_error("stdout"):
                    batch.stop_scheduling("its results cannot be written to stdout.")

            with reporter.progress_bar:
                await batch.run_tasks(tasks, concurrency, handle_result)
            if batch.stop_reason:
                print_warning(f"The batch stopped: {batch.stop_reason}")

    try:
        run_interruptibly(run_tasks)
    except click.Abort:
        reporter.status_counts["interrupted"] = len(tasks) - reporter.status_counts.total()
    reporter.print_summary(uses_cluster=bool(settings.config.cluster))
    return EXIT_CODES[reporter.get_worst_status()]
