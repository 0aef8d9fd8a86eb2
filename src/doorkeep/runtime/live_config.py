"""The model, effort and limits of a host's runs, as `Host.switch` and edits of the file change them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from doorkeep.config.overrides import ConfigWatcher, ConsentCheck, Overrides, apply_overrides
from doorkeep.config.schema import Config
from doorkeep.config.settings import Settings
from doorkeep.errors import UsageError
from doorkeep.journal.entries import SetupEntry
from doorkeep.runtime.model_pool import ModelPool
from doorkeep.runtime.run_config import RunConfig


@dataclass(frozen=True, eq=False)
class Subscriber:
    """An active run."""

    session_id: str
    run_config: RunConfig
    validate_config: Callable[[Config], None]  # Raises `UsageError` if the run could not continue with it.
    notify: Callable[[str], None]


class LiveConfig:
    """The latest change takes precedence, whether it is an override or an edit of the file."""

    def __init__(
        self, settings: Settings, models: ModelPool, host_overrides: Overrides, confirm_consent: ConsentCheck
    ) -> None:
        self._watcher = ConfigWatcher(settings)
        self._models = models
        self._host_overrides = dict(host_overrides)
        self._confirm_consent = confirm_consent
        self._subscribers: list[Subscriber] = []
        self._edit_times: dict[str, float] = {}  # By setting name, the time of its last change in the file.

    def merge_overrides(self, setup: SetupEntry | None, run_overrides: Overrides) -> dict[str, Any]:
        """The session's overrides that no later edit has replaced, then the host's, then `run_overrides`."""
        session_overrides = {}
        if setup:
            for name, value in setup.overrides.items():
                if self._edit_times.get(name, 0) <= setup.overrides_time:
                    session_overrides[name] = value
        return {**session_overrides, **self._host_overrides, **run_overrides}

    def build_config(self, overrides: Overrides, base: Config | None = None) -> Config:
        config = base or self._watcher.config
        if overrides:
            config = apply_overrides(config, overrides)
        return config if config.model else config.model_copy(update={"model": self._models.get_model_name(None)})

    @contextmanager
    def add_subscriber(self, subscriber: Subscriber) -> Iterator[None]:
        subscriber.validate_config(subscriber.run_config.config)
        self._subscribers.append(subscriber)
        try:
            yield
        finally:
            self._subscribers.remove(subscriber)

    def apply_overrides(self, overrides: Overrides, session_id: str | None) -> None:
        """Raise `UsageError`, and change nothing, if any affected run could not continue with `overrides`."""
        self._validate_model(apply_overrides(self._watcher.config, overrides))
        subscribers = [subscriber for subscriber in self._subscribers if session_id in (None, subscriber.session_id)]
        if session_id and not subscribers:
            raise UsageError(f"Session {session_id} is not running. Pass the change to `run` or `resume`.")

        updates = []
        for subscriber in subscribers:
            merged_overrides = {**subscriber.run_config.setup.overrides, **overrides}
            config = self.build_config(merged_overrides)
            subscriber.validate_config(config)
            updates.append((subscriber.run_config, config, merged_overrides))
        for run_config, config, merged_overrides in updates:
            run_config.apply_overrides(config, merged_overrides)
        if session_id is None:
            self._host_overrides |= overrides

    async def reload_files(self) -> str | None:
        """Apply a saved edit. Every active run gets the notice, which is returned for a run that is about to start."""
        reload = await self._watcher.poll_files(self._validate_saved_config, self._confirm_consent)
        if reload is None:
            return None

        def remove_changed_overrides(overrides: Overrides) -> dict[str, Any]:
            return {name: value for name, value in overrides.items() if name not in reload.changed_names}

        self._host_overrides = remove_changed_overrides(self._host_overrides)
        self._edit_times |= dict.fromkeys(reload.changed_names, time.time())
        for subscriber in self._subscribers:
            overrides = remove_changed_overrides(subscriber.run_config.setup.overrides)
            subscriber.run_config.apply_overrides(self.build_config(overrides), overrides)
            subscriber.notify(reload.notice)
        return reload.notice

    def _validate_saved_config(self, saved_config: Config) -> None:
        self._validate_model(saved_config)
        for subscriber in self._subscribers:
            subscriber.validate_config(self.build_config(subscriber.run_config.setup.overrides, saved_config))

    def _validate_model(self, config: Config) -> None:
        if config.model:
            self._models.get_fallback_chain(config.model)
