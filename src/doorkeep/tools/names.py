"""Model-facing tool names. They depend only on the server and tool names, so they are stable across runs."""

import re

from doorkeep.config.schema import HOST_SERVER, PYTHON_SERVER
from doorkeep.text import compute_digest

_MAX_NAME_LENGTH = 64
_VALID_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_INVALID_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")


def build_model_name(server: str, tool: str) -> str:
    if server in (HOST_SERVER, PYTHON_SERVER) and "__" not in tool and _VALID_NAME.fullmatch(tool):
        return tool
    name = f"{server}__{tool}"
    # The first `__` must be the separator, or `a` + `b__c` would collide with `a__b` + `c`.
    if _VALID_NAME.fullmatch(name) and name.index("__") == len(server):
        return name
    server_part = _INVALID_CHARACTER.sub("_", server)
    tool_part = _INVALID_CHARACTER.sub("_", tool)
    if not server_part[0].isalpha():
        server_part = f"s{server_part}"
    server_length = max(16, 53 - len(tool_part))
    prefix = f"{server_part[:server_length]}__{tool_part}"
    digest_suffix = f"_{compute_digest([server, tool])[:8]}"
    return prefix[: _MAX_NAME_LENGTH - len(digest_suffix)] + digest_suffix


def normalize_name(name: str) -> str:
    """Normalize the separators and case of `name`, which models often get wrong."""
    return re.sub(r"[\W_]+", "_", name.removeprefix("functions.")).strip("_").lower()
