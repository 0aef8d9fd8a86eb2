import time
from email.utils import formatdate

import pytest

from doorkeep.errors import ModelError
from support.clients import build_stream, fetch_reply
from support.endpoint import RawResponse, error_reply
from support.streams import build_chunk


async def capture_error(reply, **overrides):
    with pytest.raises(ModelError) as exc_info:
        await fetch_reply(reply, **overrides)
    return exc_info.value


@pytest.mark.parametrize(
    "reply",
    [
        error_reply(400, {"error": {"code": "context_length_exceeded", "message": "No"}}),
        error_reply(400, {"error": {"message": "No", "metadata": {"error_type": "context_length_exceeded"}}}),
        error_reply(400, {"error": {"type": "exceed_context_size_error", "n_ctx": 8192}}),
        error_reply(400, {"error": {"code": "1261", "message": "No"}}),
        RawResponse([b"<html>Request Entity Too Large"], 413),
        error_reply(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        error_reply(400, "Your input exceeds the context window of this model."),
        error_reply(400, {"object": "error", "message": "too large for model with 32768 maximum context length"}),
        error_reply(400, [{"error": {"message": "The input token count (1196265) exceeds the maximum"}}]),
        error_reply(400, "Please reduce the length of the messages or completion."),
        build_stream({"error": "The number of tokens to keep is greater than the context length"}),
    ],
)
async def test_context_overflow_is_detected(reply):
    error = await capture_error(reply)
    assert (error.overflow, error.retryable) == (True, False)
    assert "`context_window`" in str(error)


TOKEN_LIMIT_HEADERS = {"x-ratelimit-limit-tokens-minute": "1000"}


@pytest.mark.parametrize(
    ("reply", "retryable", "expected"),
    [
        (error_reply(400, "Bad field"), False, "HTTP 400: Bad field."),
        (error_reply(401), False, "No key was sent"),
        (error_reply(404, "model not found"), False, "Check the model id `m`"),
        (error_reply(402), False, "credit"),
        (error_reply(402, headers={"Retry-After": "1"}), True, "402"),
        (error_reply(408), True, "408"),
        (error_reply(429, "Slow down, or reduce the length"), True, "Slow down"),
        (error_reply(429, {"error": {"code": "insufficient_quota", "message": "No"}}), False, "credit"),
        (error_reply(429, headers=TOKEN_LIMIT_HEADERS | {"x-ratelimit-tokens-query-cost": "900"}), True, "429"),
        (
            error_reply(429, headers=TOKEN_LIMIT_HEADERS | {"x-ratelimit-tokens-query-cost": "1001"}),
            False,
            "a retry cannot succeed",
        ),
        (error_reply(413, {"error": {"code": "rate_limit_exceeded", "message": "Too large"}}), False, "Too large"),
        (error_reply(400, {"error": {"code": "tool_use_failed", "message": "Bad call"}}), True, "Bad call"),
        (error_reply(400, {"error": {"code": "available_tools_limit_exceeded"}}), False, "`max_tools`"),
        (
            error_reply(502, {"error": {"message": "Upstream", "metadata": {"raw": "No GPUs"}}}),
            True,
            "Upstream (No GPUs)",
        ),
        (RawResponse([b"\xff\x1b[2J<h1>Bad\nGateway"], 502), True, "\ufffd [2J<h1>Bad Gateway"),
        (RawResponse([b"Half"], 503, termination="drop"), True, "503"),
        (build_stream({"error": {"code": 401, "message": "Who?"}}), False, "No key was sent"),
        (build_stream({"error": {"type": "invalid_request_error", "message": "No"}}), False, "No"),
        (build_stream({"error": {"type": "overloaded_error", "message": "Overloaded"}}), True, "Overloaded"),
        (build_stream({"choices": [{"error": {"code": 502, "message": "Gone"}}]}), True, "Gone"),
        (build_stream(build_chunk("network_error")), True, "network_error"),
    ],
)
async def test_error_message_and_retryability(reply, retryable, expected):
    error = await capture_error(reply)
    assert (error.retryable, error.overflow) == (retryable, False)
    assert expected in str(error)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, None),
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": "Sat, 01 Jan 2000 00:00:00 GMT"}, 0),
        ({"Retry-After": "nan"}, None),
        ({"Retry-After": "soon"}, None),
    ],
)
async def test_retry_after_header_parsing(headers, seconds):
    assert (await capture_error(error_reply(429, headers=headers))).retry_after == seconds


async def test_retry_after_accepts_http_date():
    headers = {"Retry-After": formatdate(time.time() + 100_000, usegmt=True)}
    assert (await capture_error(error_reply(429, headers=headers))).retry_after == pytest.approx(100_000, rel=0.1)


async def test_ollama_404_suggests_pull_command():
    assert "ollama pull m" in str(await capture_error(error_reply(404), provider="ollama"))
