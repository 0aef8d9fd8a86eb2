"""Selects the model for `init`, from prompts or from flags."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import click

from doorkeep.cli.ui.output import print_warning
from doorkeep.model_discovery import (
    ContextWindows,
    fetch_ollama_context_window,
    get_ollama_url,
    list_configured_providers,
    list_endpoint_models,
    list_ollama_models,
    list_provider_models,
)
from doorkeep.models import local
from doorkeep.models.providers import PROVIDERS
from doorkeep.text import to_single_line

type ModelChoice = str | dict[str, Any] | None  # A value for `model`, an entry for `models`, or None for no change.

_MAX_MENU_LENGTH = 20
_OLLAMA_DEFAULT_WINDOW = 4096
_SMALL_WINDOW = 16_000
_OLLAMA_HINT = "Start Ollama with OLLAMA_CONTEXT_LENGTH=64000, and set `context_window` to match."


@dataclass(frozen=True)
class _ModelOption:
    label: str
    build_choice: Callable[[], ModelChoice]
    flag_value: str = ""  # The equivalent value of --model.


def build_model_choice(
    model: str, base_url: str | None, key_variable: str | None, context_window: int | None, variables: Mapping[str, str]
) -> ModelChoice:
    provider, _, model_id = model.partition("/")
    entry: dict[str, Any]
    if base_url:
        entry = {"id": model, "base_url": base_url}
        if not context_window:
            context_window = list_endpoint_models(base_url, variables.get(key_variable or "")).get(model)
    elif provider == "ollama" and model_id:
        return _build_ollama_entry(model_id, context_window)
    elif context_window or key_variable:
        entry = {"provider": provider, "id": model_id}
    else:
        return model
    if key_variable:
        entry["api_key"] = f"${{{key_variable}}}"
    if context_window:
        entry["context_window"] = context_window
    return entry


def prompt_for_model(current_model: str | None, variables: Mapping[str, str]) -> ModelChoice:
    options = [_ModelOption(f"keep {current_model}", lambda: None)] if current_model else []
    options += _discover_options(variables)
    options.append(_ModelOption("another endpoint (OpenAI-compatible)", partial(_prompt_for_endpoint, variables)))
    if not any(variables.get(provider.key_variable or "") for provider in PROVIDERS.values()):
        click.echo("No provider's API key is set. For a hosted model, export one such as OPENROUTER_API_KEY and rerun.")
    click.echo("Which model?")
    _print_menu([option.label for option in options])
    number: int = click.prompt("Number", default=1, type=click.IntRange(1, len(options)))
    return options[number - 1].build_choice()


def describe_model_options(variables: Mapping[str, str]) -> str:
    """Return one `doorkeep init` command line for each way to name a model."""
    flags = [f"--model {option.flag_value}   ({option.label})" for option in _discover_options(variables)]
    flags += ["--model PROVIDER/MODEL-ID", "--model MODEL-ID --base-url URL [--key-variable NAME]"]
    return "\n".join(f"  doorkeep init {flag}" for flag in flags)


def parse_variable_name(text: str) -> str:
    name = text.strip().strip("${}")
    is_variable_name = name.isidentifier() and (name.isupper() or name in os.environ)
    if name and not is_variable_name:
        raise click.BadParameter("Expected the name of a variable, such as MY_API_KEY, and not the key itself.")
    return name


def _discover_options(variables: Mapping[str, str]) -> list[_ModelOption]:
    options = []
    for provider in list_configured_providers(variables):
        label = f"{provider}: {PROVIDERS[provider].key_variable} is set"
        options.append(_ModelOption(label, partial(_prompt_for_hosted_model, provider), f"{provider}/MODEL-ID"))
    ollama_models = list_ollama_models(get_ollama_url())
    if ollama_models == []:
        print_warning("Ollama is running, but none of its models supports tools. Install one with `ollama pull`.")
    for name in ollama_models or ():
        options.append(_ModelOption(f"Ollama: {name}", partial(_build_ollama_entry, name, None), f"ollama/{name}"))
    if local.is_installed():
        options.append(_ModelOption("the embedded model: small, and downloaded on first use", lambda: "local", "local"))
    return options


def _print_menu(labels: Sequence[str]) -> None:
    for number, label in enumerate(labels, start=1):
        click.echo(f"  {number:2}  {to_single_line(label)}")


def _prompt_for_model_id(models: ContextWindows) -> str:
    menu_ids = list(models) if len(models) <= _MAX_MENU_LENGTH else []
    while True:
        _print_menu([_format_model_label(model_id, models[model_id]) for model_id in menu_ids])
        if menu_ids:
            prompt = "Number or model id"
        elif models:
            prompt = "Model id, or a part of one to search for"
        else:
            prompt = "Model id"
        answer: str = click.prompt(prompt).strip()
        if answer.isdecimal() and 0 < int(answer) <= len(menu_ids):
            return menu_ids[int(answer) - 1]
        if answer in models or not models:
            return answer
        if matching_ids := [model_id for model_id in models if answer.lower() in model_id.lower()]:
            menu_ids = matching_ids[-_MAX_MENU_LENGTH:]
        elif click.confirm("That model id is not listed. Use it anyway?"):
            return answer


def _format_model_label(model_id: str, context_window: int | None) -> str:
    return f"{model_id}  ({context_window:,} tokens)" if context_window else model_id


def _prompt_for_hosted_model(provider: str) -> ModelChoice:
    return f"{provider}/{_prompt_for_model_id(list_provider_models(provider))}"


def _prompt_for_endpoint(variables: Mapping[str, str]) -> ModelChoice:
    base_url = click.prompt("Base URL, such as http://127.0.0.1:8080/v1", value_proc=_parse_base_url)
    key_variable = click.prompt(
        "API key variable (Enter for none)", "", show_default=False, value_proc=parse_variable_name
    )
    models = list_endpoint_models(base_url, variables.get(key_variable))
    model_id = _prompt_for_model_id(models)
    context_window = models.get(model_id)
    if not context_window:
        context_window = click.prompt("The model's context window, in tokens", 32_000, type=click.IntRange(1))
    return build_model_choice(model_id, base_url, key_variable, context_window, variables)


def _parse_base_url(text: str) -> str:
    url = text.strip()
    if not url.startswith(("http://", "https://")):
        raise click.BadParameter("The base URL must start with http:// or https://.")
    return url


def _build_ollama_entry(model_name: str, context_window: int | None) -> ModelChoice:
    ollama_url = get_ollama_url()
    if not context_window:
        click.echo(to_single_line(f"Loading {model_name} to read its context window from Ollama."))
        context_window = fetch_ollama_context_window(ollama_url, model_name)
    if not context_window:
        context_window = _OLLAMA_DEFAULT_WINDOW
        print_warning(
            f"Ollama at {ollama_url} reported no context window, so {context_window:,} is assumed. {_OLLAMA_HINT}"
        )
    elif context_window < _SMALL_WINDOW:
        print_warning(
            f"The context window is {context_window:,} tokens, which tool results can exhaust. {_OLLAMA_HINT}"
        )
    return {"provider": "ollama", "id": model_name, "base_url": f"{ollama_url}/v1", "context_window": context_window}
