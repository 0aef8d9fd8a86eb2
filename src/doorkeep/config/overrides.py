"""The settings that can change during a session, through an override or a reload of the configuration file."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doorkeep.config.reading import Document
from doorkeep.config.schema import Config, Limits
from doorkeep.config.settings import Settings, load_settings
from doorkeep.config.validation import validate_document
from doorkeep.errors import UsageError

type Overrides = Mapping[str, Any]
"""Overrides by name: `model`, `effort`, `thinking_budget` and any key of `limits`."""

type ConsentCheck = Callable[[Settings, bool], Awaitable[bool]]
"""Whether the settings have consent. The second argument specifies whether the user may be prompted."""

_NO_CONSENT_NOTICE = (
    "The project's saved doorkeep.yaml has not been accepted, and the previous settings remain active. "
    "Review and accept it with `doorkeep trust`."
)
_TOP_LEVEL_KEYS = ("model", "effort", "thinking_budget")


def apply_overrides(config: Config, overrides: Overrides) -> Config:
    top_level_values = {name: value for name, value in overrides.items() if name in _TOP_LEVEL_KEYS}
    limits = {name: value for name, value in overrides.items() if name not in _TOP_LEVEL_KEYS}
    validated_config = validate_document(Config, Document(Path("options"), {**top_level_values, "limits": limits}))
    updates = {name: getattr(validated_config, name) for name in top_level_values}
    updates["limits"] = config.limits.model_copy(update=validated_config.limits.model_dump(exclude_unset=True))
    return config.model_copy(update=updates)


@dataclass(frozen=True)
class Reload:
    notice: str
    changed_names: frozenset[str] = frozenset()


class ConfigWatcher:
    """Stores the active configuration, and applies the reloadable settings of each saved edit to it."""

    def __init__(self, settings: Settings) -> None:
        self.config = settings.config
        self._settings = settings
        self._file_versions = self._read_file_versions()
        self._pending_settings: Settings | None = None

    def _read_file_versions(self) -> list[tuple[int, int] | None]:
        file_versions: list[tuple[int, int] | None] = []
        for layer in self._settings.layers:
            try:
                status = layer.path.stat()
                file_versions.append((status.st_mtime_ns, status.st_size))
            except OSError:
                file_versions.append(None)
        return file_versions

    async def poll_files(
        self, validate_config: Callable[[Config], None], confirm_consent: ConsentCheck
    ) -> Reload | None:
        """`validate_config` rejects an edit by raising `UsageError`. An edit stays pending until it has consent."""
        file_versions = self._read_file_versions()
        is_new_edit = file_versions != self._file_versions
        self._file_versions = file_versions
        try:
            if is_new_edit:
                self._pending_settings = None  # An invalid edit also discards the pending one.
                self._pending_settings = self._load_saved_settings()
            saved_settings = self._pending_settings
            if saved_settings is None:
                return None
            if not await confirm_consent(saved_settings, is_new_edit):
                return Reload(_NO_CONSENT_NOTICE) if is_new_edit else None
            # During the consent prompt, another run may have applied this edit or loaded a later one.
            if saved_settings is not self._pending_settings:
                return None
            self._pending_settings = None
            return self._apply_saved_config(saved_settings.config, validate_config)
        except UsageError as error:
            return Reload(f"The saved configuration is not used, and the previous settings remain active. {error}")

    def _load_saved_settings(self) -> Settings:
        settings = load_settings(self._settings.config_path, self._settings.cwd)
        if [layer.path for layer in settings.layers] != [layer.path for layer in self._settings.layers]:
            raise UsageError("A configuration file was created or deleted, which needs a restart.")
        # An editor may truncate the file briefly while it saves.
        for layer in settings.layers:
            if not layer.config.model_fields_set:
                raise UsageError(f"The configuration file {layer.path} is empty.")
        return settings

    def _apply_saved_config(self, saved_config: Config, validate_config: Callable[[Config], None]) -> Reload | None:
        new_config = _merge_reloadable_settings(self.config, saved_config)
        validate_config(new_config)
        changed_names = _find_changed_names(self.config, new_config)
        self.config = new_config

        active_values = new_config.model_dump()
        unapplied_names = [name for name, value in saved_config.model_dump().items() if value != active_values[name]]
        notices = []
        if changed_names:
            notices.append(f"Reloaded {', '.join(sorted(changed_names))} from the configuration.")
        if unapplied_names:
            notices.append(f"The edit to {', '.join(unapplied_names)} needs a restart.")
        return Reload(" ".join(notices), frozenset(changed_names)) if notices else None


def _merge_reloadable_settings(config: Config, saved_config: Config) -> Config:
    updates = {name: getattr(saved_config, name) for name in (*_TOP_LEVEL_KEYS, "limits")}
    if saved_config.model not in config.models:
        del updates["model"]
    updates["models"] = {}
    for name, model in config.models.items():
        thinking_budget = saved_config.models.get(name, model).thinking_budget
        updates["models"][name] = model.model_copy(update={"thinking_budget": thinking_budget})
    return config.model_copy(update=updates)


def _find_changed_names(old_config: Config, new_config: Config) -> set[str]:
    changed_names = {name for name in _TOP_LEVEL_KEYS if getattr(old_config, name) != getattr(new_config, name)}
    for name in Limits.model_fields:
        if getattr(old_config.limits, name) != getattr(new_config.limits, name):
            changed_names.add(name)
    if old_config.models != new_config.models:
        changed_names.add("thinking_budget")
    return changed_names
