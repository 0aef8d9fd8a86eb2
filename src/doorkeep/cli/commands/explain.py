"""`doorkeep explain`."""

import click

from doorkeep.cli.options import allow_option, config_option, json_option, parse_tool_arguments
from doorkeep.cli.ui.output import print_json
from doorkeep.text import to_single_line
lazy from doorkeep.cli.hosts import open_tool_host
lazy from doorkeep.cli.signals import run_interruptibly
lazy from doorkeep.trust.authorizer import CallDecision

_VERDICT_LABELS = {"allow": "run", "ask": "ask", "deny": "deny"}


@click.command("explain")
@click.argument("tool_name", metavar="SERVER.TOOL")
@click.argument("arguments_json", metavar="[JSON]", default="{}")
@click.option("--task", default="", help="The task that the user would have typed, for the URLs in it.")
@config_option
@allow_option
@json_option
def explain_call(
    tool_name: str, arguments_json: str, task: str, config: str | None, allow: tuple[str, ...], as_json: bool
) -> None:
    """Print the decision that a call would get, and the reason."""
    arguments = parse_tool_arguments(arguments_json)

    async def decide_call() -> CallDecision:
        async with open_tool_host(tool_name, config, start="lazy") as host:  # The cached tool list is sufficient.
            return await host.explain(tool_name, arguments, task=task, allow=allow)

    decision = run_interruptibly(decide_call)
    verdict_label = _VERDICT_LABELS[decision.verdict]
    if as_json:
        print_json({"decision": verdict_label, "reason": decision.reason})
    else:
        click.echo(f"{verdict_label}: {to_single_line(decision.reason)}")
