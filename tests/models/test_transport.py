import os
import socket
import threading
import traceback
from itertools import repeat

import anyio
import pytest

from doorkeep.errors import ModelError, UsageError
from doorkeep.models import transport
from doorkeep.models.client import Request
from support.clients import APIS, USER_MESSAGE, build_stream, fetch_reply, open_client
from support.endpoint import Endpoint, RawResponse, error_reply, stalled_reply

API_KEY = "sk-configured-0123456789"
REQUEST = Request("m", [USER_MESSAGE])
parametrize_api = pytest.mark.parametrize("api", APIS)


@parametrize_api
@pytest.mark.parametrize("api_key", [API_KEY, None])
async def test_environment_credentials_and_headers_are_not_sent(api, api_key, monkeypatch):
    with Endpoint() as other_endpoint:
        for vendor in ("OPENAI", "ANTHROPIC"):
            for name in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"):
                monkeypatch.setenv(f"{vendor}_{name}", "ambient")
            monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", "Authorization: ambient\nX-Team: ambient\nHost: ambient")
            monkeypatch.setenv(f"{vendor}_BASE_URL", other_endpoint.url)
        monkeypatch.setenv("http_proxy", other_endpoint.url)
        original_environment = dict(os.environ)
        async with open_client(["Hi"], api=api, api_key=api_key, headers={"X-Mine": "1"}) as (client, endpoint):
            await client.complete(REQUEST)
    [headers] = endpoint.headers
    assert "ambient" not in str(headers)
    assert (headers.get("authorization"), headers["x-mine"]) == (api_key and f"Bearer {api_key}", "1")
    assert (other_endpoint.connections, dict(os.environ)) == (0, original_environment)


@parametrize_api
async def test_redirect_is_reported_and_not_followed(api):
    with (
        Endpoint(["Hi"]) as other_endpoint,
        pytest.raises(ModelError, match=f"{other_endpoint.url}.*Correct `base_url`"),
    ):
        await fetch_reply(error_reply(307, headers={"Location": other_endpoint.url}), api=api, api_key=API_KEY)
    assert other_endpoint.connections == 0


@parametrize_api
@pytest.mark.parametrize(
    "build_error_reply", [lambda text: error_reply(401, text), lambda text: build_stream({"error": text})]
)
async def test_echoed_credentials_are_masked(api, build_error_reply):
    error_response = build_error_reply(f"Neither {API_KEY} nor team-secret-42 will do" + " " * 540 + API_KEY)
    with pytest.raises(ModelError, match="will do") as exc_info:
        await fetch_reply(error_response, api=api, api_key=API_KEY, headers={"X-Team": "Token team-secret-42"})
    traceback_text = "".join(traceback.format_exception(exc_info.value, limit=0))
    assert API_KEY[:6] not in traceback_text
    assert "team-secret" not in traceback_text


async def test_url_password_and_query_are_sent_and_masked():
    with Endpoint([error_reply(500, "hunter2hunter2 and abcdefgh12")]) as endpoint:
        url = endpoint.url.replace("//", "//me:hunter2hunter2@") + "/?api-version=1&key=abcdefgh12"
        with pytest.raises(ModelError, match="HTTP 500") as exc_info:
            await fetch_reply("unused", base_url=url)
    assert endpoint.paths == ["/v1/chat/completions?api-version=1&key=abcdefgh12"]
    assert endpoint.headers[0]["authorization"] == "Basic bWU6aHVudGVyMmh1bnRlcjI="
    assert "hunter2" not in str(exc_info.value)
    assert "abcdefgh" not in str(exc_info.value)


async def test_messages_api_adds_missing_v1_prefix():
    with Endpoint(["Hi"]) as endpoint:
        await fetch_reply("unused", provider="anthropic", base_url=endpoint.url.removesuffix("/v1"))
    assert endpoint.paths == ["/v1/messages"]


async def test_proxy_variables_apply_to_non_loopback_hosts(monkeypatch):
    with Endpoint(["Hi"]) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "other.invalid")
        await fetch_reply("unused", base_url="http://model.invalid/v1")
    assert proxy.paths == ["http://model.invalid/v1/chat/completions"]


async def test_unsupported_proxy_raises_usage_error(monkeypatch):
    monkeypatch.setenv("http_proxy", "gopher://127.0.0.1")
    monkeypatch.setenv("no_proxy", "other.invalid")
    with pytest.raises(UsageError, match="proxy"):
        await fetch_reply("unused", base_url="http://model.invalid/v1")


@parametrize_api
async def test_unreachable_endpoint_raises_retryable_error(api):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}/v1"
        with pytest.raises(ModelError, match=f"{url} is unreachable.*server is running") as exc_info:
            await fetch_reply("unused", api=api, base_url=url)
    assert exc_info.value.retryable


@parametrize_api
async def test_unbounded_error_body_is_truncated_without_retry(api):
    async with open_client([RawResponse(repeat(b"x" * 9999), 500)], api=api) as (client, endpoint):
        with pytest.raises(ModelError, match="HTTP 500") as exc_info:
            await client.complete(REQUEST)
    assert len(str(exc_info.value)) < 1000
    assert len(endpoint.requests) == 1


@parametrize_api
async def test_failed_and_cancelled_requests_release_connection(api, monkeypatch):
    monkeypatch.setattr(transport, "MAX_CONNECTIONS", 1)
    async with open_client([error_reply(500), stalled_reply("Half"), "Whole"], api=api) as (client, _):
        with anyio.fail_after(20):
            with pytest.raises(ModelError):
                await client.complete(REQUEST)
            with anyio.CancelScope() as scope:
                await client.complete(REQUEST, lambda _: scope.cancel())
            assert scope.cancelled_caught
            assert (await client.complete(REQUEST)).message.text == "Whole"


async def test_200_concurrent_requests_reuse_connections():
    barrier = threading.Barrier(200, timeout=20)
    async with open_client(lambda _: str(barrier.wait())) as (client, endpoint):
        for _ in range(2):
            async with anyio.create_task_group() as group:
                for _ in range(200):
                    group.start_soon(client.complete, REQUEST)
    assert (len(endpoint.requests), endpoint.connections) == (400, 200)
