"""`doorkeep tools`."""

from typing import Any
lazy import shutil

import click

from doorkeep.cli.options import allow_option, config_option, json_option, verbose_option
from doorkeep.cli.ui.output import print_json, print_status, print_warning
from doorkeep.text import to_single_line
lazy from doorkeep.cli.hosts import open_tool_host
lazy from doorkeep.cli.signals import run_interruptibly
lazy from doorkeep.cli.ui.progress import ProgressPrinter
lazy from doorkeep.configured_servers import describe_missing_servers
lazy from doorkeep.host import ToolStatus


@click.command("tools")
@click.option("--search", metavar="TEXT", help="List the best matches, as the model's find_tools ranks them.")
@config_option
@allow_option
@json_option
@verbose_option
def list_tools(search: str | None, config: str | None, allow: tuple[str, ...], as_json: bool, verbose: bool) -> int:
    """List the tools, each with the decision that a call would get."""

    async def load_tool_statuses() -> tuple[list[ToolStatus], bool]:
        async with open_tool_host("", config, verbose=verbose) as host:
            await host.tools(ProgressPrinter(live=False))
            statuses = host.describe_tools(allow=allow, search=search)
            change_messages = [server.changes_message for server in host.describe_servers() if server.changes_message]
            for message in change_messages:
                print_warning(message)
            if not host.settings.servers:
                print_warning(describe_missing_servers(host.settings))
            return statuses, bool(change_messages)

    statuses, has_changed_tools = run_interruptibly(load_tool_statuses)
    rows = [_encode_tool_status(status) for status in statuses]
    if as_json:
        print_json(rows)
    elif search is not None and not rows:
        print_status("No tool matches the --search text.")
    else:
        _print_tool_table(rows)
    return 2 if has_changed_tools else 0


def _encode_tool_status(status: ToolStatus) -> dict[str, Any]:
    reason = status.decision.reason
    if status.availability == "depends":
        reason = "the verdict depends on its arguments; use `doorkeep explain` for a specific call"
    return {
        "server": status.tool.server,
        "tool": status.tool.name,
        "name": status.model_name,
        "decision": status.availability,
        "reason": reason,
        "description": "" if status.availability == "withheld" else status.tool.description,
    }


def _print_tool_table(rows: list[dict[str, Any]]) -> None:
    labels = [to_single_line(f"{row['server']}.{row['tool']}") for row in rows]
    label_width = min(50, max(map(len, labels), default=0))
    description_width = max(20, shutil.get_terminal_size((120, 0)).columns - label_width - 14)
    for label, row in zip(labels, rows, strict=True):
        description = to_single_line(" ".join(row["description"].split()), description_width)
        click.echo(f"{label:{label_width}}  {row['decision']:8}  {description}")
