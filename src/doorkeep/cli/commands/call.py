"""`doorkeep call`."""

import click

from doorkeep.cli.options import config_option, json_option, parse_tool_arguments, verbose_option
from doorkeep.cli.ui.output import print_json
from doorkeep.text import escape_controls
lazy from doorkeep.cli.hosts import open_tool_host
lazy from doorkeep.cli.signals import run_interruptibly
lazy from doorkeep.cli.ui.progress import ProgressPrinter
lazy from doorkeep.events import Event, ToolFinished, ToolProgress

_EXIT_CODES = {"ok": 0, "invalid": 2}  # Every other outcome exits with 1.


@click.command("call")
@click.argument("tool_name", metavar="SERVER.TOOL")
@click.argument("arguments_json", metavar="[JSON]", default="{}")
@config_option
@json_option
@verbose_option
def call_tool(tool_name: str, arguments_json: str, config: str | None, as_json: bool, verbose: bool) -> int:
    """Call one tool directly. That counts as the approval; deny rules still apply."""
    arguments = parse_tool_arguments(arguments_json)
    progress_printer = ProgressPrinter(live=False)

    def print_progress(event: Event) -> None:
        if isinstance(event, ToolProgress):
            progress_printer(event)

    async def execute_call() -> ToolFinished:
        async with open_tool_host(tool_name, config, verbose=verbose) as host:
            return await host.call(tool_name, arguments, print_progress)

    result = run_interruptibly(execute_call)
    if as_json:
        call = result.call
        print_json({"server": call.server, "tool": call.tool, "outcome": result.outcome, "output": result.text})
    else:
        click.echo(escape_controls(result.text), err=result.outcome != "ok")
    return _EXIT_CODES.get(result.outcome, 1)
