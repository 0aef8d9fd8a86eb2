"""The minimal parsing of a shell command line that rule matching needs."""

import posixpath
import re

_COMMAND_ARGUMENT = re.compile(
    r"(?i:(command|cmd)(s|[_-]?(line|string|text))?$|(^|[_-])(script|shell)s?$)|[a-z]Script$"
)
# Quoting is ignored: it differs between shells, and `sh -c` and `eval` remove it.
_SHELL_SYNTAX = re.compile(r"[;&|<>()`$]|[^\S \t]")
_WRAPPER = re.compile(r"\w+=.*|!|(ba|da|z)?sh|busybox|command|doas|env|eval|exec|find|nice|nohup|sudo|time(out)?|xargs")
_MAX_WRAPPER_ARGUMENTS = 32


def is_command_argument(name: str) -> bool:
    return bool(_COMMAND_ARGUMENT.search(name))


def is_compound_command(command: str) -> bool:
    """Whether `command` contains an operator, a redirection, an expansion or a line break."""
    return bool(_SHELL_SYNTAX.search(command))


def list_command_variants(command: str) -> list[str]:
    """`command` without quoting and its program's directory, and each command that a wrapper such as `env` may run."""
    argv = re.sub(r"""["'\\]""", "", command).split()
    if not argv:
        return []
    is_wrapped = _WRAPPER.fullmatch(argv[0]) or _WRAPPER.fullmatch(posixpath.basename(argv[0]))
    start_count = min(len(argv), _MAX_WRAPPER_ARGUMENTS) if is_wrapped else 1
    return [" ".join([posixpath.basename(argv[index]), *argv[index + 1 :]]) for index in range(start_count)]
