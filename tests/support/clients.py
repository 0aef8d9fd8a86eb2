"""Helpers that send requests to a mock endpoint through a real adapter."""

from contextlib import asynccontextmanager
from pathlib import Path

from doorkeep.config.models import ModelSettings
from doorkeep.messages import Message, Text
from doorkeep.models.client import Request
from doorkeep.models.lookup import open_model, resolve_model
from support.endpoint import Endpoint, RawResponse
from support.streams import encode_events

APIS = ("chat", "messages", "responses")
USER_MESSAGE = Message("user", (Text("Hello", "typed"),))


def build_stream(*events):
    return RawResponse(encode_events(*events))


@asynccontextmanager
async def open_client(replies=(), **overrides):
    """Yield a client and its endpoint. `overrides` are `ModelSettings` fields."""
    with Endpoint(replies) as endpoint:
        settings = ModelSettings(**{"id": "m", "base_url": endpoint.url, "context_window": 1000, **overrides})
        settings = resolve_model("m", {"m": settings}, {}, Path())
        async with open_model(settings, cache_dir=Path(), notify=print) as model:
            yield model.client, endpoint


async def fetch_reply(reply, **overrides):
    async with open_client([reply], **overrides) as (client, _):
        return await client.complete(Request("m", [USER_MESSAGE]))


async def capture_request_body(request, **overrides):
    async with open_client(["Hi"], **overrides) as (client, endpoint):
        await client.complete(request)
    return endpoint.requests[0]


async def replay_reply(reply, next_model="m", **overrides):
    """Return the parsed `reply` and the body of a second request, to `next_model`, that has it in its history."""
    async with open_client([reply, "Hi"], **overrides) as (client, endpoint):
        first_reply = await client.complete(Request("m", [USER_MESSAGE]))
        await client.complete(Request(next_model, [USER_MESSAGE, first_reply.message]))
    return first_reply, endpoint.requests[1]
