"""One run's configuration, which `LiveConfig` may replace between two steps."""

import time
from dataclasses import replace

from doorkeep.config.overrides import Overrides
from doorkeep.config.schema import Config, Limits
from doorkeep.deadline import Deadline
from doorkeep.journal.entries import SetupEntry


class RunConfig:
    def __init__(self, config: Config, setup: SetupEntry) -> None:
        self.config = config  # `setup.choices` are already applied.
        self.setup = setup
        self.deadline = Deadline(config.limits.run_timeout)

    @property
    def limits(self) -> Limits:
        return self.config.limits

    @property
    def model_name(self) -> str:
        return self.config.model or ""

    def build_setup_entry(self) -> SetupEntry:
        """The entry also names the file's default model, so that a resumed session uses the same one."""
        return replace(self.setup, overrides={**self.setup.overrides, "model": self.config.model})

    def apply_overrides(self, config: Config, overrides: Overrides) -> None:
        self.config = config
        self.setup = replace(self.setup, overrides=dict(overrides), overrides_time=time.time())
        self.deadline.set_timeout(self.limits.run_timeout)
