"""The HTTP connections to one model endpoint."""

import ssl
from urllib.request import getproxies, proxy_bypass

import anyio
import httpx2

MAX_CONNECTIONS = 500
_LIMITS = httpx2.Limits(keepalive_expiry=60)
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class Transport(httpx2.AsyncBaseTransport):
    """Uses one pool per connection, because a shared httpx2 pool scans all its connections twice per request."""

    def __init__(self, url: httpx2.URL) -> None:
        self._proxy = _find_proxy(url)
        self._ssl_context = _create_ssl_context(url)
        self._semaphore = anyio.Semaphore(MAX_CONNECTIONS, fast_acquire=True)
        self._pools: list[httpx2.AsyncHTTPTransport] = []
        # The first pool is created here, so that an invalid proxy raises before the first request.
        self._idle_pools = [self._create_pool()]

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        """Send `request`. The caller must pass the response to `release_response`."""
        await self._semaphore.acquire()
        pool = self._idle_pools.pop() if self._idle_pools else self._create_pool()
        try:
            response = await pool.handle_async_request(request)
        except BaseException:
            self._release_pool(pool)
            raise
        response.extensions["pool"] = pool
        return response

    async def release_response(self, response: httpx2.Response) -> None:
        """Close `response`, even in a cancelled scope, and make its connection available."""
        try:
            if not response.is_closed:
                with anyio.CancelScope(shield=True):
                    await response.aclose()
        finally:
            self._release_pool(response.extensions["pool"])

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            for pool in self._pools:
                await pool.aclose()

    def _create_pool(self) -> httpx2.AsyncHTTPTransport:
        pool = httpx2.AsyncHTTPTransport(verify=self._ssl_context, proxy=self._proxy, limits=_LIMITS)
        self._pools.append(pool)
        return pool

    def _release_pool(self, pool: httpx2.AsyncHTTPTransport) -> None:
        self._idle_pools.append(pool)
        self._semaphore.release()


def _create_ssl_context(url: httpx2.URL) -> ssl.SSLContext:
    if url.scheme == "https":
        return httpx2.create_ssl_context()
    # Loading CA certificates is slow, and plain HTTP needs none. An empty context rejects every certificate.
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _find_proxy(url: httpx2.URL) -> str | None:
    """Return the proxy URL that the environment sets for `url`. Loopback requests are never proxied."""
    if url.host in _LOOPBACK_HOSTS:
        return None
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
