"""Previews of calls, and snapshots of their target files. Only bundled servers support them."""

import anyio.to_thread

import doorkeep_servers
from doorkeep.calls import Call
from doorkeep.config.launch import describe_launch
from doorkeep.config.settings import Settings
from doorkeep.text import replace_surrogates
from doorkeep.tools.mcp.transport_factory import build_bundled_options


async def build_preview(call: Call, settings: Settings) -> str | None:
    if not (bundled_server := _find_bundled_server(call, settings)):
        return None
    preview = await anyio.to_thread.run_sync(doorkeep_servers.preview_call, *bundled_server, call.tool, call.arguments)
    return preview and settings.secrets.mask_text(preview)


async def snapshot_targets(call: Call, settings: Settings) -> dict[str, str]:
    """A description of each affected file's state, by path."""
    if not (bundled_server := _find_bundled_server(call, settings)):
        return {}
    take_snapshot = doorkeep_servers.snapshot_targets
    targets = await anyio.to_thread.run_sync(take_snapshot, *bundled_server, call.tool, call.arguments)
    return {
        replace_surrogates(path): settings.secrets.mask_text(replace_surrogates(state))
        for path, state in targets.items()
    }


def _find_bundled_server(call: Call, settings: Settings) -> tuple[str, doorkeep_servers.Options] | None:
    server = settings.config.servers.get(call.server)
    if not server or not server.enabled or not server.bundled:
        return None
    return server.bundled, build_bundled_options(server, describe_launch(server, settings).directory, settings)
