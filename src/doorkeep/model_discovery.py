"""Lists available models and their context windows, from Ollama, an endpoint or the offline price table."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2
lazy from genai_prices.data_snapshot import get_snapshot

from doorkeep.models.providers import PROVIDERS

type ContextWindows = dict[str, int | None]  # Tokens by model id. None if the source does not report it.

_MODEL_LOAD_TIMEOUT = 120
_MIN_CONTEXT_WINDOW = 32_000


def list_configured_providers(variables: Mapping[str, str]) -> list[str]:
    """Return the hosted providers in the price table whose API key is set in `variables`."""
    return [
        name
        for name, provider in PROVIDERS.items()
        if provider.price_provider_id and provider.base_url and variables.get(provider.key_variable or "")
    ]


def list_provider_models(provider_name: str) -> ContextWindows:
    """List a provider's models from the offline price table.

    The table does not record tool support. Excluding small context windows removes most models without it.
    """
    context_windows: ContextWindows = {}
    for provider in get_snapshot().providers:
        if provider.id != PROVIDERS[provider_name].price_provider_id:
            continue
        for model in provider.models:
            if not model.deprecated and (model.context_window or 0) >= _MIN_CONTEXT_WINDOW:
                model_id = model.id.lower() if provider_name == "glm" else model.id
                context_windows[model_id] = model.context_window
    return context_windows


def list_endpoint_models(base_url: str, api_key: str | None = None) -> ContextWindows:
    """List the models of an OpenAI-compatible endpoint, except those that it reports as lacking tool support."""
    response = _fetch_json(f"{base_url.rstrip('/')}/models", api_key=api_key)
    return {
        model_id: _read_context_window(model)
        for model_id, model in _index_objects(response.get("data"), "id").items()
        if "tools" in str(model.get("supported_parameters", "tools"))
    }


def get_ollama_url() -> str:
    """Normalize OLLAMA_HOST, which is often a bare host name or the server's bind address."""
    host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/") or "localhost"
    if "://" not in host:
        has_port = re.search(r":\d+$", host)
        host = f"http://{host}" if has_port else f"http://{host}:11434"
    return re.sub(r"//(0\.0\.0\.0)?:", "//127.0.0.1:", host)


def list_ollama_models(ollama_url: str) -> list[str] | None:
    """Return the installed models that support tool calls, or None if no Ollama server responds at `ollama_url`."""
    response = _fetch_json(f"{ollama_url}/api/tags", timeout=2)
    if "models" not in response:
        return None
    return [name for name in _index_objects(response["models"], "name") if _supports_tools(ollama_url, name)]


def fetch_ollama_context_window(ollama_url: str, model_name: str) -> int | None:
    """Load `model_name` and return the context window that Ollama allocates, often far below the model's maximum.

    Ollama reports it only for a loaded model.
    """
    _fetch_json(f"{ollama_url}/api/generate", {"model": model_name}, timeout=_MODEL_LOAD_TIMEOUT)
    loaded_models = _index_objects(_fetch_json(f"{ollama_url}/api/ps").get("models"), "name")
    model = loaded_models.get(model_name) or loaded_models.get(f"{model_name}:latest")
    return _read_context_window(model or {})


def _supports_tools(ollama_url: str, model_name: str) -> bool:
    details = _fetch_json(f"{ollama_url}/api/show", {"model": model_name})
    return "tools" in str(details.get("capabilities"))


def _fetch_json(url: str, body: object = None, *, api_key: str | None = None, timeout: float = 5) -> dict[str, Any]:
    """Return an empty dict unless `url` responds with a JSON object. Discovery is optional, so this never raises."""
    with suppress(httpx2.HTTPError, httpx2.InvalidURL, ValueError):
        is_loopback = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        method = "POST" if body else "GET"
        response = httpx2.request(method, url, json=body, headers=headers, timeout=timeout, trust_env=not is_loopback)
        response_body = response.raise_for_status().json()
        if isinstance(response_body, dict):
            return response_body
    return {}


def _index_objects(items: object, key: str) -> dict[str, dict[str, Any]]:
    """Index the JSON objects in `items` by their string field `key`, and skip anything malformed."""
    if not isinstance(items, list):
        return {}
    return {item[key]: item for item in items if isinstance(item, dict) and isinstance(item.get(key), str)}


def _read_context_window(model: Mapping[str, Any]) -> int | None:
    for key in ("context_length", "max_model_len", "context_window"):
        token_count = model.get(key)
        if isinstance(token_count, int) and token_count > 0:
            return token_count
    return None
