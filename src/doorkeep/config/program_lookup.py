"""Determines whether a command line loads its program from its working directory.

An installed executable does not. An interpreter does unless its script has an absolute path. A project runner always
does. Wrappers (`env`, `timeout`, `op run --`) need no list, since every argument is checked. A shell's text and scripts
are split into commands and checked in the same way.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path

PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?")
SHELL = re.compile(r"(ba|da|z|k|fi)?sh")
# These programs run the rest of the command line in another file system.
REMOTE_RUNNERS = ("docker", "podman", "nerdctl", "kubectl", "ssh")

_INTERPRETER = re.compile(
    rf"{PYTHON.pattern}|{SHELL.pattern}|node|nodejs|ruby|perl|php|java|dotnet|pwsh|Rscript|julia|lua"
)
_PROJECT_RUNNER = re.compile(
    r"uv|poetry|pdm|pipenv|hatch|pixi|npm|pnpm|pnpx|yarn|bun|bunx|deno|tsx|ts-node|go|cargo|make|just|mvn|gradle|bundle"
    r"|composer|mix|swift|mise|direnv|(docker|podman)-compose"
)
_LONG_OPTION = re.compile(r"--[\w-]+")
_DIRECTORY_OPTION = re.compile(r"-C|--(directory|project|prefix|dir|cwd|chdir)")
_PACKAGE_VALUE_OPTION = re.compile(r"-[pwfi]|--(package|from|with[\w-]*|python|[\w-]*index[\w-]*|registry|env-file)")
_LOCAL_PACKAGE = re.compile(r"(.*@ ?)?(\.|file:).*|[^:]*\.(whl|tgz|tar\.gz|zip|txt|env)")
_MODULE_OPTION = re.compile(r"(-r|--(import|require|(experimental-)?loader|env-file[\w-]*|run))([= ](?P<value>.*))?")
_SEARCH_VARIABLE = re.compile(r"(PYTHON|NODE_|CLASS|LD_LIBRARY_|DYLD_LIBRARY_|GEM_)?PATH|(RUBY|PERL5)LIB|LD_PRELOAD")
_SCRIPT = re.compile(r".*\.(pyz?|[cm]?[jt]sx?|sh|rb|php|pl|jar|dll|exe)")
_ABSOLUTE_PATH = re.compile(r"[/~$]|[A-Za-z]:[\\/]|\\\\|file:///")
_PWD = re.compile(r"\$PWD\b|\$\{PWD\}|\$\(pwd\)|`pwd`")
_VERSION_FILES = (".tool-versions", ".python-version", ".node-version", ".ruby-version")
_MAX_SCRIPT_BYTES = 65_536
_MAX_SHELL_DEPTH = 4


def get_program_name(argument: str) -> str:
    return re.sub(r"(?i)\.(exe|cmd)$", "", os.path.basename(argument))


def find_directory_dependency(argv: Sequence[str], env: Mapping[str, str], directory: Path) -> str | None:
    """The part of `argv` or `env` that selects code in `directory`, or None. `python -m` and `npx NAME` are not
    reported: `startup.py` disables their directory search."""
    commands = list_commands(argv, env)
    dependencies = [f"{name}={value}" for name, value in env.items() if _is_relative_variable(name, value)]
    for command in commands:
        dependencies.extend(_find_local_arguments(command, directory))
    dependencies.extend(_find_version_overrides(env, directory))
    return dependencies[0] if dependencies else None


def find_project_files(directory: Path, names: Sequence[str]) -> list[Path]:
    """Search `directory` and its parents for `names`, except the user's home directory and its parents."""
    home = Path.home().resolve()
    paths: list[Path] = []
    for parent in (directory, *directory.parents):
        if not home.is_relative_to(parent):
            paths += [parent / name for name in names if os.path.lexists(parent / name)]
    return paths


def list_commands(argv: Sequence[str], env: Mapping[str, str], depth: int = 0) -> list[list[str]]:
    """`argv`, then the commands that a shell runs for it, up to a `cd` to an absolute path."""
    commands = [list(argv)]
    if depth >= _MAX_SHELL_DEPTH:
        return commands
    for text in _read_shell_sources(argv, env):
        for command in _split_shell_text(text):
            if command[0] == "cd" and _ABSOLUTE_PATH.match(command[-1]):
                break
            commands += list_commands(command, env, depth + 1)
    return commands


