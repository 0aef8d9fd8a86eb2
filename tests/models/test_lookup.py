import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from doorkeep.config.models import ModelSettings, Price
from doorkeep.errors import UsageError
from doorkeep.messages import Usage
from doorkeep.models import local
from doorkeep.models.lookup import Model, open_model, resolve_model
from doorkeep.models.scripted import ScriptedModel

API_KEY_VARIABLES = {"OPENAI_API_KEY": "sk-openai-123456", "AZURE_OPENAI_API_KEY": "azure-key-123456"}


def resolve_settings(name=None, variables=API_KEY_VARIABLES, **entry):
    declared_models = {"main": ModelSettings(**entry)} if entry else {}
    return resolve_model(name, declared_models, variables, Path.cwd())


def test_name_is_parsed_as_provider_and_id():
    settings = resolve_settings("openrouter/vendor/model:free", {"OPENROUTER_API_KEY": "sk-or-123456\n"})
    assert (settings.id, settings.base_url) == ("vendor/model:free", "https://openrouter.ai/api/v1")
    assert settings.api_key == "sk-or-123456"
    assert "sk-or" not in repr(settings)


def test_single_declared_model_takes_precedence_over_variables():
    variables = {"LLM_BASE_URL": "http://localhost:1/v1", "LLM_MODEL": "x", "LLM_API_KEY": "k"}
    assert resolve_settings(None, variables, provider="ollama", id="qwen3").id == "qwen3"
    settings = resolve_settings(None, variables)
    assert (settings.provider, settings.id, settings.api_key) == ("openai-compatible", "x", "k")


def test_multiple_declared_models_require_selection():
    with pytest.raises(UsageError, match=r"\(a, b\)"):
        resolve_model(None, {"a": ModelSettings(), "b": ModelSettings()}, {}, Path())


def test_default_is_embedded_model_if_installed(monkeypatch):
    monkeypatch.setattr(local, "is_installed", lambda: True)
    assert (resolve_settings().provider, resolve_settings().id) == ("local", "")
    monkeypatch.setattr(local, "is_installed", lambda: False)
    with pytest.raises(UsageError, match=r"(?s)OPENROUTER_API_KEY.*LLM_BASE_URL.*\[local\]"):
        resolve_settings()


def test_paths_are_resolved_against_cwd(tmp_path):
    assert resolve_model("local/m/a.gguf", {}, {}, tmp_path).id == str(tmp_path / "m/a.gguf")
    assert resolve_model(f"local/{tmp_path}/a.gguf", {}, {}, Path()).id == str(tmp_path / "a.gguf")
    assert resolve_model("script:a/b.yaml", {}, {}, tmp_path).id == str(tmp_path / "a/b.yaml")


@pytest.mark.parametrize(
    ("name", "variables", "entry", "expected"),
    [
        ("mian", {}, {"id": "x"}, "Did you mean 'main'"),
        ("opnai/gpt", {}, {}, "Did you mean 'openai'"),
        ("ollama", {}, {}, "has no id"),
        ("script:", {}, {}, "has no id"),
        ("groq/x", API_KEY_VARIABLES, {}, "Set GROQ_API_KEY"),
        ("azure/x", API_KEY_VARIABLES, {}, "requires a `base_url`"),
        ("main", {}, {"id": "x"}, "`provider` or a `base_url`"),
        (None, {"LLM_MODEL": "x"}, {}, "only LLM_MODEL is set"),
        (None, {"LLM_MODEL": "x", "LLM_BASE_URL": "localhost:80"}, {}, "LLM_BASE_URL: expected a URL"),
        ("openai/x", {"OPENAI_API_KEY": "sk-“hidden”"}, {}, "^OPENAI_API_KEY: (?!.*hidden)"),
    ],
)
def test_invalid_model_raises_specific_usage_error(name, variables, entry, expected):
    with pytest.raises(UsageError, match=expected):
        resolve_settings(name, variables, **entry)


