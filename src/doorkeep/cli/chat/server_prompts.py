"""The command `/SERVER:PROMPT`, which sends a server's prompt to the model."""

import shlex
from collections.abc import Mapping
from itertools import zip_longest

from doorkeep.cli.chat.state import Chat
from doorkeep.errors import UsageError
from doorkeep.text import format_suggestion, to_single_line


async def send_server_prompt(chat: Chat, qualified_name: str, argument_text: str) -> None:
    server_name, _, prompt_name = qualified_name.partition(":")
    await chat.host.connect_server(server_name)
    await chat.load_prompts()
    if qualified_name not in chat.prompts:
        suggestion = format_suggestion(qualified_name, chat.prompts)
        raise UsageError(f"There is no prompt /{to_single_line(qualified_name)}.{suggestion} /help lists the prompts.")
    parameters = chat.prompts[qualified_name].get("arguments", ())
    is_required_by_name = {parameter["name"]: bool(parameter.get("required")) for parameter in parameters}
    usage = _format_usage(qualified_name, is_required_by_name)
    arguments = _parse_arguments(argument_text, is_required_by_name, usage)
    await chat.send_message("", await chat.host.prompt(server_name, prompt_name, arguments))


def _format_usage(qualified_name: str, is_required_by_name: Mapping[str, bool]) -> str:
    placeholders = [name if is_required else f"[{name}]" for name, is_required in is_required_by_name.items()]
    return to_single_line(" ".join([f"Usage: /{qualified_name}", *placeholders]))


def _parse_arguments(argument_text: str, is_required_by_name: Mapping[str, bool], usage: str) -> dict[str, str]:
    """Parse positional and NAME=VALUE arguments. The value of a prompt's only parameter needs no quotes."""
    if len(is_required_by_name) == 1 and argument_text and "=" not in argument_text:
        tokens = [argument_text]
    else:
        try:
            tokens = shlex.split(argument_text)
        except ValueError:
            raise UsageError(f"The arguments contain an unclosed quote. {usage}") from None

    arguments = {}
    positional_values = []
    for token in tokens:
        name, separator, value = token.partition("=")
        if separator and name in is_required_by_name:
            arguments[name] = value
        else:
            positional_values.append(token)

    unbound_names = [name for name in is_required_by_name if name not in arguments]
    if len(positional_values) > len(unbound_names):
        raise UsageError(usage)
    for name, positional_value in zip_longest(unbound_names, positional_values):
        if positional_value is not None:
            arguments[name] = positional_value
        elif is_required_by_name[name]:
            raise UsageError(usage)
    return arguments
