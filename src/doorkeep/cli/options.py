"""The options and arguments that several commands share."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import click
lazy from click.shell_completion import CompletionItem
lazy from pydantic_core import from_json

from doorkeep.errors import UsageError
from doorkeep.text import to_single_line
lazy from doorkeep.cli.run_log import open_run_log
lazy from doorkeep.cli.session_store import query_store

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

FILE = click.Path(readable=False)  # Enables shell completion only. The code that reads the file reports its errors.
POSITIVE_INTEGER = click.IntRange(min=1)

_MAX_COMPLETIONS = 30


def combine_options(*decorators: Decorator) -> Decorator:
    def apply_decorators(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def complete_session_id(context: click.Context, parameter: click.Parameter, prefix: str) -> list[CompletionItem]:
    summaries = query_store(lambda store: store.list_summaries())
    matches = [summary for summary in summaries if summary.session.startswith(prefix)]
    return [CompletionItem(match.session, help=to_single_line(match.title, 60)) for match in matches[:_MAX_COMPLETIONS]]


def parse_tool_arguments(text: str) -> dict[str, Any]:
    hint = """Write them as a JSON object, like '{"path": "a.txt"}'."""
    try:
        arguments = from_json(os.fsencode(text), allow_inf_nan=False)
    except ValueError as error:
        raise UsageError(f"The arguments cannot be parsed: {error}. {hint}") from None
    if not isinstance(arguments, dict):
        raise UsageError(f"The arguments must be a JSON object. {hint}")
    return arguments


def _handle_log_option(context: click.Context, parameter: click.Parameter, path: str | None) -> None:
    if path is not None and not context.resilient_parsing:
        open_run_log(path)


session_argument = partial(click.argument, "session", shell_complete=complete_session_id)

config_option = click.option(
    "--config", type=FILE, metavar="FILE", help="Read only this file. Passing this option implies consent."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
verbose_option = click.option("-v", "--verbose", is_flag=True, help="Show the servers' stderr.")
allow_option = click.option(
    "--allow", multiple=True, metavar="SERVER.TOOL", help="Run matching tools without approval (glob)."
)
file_option = click.option(
    "--file", "files", type=FILE, multiple=True, metavar="FILE", help="Attach a text file or an image."
)
log_option = click.option(
    "--log",
    type=FILE,
    metavar="FILE",
    callback=_handle_log_option,
    expose_value=False,
    help="Append a JSON log that contains no content.",
)
model_name_option = click.option(
    "--model", metavar="MODEL", help="A name under `models`, PROVIDER/MODEL-ID, local or script:FILE."
)
config_override_option = click.option(
    "--config", type=FILE, metavar="FILE", help="Run under this configuration instead."
)

model_options = combine_options(
    model_name_option,
    click.option("--effort", metavar="LEVEL", help="Reasoning effort, such as low or high."),
    click.option("--thinking-budget", type=int, metavar="TOKENS", help="For models that accept a thinking budget."),
    click.option("--max-steps", type=int, help="Limit on model requests in the run."),
    click.option("--max-tokens", type=int, help="Limit on input and output tokens in the run."),
    click.option("--max-cost", type=float, help="Limit on the cost of the run."),
)
run_options = combine_options(
    config_option,
    model_options,
    allow_option,
    click.option("--on-ask", type=click.Choice(["pause", "deny"]), help="Do this instead of prompting for approval."),
    click.option("--schema", type=FILE, metavar="FILE", help="A JSON Schema that the answer must match."),
    click.option("--events", is_flag=True, help="Print the run's events as JSON lines."),
    log_option,
    json_option,
    verbose_option,
)
session_options = combine_options(
    click.option("-c", "--continue", "use_latest", is_flag=True, help="Continue this directory's latest session."),
    click.option(
        "--no-save", "save", flag_value=False, default=True, help="Do not store the session. It cannot be resumed."
    ),
)
destination_options = combine_options(
    click.option("--project", is_flag=True, help="Write the working directory's doorkeep.yaml, not the user's file."),
    click.option("--config", type=FILE, metavar="FILE", help="Write this file, not the user's file."),
)
