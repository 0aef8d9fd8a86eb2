"""Serves the API and the page on a socket, and checks the Host, Origin and Authorization headers of each request."""

import re
import secrets
import socket
from collections.abc import Collection
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from doorkeep.errors import DoorkeepError, UsageError
from doorkeep.web.api import Api

_MAX_BODY_SIZE = 1_000_000

# Only these paths are served without the token. The files contain no user data.
_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


async def serve_api(api: Api, listener: socket.socket, token: str, host_names: Collection[str]) -> None:
    """Serve until a signal arrives. The Host header must be a loopback name or one of `host_names`."""
    allowed_hosts = {_normalize_host(name) for name in ("localhost", "127.0.0.1", "::1", *host_names)}
    static_routes = [Route(path, _serve_static_file) for path in _STATIC_FILES]
    app = Starlette(
        routes=[*api.routes, *static_routes],
        exception_handlers={HTTPException: _build_error_response, DoorkeepError: _build_error_response},
        max_body_size=_MAX_BODY_SIZE,
    )

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        error = _find_access_error(request, token, allowed_hosts)
        if error:
            response = await _build_error_response(request, error)
            await response(scope, receive, send)
        else:
            await app(scope, receive, send)

    config = uvicorn.Config(
        handle_request,
        headers=[*_SECURITY_HEADERS.items()],
        log_level="error",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=3,
    )
    server = uvicorn.Server(config)
    api.run_manager.is_closing = lambda: server.should_exit
    await server.serve([listener])


def _find_access_error(request: Request, token: str, allowed_hosts: Collection[str]) -> HTTPException | None:
    host = request.headers.get("host", "").lower()
    if _normalize_host(host) not in allowed_hosts:
        return HTTPException(
            403, "The Host header is not allowed. To allow it, start the server with --allow-host NAME."
        )
    origin = request.headers.get("origin")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        return HTTPException(403, "Cross-origin requests are refused: the Origin header must match the Host header.")
    scheme, _, request_token = request.headers.get("authorization", "").partition(" ")
    is_authenticated = scheme.lower() == "bearer" and secrets.compare_digest(request_token.encode(), token.encode())
    if not is_authenticated and request.scope["path"] not in _STATIC_FILES:
        message = "Send the server's token in the header `Authorization: Bearer TOKEN`."
        return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    return None


def _normalize_host(host: str) -> str:
    """Return `host` in lower case and without its port, which a tunnel or a proxy can change."""
    return re.sub(r"^(\[.*\]|[^:]*):\d+$", r"\1", host.lower()).strip("[]")


async def _serve_static_file(request: Request) -> Response:
    file_name, media_type = _STATIC_FILES[request.scope["path"]]
    return FileResponse(Path(__file__).with_name("static") / file_name, media_type=media_type)


async def _build_error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, 400 if isinstance(error, UsageError) else 503)
