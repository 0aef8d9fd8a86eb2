"""Detects a server command that runs a package or container image without an exact version."""

import re
from collections.abc import Sequence
from pathlib import Path

from doorkeep.config.servers import Server

_LAUNCHER_SUBCOMMANDS = {"npx": [], "bunx": [], "uvx": [], "pnpm": ["dlx"], "yarn": ["dlx"], "pipx": ["run"]}
_PACKAGE_OPTIONS = ("--from", "--spec", "--package")
_LAUNCHER_VALUE_OPTIONS = "--with|--python|--index|--index-url|--default-index|--extra-index-url|--registry"
_CONTAINER_VALUE_OPTIONS = r"-[evpuw]|--(?!rm$|init$|interactive$|tty$)[\w-]+"
_PINNED_PACKAGE = re.compile(r"^[./~]|.(@|==)v?\d+\.\d|[@#][0-9a-f]{7,40}$")
_PINNED_IMAGE = re.compile(r":(?!latest$)[\w.-]+$")


def find_unversioned_package(server: Server) -> str | None:
    launcher = Path(server.command or "").stem
    argv = list(server.args)
    if launcher in ("docker", "podman") and "run" in argv:
        image = _find_first_operand(argv[argv.index("run") + 1 :], _CONTAINER_VALUE_OPTIONS)
        return image if image and not _PINNED_IMAGE.search(image) else None

    subcommand = _LAUNCHER_SUBCOMMANDS.get(launcher)
    if subcommand is None or argv[: len(subcommand)] != subcommand:
        return None
    argv = [_strip_package_option(argument) for argument in argv[len(subcommand) :]]
    value_options = f"{_LAUNCHER_VALUE_OPTIONS}|-p" if launcher == "uvx" else _LAUNCHER_VALUE_OPTIONS
    package = _find_first_operand(argv, value_options)
    return package if package and not _PINNED_PACKAGE.search(package) else None


def _strip_package_option(argument: str) -> str:
    option, _, value = argument.partition("=")
    return value if option in _PACKAGE_OPTIONS else argument


def _find_first_operand(argv: Sequence[str], value_options: str) -> str | None:
    """Skip options, and the value after each option that matches the regular expression `value_options`."""
    for previous_argument, argument in zip(["", *argv], argv, strict=False):
        if argument and not argument.startswith("-") and not re.fullmatch(value_options, previous_argument):
            return argument
    return None
