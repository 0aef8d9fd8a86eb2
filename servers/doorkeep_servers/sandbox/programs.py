"""Finds the files that a program needs in order to start, so that the sandbox mounts only those."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from doorkeep_servers.paths import is_inside, trace_links

_INTERPRETER_NAME = re.compile(r"(python|pypy|node|ruby)[\d.]*t?")
# `etc` and `share` are excluded, because they contain settings and data.
_INSTALLATION_ENTRIES = ("bin", "lib", "lib64", "ssl", "pyvenv.cfg")
# Maps a program to the programs that it looks up on PATH.
_PATH_DEPENDENCIES = {"uvx": ("uv", "python3"), "uv": ("python3",), "sh": ("python3", "python", "node", "npm", "uv")}


def find_program_files(command: str, *, cwd: Path, search_path: str, writable_paths: Sequence[Path]) -> set[Path]:
    """Return the paths that `command` needs. Only the last component of a path can be a symbolic link."""
    required_paths: set[Path] = set()
    visited_names = set()
    pending_names = [command, *_PATH_DEPENDENCIES.get(Path(command).name, ())]
    while pending_names:
        name = pending_names.pop()
        executable = shutil.which(cwd / name if os.sep in name else name, path=search_path)
        if name in visited_names or executable is None:
            continue
        visited_names.add(name)
        link_chain = trace_links(Path(executable))
        *symlinks, real_path = link_chain
        # An earlier confined command could have created a writable symbolic link to get a private file mounted.
        has_writable_symlink = any(is_inside(symlink, writable_paths) for symlink in symlinks)
        if has_writable_symlink and not _INTERPRETER_NAME.fullmatch(real_path.name):
            continue
        required_paths.update(link_chain, _find_installation_paths(link_chain))
        pending_names += _find_script_interpreters(real_path)
        for path in link_chain:
            pending_names += _find_base_interpreters(path)
    return required_paths


def _find_installation_paths(link_chain: Sequence[Path]) -> Iterator[Path]:
    real_path = link_chain[-1]
    for path in link_chain:
        prefix = path.parent.parent
        is_interpreter = path == real_path and _INTERPRETER_NAME.fullmatch(real_path.name)
        if path.parent.name == "bin" and (is_interpreter or (prefix / "pyvenv.cfg").is_file()):
            yield from (prefix / entry for entry in _INSTALLATION_ENTRIES)
    if real_path.parent.name == "shims" and (real_path.parent.parent / "libexec").is_dir():  # pyenv, nodenv, rbenv
        yield real_path.parent.parent
    if "node_modules" in real_path.parts:
        yield Path(*real_path.parts[: real_path.parts.index("node_modules") + 1])


def _find_base_interpreters(program: Path) -> list[str]:
    """A venv's Python finds its standard library through `home` in pyvenv.cfg, which may traverse symbolic links."""
    config_path = program.parent.parent / "pyvenv.cfg"
    if not (_INTERPRETER_NAME.fullmatch(program.name) and config_path.is_file()):
        return []
    interpreters = []
    for home in re.findall(r"(?m)^home *= *(/[^\0\n]*)$", os.fsdecode(config_path.read_bytes())):
        interpreters += [os.path.join(home.strip(), name) for name in (program.name, "python3")]
    return interpreters


def _find_script_interpreters(program: Path) -> list[str]:
    """Return the interpreters in the shebang line of `program`, except shells, which the system mounts include."""
    with program.open("rb") as file:
        first_line = os.fsdecode(file.readline(512))
    candidates = first_line[2:].split() if first_line.startswith("#!") else []
    if (program.parent.parent / "pyvenv.cfg").is_file():  # pip uses #!/bin/sh if the interpreter path is too long.
        candidates.append(str(program.with_name("python")))
    return [candidate for candidate in candidates if _INTERPRETER_NAME.fullmatch(Path(candidate).name)]
