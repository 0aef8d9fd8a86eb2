"""The Streamable HTTP transport, and the older HTTP+SSE transport."""

import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import cached_property
from urllib.parse import urlsplit

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from doorkeep.config.secrets import Secrets
from doorkeep.config.servers import Server
from doorkeep.errors import ServerError, StoreError
from doorkeep.tools.mcp.credential_store import CredentialStore
from doorkeep.tools.mcp.failures import ResponseTooLargeError
from doorkeep.tools.mcp.transport import MAX_MESSAGE_BYTES, NO_PROXY_MOUNTS, TOO_LARGE, Fault, McpTransport
lazy from doorkeep.tools.mcp.oauth import OAuthLogin

_TIMEOUT = httpx2.Timeout(None, connect=15)  # The host enforces all other timeouts.


def has_static_credentials(server: Server) -> bool:
    return "authorization" in map(str.lower, server.headers) or "@" in urlsplit(server.url or "").netloc


@asynccontextmanager
async def open_http_transport(
    name: str, server: Server, secrets: Secrets, *, use_sse: bool
) -> AsyncIterator[McpTransport]:
    url = server.url or ""
    transport = McpTransport()
    auth = None if has_static_credentials(server) else _LoginAuth(name, server, secrets)
    # Loading the certificates takes tens of milliseconds. The SDK follows a redirect to https only from port 80.
    needs_certificates = urlsplit(url).scheme != "http" or urlsplit(url).port in (None, 80)

    async def inspect_response(response: httpx2.Response) -> None:
        is_post = response.request.method == "POST"
        if is_post or use_sse:
            # The SDK converts every HTTP error without a JSON-RPC body to the same exception.
            transport.error_status = response.status_code if response.is_error else None
        is_handled_by_auth = auth is not None and _is_auth_challenge(response)
        if use_sse and is_post and response.is_error and not is_handled_by_auth:
            # The SDK would stop sending without raising an error.
            transport.close(Fault(f"the server returned HTTP {response.status_code}"))
        if "text/event-stream" not in response.headers.get("content-type", ""):
            _limit_body_size(response)

    def create_http_client(*_: object, **__: object) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity", **server.headers},
            timeout=_TIMEOUT,
            limits=httpx2.Limits(max_connections=None),
            verify=True if needs_certificates else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            mounts=NO_PROXY_MOUNTS,
            auth=auth,
            event_hooks={"response": [inspect_response]},
        )

    if use_sse:
        transport.sdk_transport = sse_client(
            url, httpx_client_factory=create_http_client, max_sse_event_size=MAX_MESSAGE_BYTES
        )
        yield transport
        return
    async with create_http_client() as http_client:
        transport.sdk_transport = streamable_http_client(
            url, http_client=http_client, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        )
        yield transport


class _LoginAuth(httpx2.Auth):
    """Checks for a stored login on each request, since another process can create or delete it."""

    def __init__(self, name: str, server: Server, secrets: Secrets) -> None:
        self._name = name
        self._server = server
        self._secrets = secrets
        self._credential_store = CredentialStore(server.url or "")

    @cached_property
    def _login(self) -> OAuthLogin:
        return OAuthLogin(self._name, self._server, self._secrets)

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        if not self._has_credentials():
            response = yield request
            if _is_auth_challenge(response):
                raise self._login.create_login_required_error()
            return
        async with self._login.translate_errors():
            auth = await self._login.get_auth()
            async with aclosing(auth.async_auth_flow(request)) as flow:
                next_request = await anext(flow)
                while True:
                    response = yield next_request
                    try:
                        next_request = await flow.asend(response)
                    except StopAsyncIteration:
                        return

    def _has_credentials(self) -> bool:
        try:
            if self._credential_store.has_login():
                return True
        except StoreError as error:  # Only this server fails, and no request is sent anonymously.
            raise ServerError(str(error)) from None
        return self._server.oauth is not None and self._login.uses_client_credentials


def _is_auth_challenge(response: httpx2.Response) -> bool:
    if response.status_code == 403:
        return "insufficient_scope" in response.headers.get("www-authenticate", "")
    return response.status_code == 401


def _limit_body_size(response: httpx2.Response) -> None:
    encoding = response.headers.get("content-encoding", "identity")
    if encoding != "identity":  # The decompressed size cannot be bounded.
        raise httpx2.DecodingError(f"unsupported Content-Encoding {encoding!r:.80}: expected 'identity'")
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _SizeLimitedStream(response.stream)


class _SizeLimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        byte_count = 0
        async for chunk in self._stream:
            byte_count += len(chunk)
            if byte_count > MAX_MESSAGE_BYTES:
                raise ResponseTooLargeError(TOO_LARGE.message)
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
