"""The collaborators that all the runs of one host share."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

import anyio

from doorkeep.config.settings import Settings
from doorkeep.journal.store import Store
from doorkeep.runtime.live_config import LiveConfig
from doorkeep.runtime.model_pool import ModelPool
from doorkeep.runtime.server_manager import ServerManager
from doorkeep.runtime.tool_registry import ToolRegistry
from doorkeep.tools.mcp.server_cache import ServerCache
from doorkeep.trust.store import TrustStore


@dataclass(frozen=True)
class HostServices:
    settings: Settings
    store: Store
    trust_store: TrustStore
    server_cache: ServerCache
    servers: ServerManager
    registry: ToolRegistry
    models: ModelPool
    live_config: LiveConfig

    async def close(self) -> None:
        """Each is closed even if closing an earlier one fails or is cancelled."""
        with anyio.CancelScope(shield=True):
            async with AsyncExitStack() as stack:  # The callbacks run in reverse order.
                stack.callback(self.server_cache.close)
                stack.callback(self.trust_store.close)
                stack.push_async_callback(self.store.close)
                stack.push_async_callback(self.models.close)
                stack.push_async_callback(self.servers.close)
