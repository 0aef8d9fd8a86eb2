"""Models that all trials share, because opening the embedded model starts a server."""

from collections.abc import Sequence
from dataclasses import replace

from doorkeep.config.settings import Settings
from doorkeep.events import Listener
from doorkeep.host import Host
from doorkeep.models.lookup import Model


class SharedModels:
    def __init__(self) -> None:
        self._hosts: dict[tuple[str, str], Host] = {}  # By model name and serialized model settings.

    async def open_model(self, settings: Settings, name: str, on_event: Listener) -> Model:
        new_host = _create_model_host(settings)
        model_settings = new_host.resolve_models(name)[name]
        host = self._hosts.setdefault((name, model_settings.model_dump_json()), new_host)
        return await host.open_model(name, on_event)

    async def aclose(self) -> None:
        for host in self._hosts.values():
            await host.close()


def resolve_model_names(settings: Settings, names: Sequence[str | None]) -> list[str]:
    """Resolve None to the default model. Raise `UsageError` if a model or one of its fallbacks is not usable."""
    host = _create_model_host(settings)
    return [next(iter(host.resolve_models(name))) for name in names]


def _create_model_host(settings: Settings) -> Host:
    """Create a host without servers. It acquires no resource until a model is opened."""
    config = settings.config.model_copy(update={"servers": {}})
    return Host(replace(settings, config=config), save=False)
