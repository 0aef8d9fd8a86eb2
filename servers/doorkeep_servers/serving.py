"""Serves an MCP server over stdio or Streamable HTTP."""

import secrets
import socket
from typing import Any

import uvicorn
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send


async def serve_stdio(server: Server[Any]) -> None:
    async with stdio_server() as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())


def serve_http(server: Server[Any], listener: socket.socket, token: str) -> None:
    """Require `token` on every request, because other local users and web pages can connect to a loopback port."""
    app = server.streamable_http_app()  # The SDK validates the Host and Origin headers.

    async def authenticate_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _has_bearer_token(Headers(scope=scope).get("Authorization", ""), token):
            await app(scope, receive, send)
        else:
            message = "Send the server's token in the header `Authorization: Bearer TOKEN`."
            await PlainTextResponse(message, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    config = uvicorn.Config(authenticate_request, log_level="warning", ws="none", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


def _has_bearer_token(header: str, token: str) -> bool:
    scheme, _, credentials = header.partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(credentials.encode(), token.encode())
