"""`doorkeep worker`."""

from contextlib import suppress

import click

from doorkeep.cli.options import config_option, log_option, verbose_option
from doorkeep.cli.ui.output import print_server_stderr, print_status, print_warning
from doorkeep.text import to_single_line
lazy from doorkeep.cli.settings import load_cli_settings
lazy from doorkeep.cli.signals import run_interruptibly
lazy from doorkeep.cluster import open_cluster
lazy from doorkeep.cluster.worker import run_worker
lazy from doorkeep.events import Event, Notice
lazy from doorkeep.host import Host


@click.command("worker")
@config_option
@log_option
@verbose_option
def start_worker(config: str | None, verbose: bool) -> None:
    """Execute the runs that `batch` and `serve` submit to a cluster."""
    settings = load_cli_settings(config)

    async def process_runs() -> None:
        async with (
            open_cluster(settings) as (store, dispatcher),
            Host(settings, store=store, on_stderr=print_server_stderr if verbose else None) as host,
        ):
            tools = await host.tools(_print_notice)
            host.require_unchanged_tools()  # With changed tools, every run on this worker would fail.
            queue = f"{to_single_line(dispatcher.cluster.task_queue)} at {dispatcher.cluster.temporal}"
            print_status(f"Taking runs from {queue}, with {len(tools)} tools. Ctrl-C releases them to other workers.")
            await run_worker(host, dispatcher, _print_session_status)

    with suppress(click.Abort):  # A signal is the normal way to stop a worker, so the exit code is 0.
        run_interruptibly(process_runs)


def _print_notice(event: Event) -> None:
    if isinstance(event, Notice):
        print_warning(event.text)


def _print_session_status(session_id: str, text: str) -> None:
    print_status(to_single_line(f"{session_id} {text}"))
