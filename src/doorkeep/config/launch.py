"""The launch of a server entry: its directory, a one-line description, and the identity that trust is bound to."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from doorkeep.config.directories import resolve_path
from doorkeep.config.secrets import Secrets
from doorkeep.config.servers import Server
from doorkeep.config.settings import Settings
from doorkeep.text import compute_digest

# Only the argument's text is matched. Otherwise, creating a file would change the identity and orphan its pins.
_LOCAL_PROGRAM = re.compile(r"\.\.?[/\\].*|[^-@~][^:=]*\.(py|[cm]?[jt]s|sh|rb|php|pl|jar|dll|exe)")
# These commands resolve the program in their working directory, regardless of their arguments.
PROJECT_RUNNER = re.compile(r"(uv|poetry|pdm|go|cargo|dotnet|bun) run |(npm|pnpm|yarn) (run|start) |make |node \. ")


@dataclass(frozen=True)
class Launch:
    directory: Path  # The base directory of relative paths in rules.
    description: str
    identity: str


def describe_launch(server: Server, settings: Settings) -> Launch:
    directory = resolve_path(settings.cwd, server.root if server.bundled else server.cwd or ".")
    argv = [server.command, *server.args] if server.command else []
    identity = _compute_identity(server, argv, directory, settings.secrets)
    if argv:
        description = shlex.join(map(settings.secrets.mask_text, argv))
    else:
        description = server.url or f"bundled {server.bundled} on {directory}"
    return Launch(directory, settings.secrets.mask_text(description), identity)


def _compute_identity(server: Server, argv: list[str], directory: Path, secrets: Secrets) -> str:
    """Stored pins and grants depend on the exact keys and values of `digest_fields`."""
    depends_on_directory = server.cwd or server.bundled or PROJECT_RUNNER.match(" ".join([*argv, ""]))
    digest_fields = {
        "command": _resolve_local_programs(argv, directory),
        "cwd": str(directory) if depends_on_directory else None,
        "env": server.env,
        "sandbox": server.sandbox.model_dump() if server.sandbox else None,
        "url": server.url,
        "headers": server.headers,
        "bundled": server.bundled,
        "reach": [key for key in ("allow_secrets", "network", "allow_private") if getattr(server, key)],
        "database": server.database,
        "roots": server.roots,
    }
    # Secrets are masked, so that a rotated token keeps the identity. Unset keys are omitted, so that keys can be added.
    masked_fields = secrets.mask_for_digest({key: value for key, value in digest_fields.items() if value})
    return compute_digest([masked_fields, urlsplit(server.url or "").hostname])


def _resolve_local_programs(argv: list[str], directory: Path) -> list[str]:
    """`python server.py` is a different program in each directory, but `uvx some-server` is the same everywhere."""
    resolved_argv = []
    for index, argument in enumerate(argv):
        is_local = _LOCAL_PROGRAM.fullmatch(argument) or (index == 0 and "/" in argument)
        resolved_argv.append(str(resolve_path(directory, argument)) if is_local else argument)
    return resolved_argv