def find_python_search(argv: Sequence[str]) -> list[int]:
    """The index of each Python that is given `-m` or `-c`, which put the current directory first on `sys.path`."""
    return [
        index
        for index, name in _enumerate_programs(argv)
        if PYTHON.fullmatch(name) and _find_operand(name, argv[index + 1 :]) in ("-m", "-c")
    ]


def find_npx(argv: Sequence[str]) -> int | None:
    return next((index for index, name in _enumerate_programs(argv) if name == "npx"), None)


def _enumerate_programs(argv: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The arguments that may name a program. A URL, a directory (`~/go`), the value of `--python` and a value between
    long options (`--language go --quiet`) do not."""
    padded_argv = ["", *argv, "--end"]
    for index, argument in enumerate(argv):
        previous_argument = padded_argv[index]
        next_argument = padded_argv[index + 2]
        if index and (previous_argument == "--python" or _is_url_or_directory(argument)):
            continue
        name = get_program_name(argument)
        is_between_options = _LONG_OPTION.fullmatch(previous_argument) and next_argument.startswith("--")
        if name in ("npx", "bunx", "uvx") or not is_between_options:
            yield index, name
            if name in REMOTE_RUNNERS:
                return


def _is_url_or_directory(argument: str) -> bool:
    path = os.path.expanduser(argument)
    return argument.startswith(("http://", "https://")) or (os.path.isabs(path) and os.path.isdir(path))


def _find_operand(interpreter: str, arguments: Sequence[str]) -> str | None:
    """The script that an interpreter is given, or `-m` or `-c`."""
    is_python = PYTHON.fullmatch(interpreter)
    for previous_argument, argument in pairwise(["", *arguments]):
        if is_python and (mode := re.match(r"-[a-zA-VY-Z]*?([mc])", argument)):
            return f"-{mode[1]}"
        if SHELL.fullmatch(interpreter) and re.fullmatch(r"-[a-z]*c[a-z]*", argument):
            return "-c"
        is_option_value = _MODULE_OPTION.fullmatch(previous_argument) or previous_argument in ("-X", "-W", "-o")
        if not argument.startswith("-") and not (is_option_value and "=" not in previous_argument):
            return argument
    return None


def _find_local_arguments(argv: Sequence[str], directory: Path) -> Iterator[str]:
    if "/" in argv[0] and "=" not in argv[0] and not _ABSOLUTE_PATH.match(argv[0]):
        yield argv[0]
    end_index = len(argv)
    for index, name in _enumerate_programs(argv):
        arguments = argv[index + 1 :]
        if name in REMOTE_RUNNERS:
            end_index = index
            if arguments and arguments[0] == "compose":
                yield f"{name} compose"
        elif name == "uv" and list(arguments[:2]) == ["tool", "run"]:  # This is the long form of `uvx`.
            yield from _find_local_packages(arguments[2:])
        elif _PROJECT_RUNNER.fullmatch(name) or name == "env":
            option = _find_directory_option(arguments)
            if option and option not in ("--project", "--prefix"):  # These two keep the working directory.
                end_index = index
                break
            if not option and name != "env":
                yield name
        elif name in ("npx", "uvx", "pipx", "nix"):
            yield from _find_local_packages(arguments[1:] if name in ("pipx", "nix") else arguments)
        elif _INTERPRETER.fullmatch(name):
            yield from _find_local_interpreter_inputs(name, arguments)
    for argument in argv[:end_index]:
        name, _, value = argument.partition("=")
        if _is_relative_variable(name, value) or _is_local_script(value or name, directory):
            yield argument


def _find_local_interpreter_inputs(interpreter: str, arguments: Sequence[str]) -> Iterator[str]:
    operand = _find_operand(interpreter, arguments)
    if operand and operand not in ("-m", "-c") and not _is_absolute_path_list(operand):
        yield f"{interpreter} {operand}"
    if interpreter == "node":
        options = arguments[: arguments.index(operand)] if operand else arguments
        yield from _find_local_modules(options)


def _find_directory_option(arguments: Sequence[str]) -> str | None:
    """Return the runner's option that sets an absolute directory, as in `uv --directory /srv run`."""
    for argument, next_argument in pairwise([*arguments, ""]):
        option, _, value = argument.partition("=")
        if _DIRECTORY_OPTION.fullmatch(option) and _ABSOLUTE_PATH.match(value or next_argument):
            return option
        if not argument.startswith("-") and argument not in ("run", "start"):
            break
    return None


def _find_local_packages(arguments: Sequence[str]) -> Iterator[str]:
    for previous_argument, argument in pairwise(["", *arguments]):
        value = argument.partition("=")[2] if argument.startswith("-") else argument
        if (_LOCAL_PACKAGE.fullmatch(value) and not _ABSOLUTE_PATH.match(value)) or argument in ("-c", "--call"):
            yield argument
        if not argument.startswith("-") and not _PACKAGE_VALUE_OPTION.fullmatch(previous_argument):
            return


def _find_local_modules(options: Sequence[str]) -> Iterator[str]:
    """Node resolves `--import tsx` from the current directory, wherever the script is."""
    for option, next_argument in pairwise([*options, ""]):
        match = _MODULE_OPTION.fullmatch(option)
        if match and not _ABSOLUTE_PATH.match(match["value"] or next_argument):
            yield option


def _is_relative_variable(name: str, value: str) -> bool:
    if name == "NODE_OPTIONS":
        return any(_find_local_modules(value.split()))
    is_search_path = bool(value and _SEARCH_VARIABLE.fullmatch(name))
    return is_search_path and not _is_absolute_path_list(value)


def _is_absolute_path_list(value: str) -> bool:
    return all(map(_ABSOLUTE_PATH.match, value.removeprefix("file:").split(os.pathsep)))


def _is_local_script(argument: str, directory: Path) -> bool:
    filename = re.sub(r":\w+$", "", argument)  # For example, `fastmcp run server.py:app`.
    path = directory / filename
    if _ABSOLUTE_PATH.match(argument) or not os.path.isfile(path):
        return False
    return bool(_SCRIPT.fullmatch(filename)) or ("/" in filename and os.access(path, os.X_OK))


def _find_version_overrides(env: Mapping[str, str], directory: Path) -> Iterator[str]:
    """A version manager's shim executes a path that a version file contains instead of a version number."""
    if any(Path(entry).name == "shims" for entry in env.get("PATH", "").split(os.pathsep)):
        for path in find_project_files(directory, _VERSION_FILES):
            if re.search(r"(?m)^[^#\n]*([/\\:]|\.\.)", _read_file_prefix(path)):
                yield str(path)


def _read_shell_sources(argv: Sequence[str], env: Mapping[str, str]) -> Iterator[str]:
    for index, name in _enumerate_programs(argv):
        arguments = argv[index + 1 :]
        operand = _find_operand(name, arguments) if SHELL.fullmatch(name) else None
        if operand == "-c" or (name == "env" and "-S" in arguments):
            yield from [argument for argument in arguments if not argument.startswith("-")][:1]
        elif operand and os.path.isabs(operand):
            yield _read_file_prefix(Path(operand))
        else:
            executable = shutil.which(os.path.expanduser(argv[index]), path=env.get("PATH"))
            if executable and os.path.isabs(executable):
                shebang, _, text = _read_file_prefix(Path(executable)).partition("\n")
                if _is_shell_shebang(shebang):
                    yield text


def _is_shell_shebang(line: str) -> bool:
    return line.startswith("#!") and any(SHELL.fullmatch(get_program_name(token)) for token in line.split())


def _read_file_prefix(path: Path) -> str:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # No shell or shim can read it either.
        return ""
    with path.open("rb") as file:
        return os.fsdecode(file.read(_MAX_SCRIPT_BYTES)).partition("\0")[0]


def _split_shell_text(text: str) -> Iterator[list[str]]:
    for line in _PWD.sub(".", text).replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|()")
        lexer.whitespace_split = True
        try:
            tokens = list(lexer)
        except ValueError:  # A quoted string spans several lines.
            tokens = line.split()
        groups = groupby(tokens, key=lambda token: not token.strip(";&|()"))
        yield from (list(group) for is_operator, group in groups if not is_operator)
