"""`doorkeep init`."""

import os
import sys
from collections.abc import Mapping, Sequence
lazy import shlex
lazy import signal

import click

from doorkeep.cli.options import POSITIVE_INTEGER, destination_options
from doorkeep.errors import UsageError
from doorkeep.text import format_suggestion, to_single_line
lazy from doorkeep.cli.config_file import edit_config_file
lazy from doorkeep.cli.settings import warn_unset_variables
lazy from doorkeep.cli.ui.imports import import_discovered_files
lazy from doorkeep.cli.ui.model_selection import (
    ModelChoice,
    build_model_choice,
    describe_model_options,
    parse_variable_name,
    prompt_for_model,
)
lazy from doorkeep.config import directories
lazy from doorkeep.config.dialects import find_foreign_configs
lazy from doorkeep.config.editing import ConfigEditor
lazy from doorkeep.config.layer import build_layer, read_dotenv
lazy from doorkeep.config.reading import Document
lazy from doorkeep.models.lookup import resolve_model
lazy from doorkeep.models.providers import PROVIDERS


@click.command("init")
@click.option("--model", help="PROVIDER/MODEL-ID, `local`, or with --base-url the endpoint's model id.")
@click.option("--base-url", metavar="URL", help="An OpenAI-compatible endpoint.")
@click.option("--key-variable", metavar="NAME", help="The variable that contains the endpoint's API key.")
@click.option("--context-window", type=POSITIVE_INTEGER, metavar="TOKENS", help="If it cannot be detected.")
@click.option("--import/--no-import", "should_import", default=None, help="Copy the servers of other hosts.")
@click.option("--trust", "trusted_names", multiple=True, metavar="SERVER", help="Trust this server.")
@destination_options
def initialize_config(
    model: str | None,
    base_url: str | None,
    key_variable: str | None,
    context_window: int | None,
    should_import: bool | None,
    trusted_names: tuple[str, ...],
    project: bool,
    config: str | None,
) -> int:
    """Select a model, import your servers and run a first task. Existing settings are preserved.

    With --model, or without a terminal, there are no prompts.
    """
    if not model and (base_url or key_variable or context_window):
        raise UsageError("--base-url, --key-variable and --context-window require --model.")
    is_interactive = sys.stdin.isatty() and not model
    if is_interactive:  # Python's handler misses a SIGINT that arrives between a prompt and its read.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A project's `.env` is never read here, since the project has not been accepted yet.
    variables = read_dotenv(directories.get_user_config_path().with_name(".env"), []) | dict(os.environ)

    with edit_config_file(project, config) as editor:
        current_model = _describe_current_model(editor, variables)
        if model:
            key_variable = parse_variable_name(key_variable or "")
            _set_model(editor, build_model_choice(model, base_url, key_variable, context_window, variables))
        elif is_interactive:
            _set_model(editor, prompt_for_model(current_model, variables))
        elif not current_model:
            raise UsageError(f"There is no terminal to prompt on. Pass --model:\n{describe_model_options(variables)}")
        added_names = _import_host_servers(editor, should_import, is_interactive)
        if is_interactive:
            trusted_names += _prompt_for_trust(editor, [name for name in added_names if name not in trusted_names])
        _trust_servers(editor, trusted_names)
        editor.create_if_missing()

    warn_unset_variables(build_layer(Document(editor.path, {"models": editor.data.get("models")}), allow_unset=True))
    return _offer_next_steps(["--config", config] if config else [], is_interactive)


def _describe_current_model(editor: ConfigEditor, variables: Mapping[str, str]) -> str | None:
    config = editor.build_layer().config
    model_name = config.model or next(iter(config.models), None)
    if not model_name and variables.get("LLM_BASE_URL") and variables.get("LLM_MODEL"):
        return f"{variables['LLM_MODEL']}, from LLM_MODEL"
    return model_name


def _set_model(editor: ConfigEditor, choice: ModelChoice) -> None:
    if not choice:
        return
    if isinstance(choice, dict):
        entry_name = _find_entry_name(editor.data.get("models") or {}, choice)
        editor.set_value(("model",), entry_name)
        editor.set_value(("models", entry_name), choice)
    else:
        editor.set_value(("model",), choice)
    # Validate only the model's name, since its API key may be set later.
    placeholder_keys = {provider.key_variable: "unset" for provider in PROVIDERS.values() if provider.key_variable}
    config = editor.build_layer().config
    resolve_model(config.model, config.models, placeholder_keys, directories.get_working_directory())


def _find_entry_name(models: Mapping[str, object], entry: object) -> str:
    """Return the first of `main`, `main2` and so on that is unused in `models` or already has the value `entry`."""
    names = ["main", *(f"main{number}" for number in range(2, len(models) + 2))]
    return next(name for name in names if name not in models or models[name] == entry)


def _import_host_servers(editor: ConfigEditor, should_import: bool | None, is_interactive: bool) -> list[str]:
    """Return the names of the added servers. `should_import` is None without --import and --no-import."""
    hosts_by_path = find_foreign_configs(directories.get_working_directory())
    if hosts_by_path and should_import is None:
        host_names = ", ".join(dict.fromkeys(hosts_by_path.values()))
        if is_interactive:
            should_import = click.confirm(f"Import the servers of {host_names}?", default=True)
        else:
            click.echo(f"`doorkeep servers import` would copy the servers of {host_names}.")
    return import_discovered_files(editor, hosts_by_path, assume_yes=False) if should_import else []


def _prompt_for_trust(editor: ConfigEditor, names: Sequence[str]) -> tuple[str, ...]:
    # A server with a `default` has an allowlist, which trust would let its read-only tools bypass.
    candidate_names = [name for name in names if "default" not in editor.data["servers"][name]]
    if candidate_names:
        click.echo("A trusted server's read-only tools run without approval. Every other call still needs approval.")
    return tuple(name for name in candidate_names if click.confirm(f"Trust {to_single_line(name)}?"))


def _trust_servers(editor: ConfigEditor, names: Sequence[str]) -> None:
    for name in names:
        if editor.server_sections.get(name) != "servers":
            raise UsageError(
                f"There is no server '{name}' under `servers`.{format_suggestion(name, editor.server_sections)}"
            )
        editor.set_value(("servers", name, "trust"), "trusted")


def _offer_next_steps(config_flags: list[str], is_interactive: bool) -> int:
    if is_interactive:
        if click.confirm("Start the servers and send the model a test request?", default=True):
            _invoke_command("doctor", *config_flags)
        if task := click.prompt("A first task (Enter to finish)", "", show_default=False).strip():
            return _invoke_command("run", *config_flags, "--", task)
    doctor_command = shlex.join(["doorkeep", "doctor", *config_flags])
    chat_command = shlex.join(["doorkeep", "chat", *config_flags])
    click.echo(f"Next: {doctor_command}, then {chat_command}")
    return 0


def _invoke_command(*argv: str) -> int:
    root_command = click.get_current_context().find_root().command
    return root_command.main(argv, "doorkeep", standalone_mode=False) or 0
