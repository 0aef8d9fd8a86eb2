"""Tab completion of commands, their arguments, and file paths after `@`."""

import re
from collections.abc import Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from doorkeep.cli.chat.commands import COMMANDS
from doorkeep.cli.chat.state import Chat
from doorkeep.text import to_single_line


class ChatCompleter(Completer):
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._path_completer = PathCompleter(get_paths=lambda: [str(chat.host.settings.cwd)], expanduser=True)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        text = document.text_before_cursor
        argument_match = re.fullmatch(r"/(\w+) +(\S*)", text)
        last_token = document.get_word_before_cursor(WORD=True)
        if re.fullmatch(r"/\S*", text):
            yield from self._complete_command(text[1:])
        elif argument_match and argument_match[1] in COMMANDS:
            command_name, prefix = argument_match.groups()
            candidates = COMMANDS[command_name].list_completions(self._chat)
            yield from _complete_prefix(prefix, dict.fromkeys(candidates, ""))
        elif last_token.startswith("@"):
            yield from self._complete_mention(last_token, complete_event)

    def _complete_command(self, prefix: str) -> Iterator[Completion]:
        descriptions = {name: command.description for name, command in COMMANDS.items()}
        descriptions |= {name: str(prompt.get("description", "")) for name, prompt in self._chat.prompts.items()}
        return _complete_prefix(prefix, descriptions)

    def _complete_mention(self, mention: str, complete_event: CompleteEvent) -> Iterator[Completion]:
        path_prefix = mention.removeprefix("@")
        for completion in self._path_completer.get_completions(Document(path_prefix), complete_event):
            path = path_prefix + completion.text
            if completion.display_text.endswith("/"):
                path += "/"
            replacement = f'@"{path}"' if " " in path else f"@{path}"
            yield Completion(replacement, -len(mention), to_single_line(completion.display_text))


def _complete_prefix(prefix: str, descriptions: dict[str, str]) -> Iterator[Completion]:
    for name, description in descriptions.items():
        if name.startswith(prefix) and name != prefix and name.isprintable():
            yield Completion(name, -len(prefix), display_meta=to_single_line(description, 60))
