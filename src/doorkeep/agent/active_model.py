"""The model that a run is using, and what the run has measured about it."""

from dataclasses import dataclass

from doorkeep.agent.run_events import RunEvents
from doorkeep.models.lookup import Model
from doorkeep.runtime.model_pool import ModelPool
from doorkeep.runtime.run_config import RunConfig


@dataclass(frozen=True, slots=True)
class RequestSize:
    character_count: int
    token_count: int  # As the provider counted them.


@dataclass
class Measurements:
    """Valid for one model. They are discarded when the run switches to another."""

    last_request: RequestSize | None = None
    context_window: int | None = None  # In tokens, inferred from a request that was refused as too long.
    max_result_size: int | None = None  # In characters, once results have had to be truncated to fit.


class ActiveModel:
    def __init__(self, pool: ModelPool, run_config: RunConfig, events: RunEvents) -> None:
        self.name = ""
        self.model: Model | None = None
        self.fallback_names: list[str] = []
        self.measurements = Measurements()
        self._pool = pool
        self._run_config = run_config
        self._events = events
        self._configured_name = run_config.model_name
        self._failed_names: set[str] = set()

    @property
    def context_window(self) -> int | None:
        """In tokens."""
        return self.measurements.context_window or (self.model.settings.context_window if self.model else None)

    def get_model(self) -> Model:
        assert self.model, "`open_model` has not been called."
        return self.model

    async def open_model(self) -> None:
        """Open the configured model, or the first of its fallbacks that has not failed in this run."""
        if self._configured_name != self._run_config.model_name:
            self._configured_name = self._run_config.model_name
            self._failed_names.clear()
            self.measurements = Measurements()
        names = self._pool.get_fallback_chain(self._configured_name)
        self.name, *self.fallback_names = [name for name in names if name not in self._failed_names]
        with self._run_config.deadline.pause_timer():  # A first download does not count towards `run_timeout`.
            self.model = await self._pool.get_model(self.name, self._events.emit_notice)

    def mark_failed(self) -> None:
        self._failed_names.add(self.name)
        self.measurements = Measurements()
