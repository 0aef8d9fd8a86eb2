"""Posts request bodies to one endpoint through a vendor's SDK, with only the configured headers."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast

import httpx2

from doorkeep.config.models import ModelSettings
from doorkeep.errors import ModelError, UsageError
from doorkeep.models.error_factory import ErrorFactory
from doorkeep.models.sse import parse_json
from doorkeep.models.transport import Transport
from doorkeep.propagation import suppress_baggage

TIMEOUT = httpx2.Timeout(None, connect=10)  # `complete_with_timeout` sets the read deadline.
MAX_ERROR_BYTES = 1 << 16


class ApiClient:
    def __init__(
        self, settings: ModelSettings, sdk_class: Any, path: str, api_headers: Mapping[str, str] | None = None
    ) -> None:
        """`sdk_class` is `AsyncOpenAI` or `AsyncAnthropic`, which have the same low-level interface."""
        try:
            base_url = httpx2.URL(settings.base_url or "")
            url = base_url.copy_with(path=base_url.path.rstrip("/") + path, userinfo=b"")
            self.transport = Transport(url)
        except (httpx2.InvalidURL, ImportError, OSError, ValueError) as error:
            raise UsageError(f"Invalid `base_url`, proxy variable or certificate variable: {error}") from None
        self._url = str(url)
        self.headers = _build_headers(settings, base_url, api_headers)
        self.errors = ErrorFactory(settings, self.headers.get("authorization"))
        self._sdk = sdk_class(
            api_key="unused",  # The placeholder stops the SDK from searching for credentials.
            base_url=self._url,
            http_client=_HttpClient(self.transport, url, self.headers, self.errors),
            max_retries=0,
            timeout=TIMEOUT,
        )

    async def post_body(self, body: bytes) -> httpx2.Response:
        """Return a successful response with its body unread. Pass it to `transport.release_response` afterwards."""
        try:
            with suppress_baggage():
                response = await self._sdk.post(self._url, cast_to=httpx2.Response, content=body, stream=True)
        except ModelError:
            raise
        except Exception as error:  # Each SDK wraps the cause in a different exception class.
            cause = error.__cause__ or error
            if isinstance(cause, ModelError):
                raise cause from None
            raise self.errors.build_connection_error(cause) from None
        return cast(httpx2.Response, response)


class _HttpClient(httpx2.AsyncClient):
    """The SDK's `http_client`. It sends only `headers`, follows no redirect and limits the size of error bodies.

    A plain `AsyncClient` with event hooks uses over 20% more CPU time per request, for cookies, redirects and
    header merging. It also logs the URL, whose query can contain a key.
    """

    def __init__(self, transport: Transport, url: httpx2.URL, headers: httpx2.Headers, errors: ErrorFactory) -> None:
        super().__init__(transport=transport, trust_env=False)
        self._endpoint_transport = transport
        self._endpoint_url = url
        self._endpoint_headers = headers
        self._errors = errors

    def build_request(self, *_: Any, content: Any = None, **__: Any) -> httpx2.Request:
        # Both SDKs add headers from environment variables for any `base_url`, so all their headers are discarded.
        return httpx2.Request(
            "POST",
            self._endpoint_url,
            headers=self._endpoint_headers,
            content=content,
            extensions={"timeout": TIMEOUT.as_dict()},
        )

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        response = await self._endpoint_transport.handle_async_request(request)
        response.request = request
        if response.is_success:
            return response
        # The error is raised here because the SDKs read an error body without a size limit.
        try:
            body = await _read_error_body(response)
        finally:
            await self._endpoint_transport.release_response(response)
        try:
            error = self._errors.build_api_error(parse_json(body), response.status_code, response.headers)
        except ValueError, RecursionError:
            error = self._errors.build_api_error(body.decode(errors="replace"), response.status_code, response.headers)
        raise error


def _build_headers(
    settings: ModelSettings, base_url: httpx2.URL, api_headers: Mapping[str, str] | None
) -> httpx2.Headers:
    headers = httpx2.Headers(
        {"host": base_url.netloc.decode(), "user-agent": "doorkeep", "content-type": "application/json"}
    )
    if settings.api_key:
        headers["authorization"] = f"Bearer {settings.api_key}"
    elif base_url.userinfo:
        auth = httpx2.BasicAuth(base_url.username, base_url.password)
        authenticated_request = next(auth.auth_flow(httpx2.Request("POST", base_url)))
        headers["authorization"] = authenticated_request.headers["authorization"]
    headers.update(api_headers)
    headers.update(settings.headers)
    return headers


async def _read_error_body(response: httpx2.Response) -> bytes:
    """Read until the body ends, the connection fails or the size exceeds `MAX_ERROR_BYTES`."""
    body = b""
    with suppress(httpx2.HTTPError):
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_ERROR_BYTES:
                break
    return body