def test_api_key_is_not_read_from_process_environment(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-ambient")
    with pytest.raises(UsageError, match="requires an API key"):
        resolve_settings("openai/gpt", {})


@pytest.mark.parametrize(
    ("provider", "url", "expected_key"),
    [
        ("openai", "https://api.openai.com/v1/", API_KEY_VARIABLES["OPENAI_API_KEY"]),
        (None, "https://api.openai.com/v1", API_KEY_VARIABLES["OPENAI_API_KEY"]),
        ("openai", "http://api.openai.com/v1", None),
        ("openai", "https://api.openai.com.example/v1", None),
        ("openai", "https://api.openai.com@proxy.example/v1", None),
        (None, "https://proxy.example/v1", None),
        ("azure", "https://mine.openai.azure.com/openai/v1", API_KEY_VARIABLES["AZURE_OPENAI_API_KEY"]),
        ("azure", "https://proxy.example/.openai.azure.com", None),
    ],
)
def test_key_variable_is_used_only_for_provider_url(provider, url, expected_key):
    assert resolve_settings(provider=provider, id="x", base_url=url).api_key == expected_key


def test_entry_overrides_provider_defaults():
    settings = resolve_settings(provider="openai", id="x", api="chat", omit=[], vision=False)
    assert (settings.api, settings.omit, settings.vision, settings.max_tools) == ("chat", [], False, 128)
    body = resolve_settings(provider="glm", id="x", api_key="k", body={"tool_stream": None, "thinking": {"a": 1}}).body
    assert body == {"thinking": {"clear_thinking": False, "a": 1}}


def test_entry_headers_are_merged_with_provider_headers():
    assert resolve_settings(provider="llama.cpp", id="x", headers={"x-a": "1"}).headers == {
        "Connection": "close",
        "x-a": "1",
    }


@pytest.mark.parametrize(
    ("url", "provider"),
    [
        ("https://api.deepseek.com/v1/", "deepseek"),
        ("https://api.anthropic.com/v1", "anthropic"),
        ("https://api.deepseek.com/anthropic", "openai-compatible"),
    ],
)
def test_provider_is_inferred_from_url_with_optional_version(url, provider):
    assert resolve_settings(id="x", base_url=url, api_key="k").provider == provider


def test_custom_model_exposes_max_tools():
    assert Model(ScriptedModel(["Hi"]), ModelSettings(max_tools=8)).max_tools == 8


@pytest.mark.parametrize("entry", [{"body": {"messages": []}}, {"call_id_pattern": "("}, {"headers": {"a b": "c"}}])
def test_invalid_request_settings_are_rejected(entry):
    with pytest.raises(ValidationError):
        ModelSettings(**entry)


def compute_cost(usage, **settings):
    return Model(ScriptedModel(["Hi"]), ModelSettings(**settings)).compute_cost(usage)


def test_cost_calculation():
    usage = Usage(10_000, 1000, cache_read_tokens=6000, cache_write_tokens=1000)
    assert compute_cost(usage, price=Price(input=2, output=10)) == pytest.approx(0.03)
    assert compute_cost(usage, provider="local", price=Price(input=2, output=10, cache_read=0)) == pytest.approx(0.018)
    assert compute_cost(usage, provider="local") == compute_cost(usage, provider="script") == 0
    assert (
        compute_cost(usage)
        is compute_cost(usage, provider="ollama", id="gpt-4o")
        is compute_cost(usage, provider="groq", id="?")
        is None
    )
    priced_model = {"provider": "anthropic", "id": "claude-sonnet-4-5"}
    assert compute_cost(usage, **priced_model) == pytest.approx((3000 * 3 + 6000 * 0.3 + 1000 * 3.75 + 1000 * 15) / 1e6)
    assert compute_cost(usage, **priced_model, currency="EUR") is None


@pytest.mark.parametrize(("entry", "expected_window"), [({}, 128_000), ({"context_window": 9}, 9)])
async def test_context_window_defaults_to_price_table(entry, expected_window):
    async with open_model(
        resolve_settings(provider="openai", id="gpt-4o", **entry), cache_dir=Path(), notify=print
    ) as model:
        assert model.settings.context_window == expected_window


def test_only_required_sdk_is_imported():
    program = """
import anyio, pathlib, sys
from doorkeep.messages import Usage
from doorkeep.models.lookup import open_model, resolve_model
def print_imports(): print(sorted({"openai", "anthropic", "genai_prices", "httpx2"} & sys.modules.keys()))
settings = resolve_model("ollama/qwen3", {}, {}, pathlib.Path())
print_imports()
async def main():
    async with open_model(settings, cache_dir=pathlib.Path(), notify=print) as model:
        model.compute_cost(Usage(1, 1))
anyio.run(main)
print_imports()
"""
    stdout = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert stdout.splitlines() == ["[]", "['httpx2', 'openai']"]
