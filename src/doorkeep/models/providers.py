"""The provider table. To add a provider, add it to `PROVIDERS`. A model's entry can override every default."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from doorkeep.config.models import ModelSettings
from doorkeep.messages import JSONObject


@dataclass(frozen=True)
class Provider:
    base_url: str | None = None
    key_variable: str | None = None
    price_provider_id: str | None = None  # The provider id in genai-prices.
    defaults: JSONObject = field(default_factory=dict)
    host_pattern: str | None = None  # A glob, for a provider with one hostname per customer.
    download_command: str | None = None  # Suggested, with the model id appended, if the model is not found.

    @property
    def is_hosted(self) -> bool:
        return bool(self.host_pattern) or (self.base_url or "").startswith("https:")

    def owns_url(self, base_url: str) -> bool:
        """Return whether the key in `key_variable` may be sent to `base_url`."""
        url = urlsplit(base_url)
        if self.host_pattern:
            return url.scheme == "https" and fnmatchcase(url.hostname or "", self.host_pattern)
        provider_url = urlsplit(self.base_url or "")
        return url.scheme == provider_url.scheme and url.netloc == provider_url.netloc


_MAX_TOKENS_RENAME = {"max_tokens": "max_completion_tokens"}
_CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}
_OPENAI_DEFAULTS = {"api": "responses", "rename": _MAX_TOKENS_RENAME, "omit": ["temperature"], "max_tools": 128}
_THINKING_FIELD_DEFAULTS = {
    "effort_field": "thinking",
    "efforts": {"minimal": "low", "medium": "high", "xhigh": "max"},
    "response_format": "json_object",
}

# llama.cpp closes the connection after a stream without a `Connection` header, which would fail the next request.
_LLAMA_CPP_DEFAULTS: dict[str, object] = {"headers": {"Connection": "close"}}

PROVIDERS = {
    "openai-compatible": Provider(),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        "openrouter",
        # Signed reasoning refers to calls by id, so long ids must be resent unchanged.
        {"effort_field": "reasoning", "body": _CACHE_CONTROL, "call_id_pattern": "[A-Za-z0-9_-]+"},
    ),
    "openai": Provider("https://api.openai.com/v1", "OPENAI_API_KEY", "openai", {**_OPENAI_DEFAULTS, "vision": True}),
    "azure": Provider(
        None,
        "AZURE_OPENAI_API_KEY",
        "azure",
        {**_OPENAI_DEFAULTS, "max_tool_description": 1024},
        host_pattern="*.openai.azure.com",
    ),
    "anthropic": Provider(
        "https://api.anthropic.com",
        "ANTHROPIC_API_KEY",
        "anthropic",
        {"api": "messages", "omit": ["temperature"], "body": _CACHE_CONTROL, "vision": True},
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        "google",
        {"omit": ["seed"], "needs_call_signature": True, "max_tools": 512, "vision": True},
    ),
    "deepseek": Provider(
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        "deepseek",
        {**_THINKING_FIELD_DEFAULTS, "tool_choices": ["auto", "none"], "needs_reasoning_content": True},
    ),
    "glm": Provider(
        "https://api.z.ai/api/paas/v4",
        "ZAI_API_KEY",
        "zai",
        {
            **_THINKING_FIELD_DEFAULTS,
            "tool_choices": ["auto"],
            "body": {"tool_stream": True, "thinking": {"clear_thinking": False}},
        },
    ),
    "groq": Provider(
        "https://api.groq.com/openai/v1", "GROQ_API_KEY", "groq", {"rename": _MAX_TOKENS_RENAME, "max_tools": 128}
    ),
    "mistral": Provider(
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        "mistral",
        {
            "omit": ["stream_options"],
            "rename": {"seed": "random_seed"},
            "call_id_pattern": "[A-Za-z0-9]{9}",
            "needs_turn_after_results": True,
        },
    ),
    "ollama": Provider(
        "http://localhost:11434/v1", defaults={"tool_choices": ["auto"]}, download_command="ollama pull"
    ),
    "llama.cpp": Provider("http://localhost:8080/v1", defaults=_LLAMA_CPP_DEFAULTS),
    "vllm": Provider("http://localhost:8000/v1", "VLLM_API_KEY"),
    "lmstudio": Provider("http://127.0.0.1:1234/v1"),
    "local": Provider(defaults=_LLAMA_CPP_DEFAULTS | {"vision": False}),
    "script": Provider(),
}


def merge_mappings(base: JSONObject, overrides: JSONObject) -> JSONObject:
    """Merge `overrides` into a copy of `base` recursively. A None in `overrides` removes the key."""
    result = dict(base)
    for key, value in overrides.items():
        if value is None and key in result:
            del result[key]
        elif isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = merge_mappings(result[key], value)
        else:
            result[key] = value
    return result


def apply_provider_defaults(settings: ModelSettings, provider_name: str) -> ModelSettings:
    """Return `settings` with the provider's default for each field that is not set."""
    provider = PROVIDERS[provider_name]
    update = {key: value for key, value in provider.defaults.items() if key not in settings.model_fields_set}
    update["body"] = merge_mappings(provider.defaults.get("body", {}), settings.body)
    update["headers"] = provider.defaults.get("headers", {}) | settings.headers
    update["provider"] = provider_name
    update["base_url"] = settings.base_url or provider.base_url
    return settings.model_copy(update=update)
