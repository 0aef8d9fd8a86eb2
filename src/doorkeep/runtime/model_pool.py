"""The models of one host. Each is opened at its first use and shared by every run."""

from collections.abc import Callable

from doorkeep.config import directories
from doorkeep.config.models import ENVIRONMENT_MODEL_NAME, ModelSettings
from doorkeep.config.settings import Settings
from doorkeep.errors import DoorkeepError, UsageError
from doorkeep.models.client import ModelClient
from doorkeep.models.lookup import Model, open_model, resolve_model
from doorkeep.owned_task import OwnedTask

_CUSTOM_MODEL_PREFIX = "python:"  # Names a model object that the program passed in.


class ModelPool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._resolved_settings: dict[str, ModelSettings] = {}
        self._open_models: dict[str, OwnedTask[Model]] = {}
        self._custom_models: dict[str, Model] = {}

    def get_model_name(self, model: str | ModelClient | Model | None) -> str:
        """The name that a session records for `model`. None means the default model."""
        if model is None:
            return self._get_default_name()
        if isinstance(model, str):
            return model
        if not isinstance(model, Model):
            model = Model(model, ModelSettings(id=type(model).__name__))
        for name, custom_model in self._custom_models.items():
            if custom_model.client is model.client and custom_model.settings == model.settings:
                return name
        name = f"{_CUSTOM_MODEL_PREFIX}{model.settings.id}#{len(self._custom_models) + 1}"
        self._custom_models[name] = model
        self._resolved_settings[name] = model.settings
        return name

    def resolve_settings(self, name: str) -> ModelSettings:
        if name not in self._resolved_settings:
            self._resolved_settings[name] = self._look_up_settings(name)
        return self._resolved_settings[name]

    def get_fallback_chain(self, name: str) -> list[str]:
        """The names of the model and its fallbacks, in order."""
        names = [name]
        while (fallback := self.resolve_settings(names[-1]).fallback) and fallback not in names:
            names.append(fallback)
        return names

    async def get_model(self, name: str, notify: Callable[[str], None]) -> Model:
        if name in self._custom_models:
            return self._custom_models[name]
        if name not in self._open_models:
            model_context = open_model(
                self.resolve_settings(name), cache_dir=directories.get_cache_directory(), notify=notify
            )
            self._open_models[name] = OwnedTask(model_context)
        try:
            return await self._open_models[name].get_value()
        except DoorkeepError:
            self._open_models.pop(name, None)  # The next run tries again.
            raise

    async def close(self) -> None:
        while self._open_models:
            _, owned_model = self._open_models.popitem()
            await owned_model.close()

    def _get_default_name(self) -> str:
        declared_models = self._settings.config.models
        # This raises if several models are declared, or if none is available.
        model_settings = resolve_model(None, declared_models, self._settings.variables, self._settings.cwd)
        if declared_models:
            return next(iter(declared_models))
        return "local" if model_settings.provider == "local" else ENVIRONMENT_MODEL_NAME

    def _look_up_settings(self, name: str) -> ModelSettings:
        variables, cwd = self._settings.variables, self._settings.cwd
        if name.startswith(_CUSTOM_MODEL_PREFIX):
            raise UsageError("This session used a custom `ModelClient`. Pass `model=` or --model to continue.")
        if name != ENVIRONMENT_MODEL_NAME:
            return resolve_model(name, self._settings.config.models, variables, cwd)
        if not variables.get("LLM_BASE_URL"):
            raise UsageError(
                "This session's model was configured by LLM_BASE_URL and LLM_MODEL. Set them, or pass --model."
            )
        return resolve_model(None, {}, variables, cwd)
