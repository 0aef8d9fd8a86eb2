import pytest

from doorkeep import model_discovery

pytest_plugins = ["support.model_listing"]


def test_endpoint_models_without_tool_support_are_excluded(listing_server):
    assert model_discovery.list_endpoint_models(listing_server.url, "secret-key") == {"big": 9000}
    assert listing_server.authorization_headers == ["Bearer secret-key"]


def test_ollama_models_and_allocated_window_are_listed(listing_server):
    ollama_url = model_discovery.get_ollama_url()
    assert model_discovery.list_ollama_models(ollama_url) == ["caller:8b"]
    assert model_discovery.fetch_ollama_context_window(ollama_url, "caller:8b") == 8192


def test_providers_with_api_key_are_listed():
    assert model_discovery.list_configured_providers({"ANTHROPIC_API_KEY": "secret-key"}) == ["anthropic"]
    assert min(model_discovery.list_provider_models("anthropic").values()) >= 32_000


@pytest.mark.parametrize(
    ("host", "expected_url"),
    [
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":99", "http://127.0.0.1:99"),
        ("https://a.example/", "https://a.example"),
    ],
)
def test_ollama_host_is_normalized(monkeypatch, host, expected_url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert model_discovery.get_ollama_url() == expected_url
