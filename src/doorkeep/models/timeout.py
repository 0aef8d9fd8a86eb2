"""Applies an inactivity timeout to a model request. The total duration of the reply is not limited."""

import time
from collections.abc import Callable
from urllib.parse import urlsplit

import anyio

from doorkeep.config.models import ModelSettings
from doorkeep.errors import ModelError
from doorkeep.models.client import BlockDelta, Reply, Request
from doorkeep.models.lookup import Model
from doorkeep.models.providers import PROVIDERS

# A self-hosted model sends nothing while it processes its prompt. Its first timeout grows with the prompt size.
_PROMPT_CHARACTERS_PER_TIMEOUT = 2000
_DEADLINE_PRECISION = 0.05  # A fraction of the timeout. Updating the deadline on every delta would be slow.


class ModelTimeoutError(ModelError):
    """The model sent no output for `model_timeout` seconds."""

    kind = "TimedOut"


async def complete_with_timeout(
    model: Model,
    request: Request,
    *,
    prompt_size: int,
    timeout: float,
    on_delta: Callable[[BlockDelta], None] | None = None,
) -> Reply:
    """Raise `ModelTimeoutError` after `timeout` seconds without a delta. `prompt_size` is in characters."""
    tolerance = timeout * _DEADLINE_PRECISION
    next_update_time = 0.0

    def extend_deadline(delta: BlockDelta) -> None:
        nonlocal next_update_time
        now = time.monotonic()
        if now >= next_update_time:
            next_update_time = now + tolerance
            scope.deadline = anyio.current_time() + timeout + tolerance
        if on_delta:
            on_delta(delta)

    first_delta_timeout = timeout
    if _is_self_hosted(model.settings):
        first_delta_timeout *= 1 + prompt_size / _PROMPT_CHARACTERS_PER_TIMEOUT
    with anyio.move_on_after(first_delta_timeout) as scope:
        return await model.client.complete(request, extend_deadline)
    raise ModelTimeoutError(f"The model sent no output for {timeout:g} s (`model_timeout`).")


def _is_self_hosted(settings: ModelSettings) -> bool:
    provider = PROVIDERS.get(settings.provider or "")
    if provider is None or provider.is_hosted:
        return False
    return urlsplit(settings.base_url or "").scheme == "http"
