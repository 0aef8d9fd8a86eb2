"""The `web` server: fetches a page as text, from public addresses only."""

import codecs
import socket
from contextlib import suppress
from importlib.util import find_spec
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Annotated
from urllib.parse import urljoin

import anyio
import httpx2
from pydantic import Field
lazy from bs4 import BeautifulSoup
lazy from bs4.dammit import EncodingDetector
lazy from markdownify import MarkdownConverter

from doorkeep_servers import Options
from doorkeep_servers.errors import ToolError
from doorkeep_servers.toolkit import PAGE_CHARS, Tool

MAX_BODY_BYTES = 3_000_000
FETCH_TIMEOUT = 30
MAX_REDIRECTS = 5

_HEADERS = {"User-Agent": "doorkeep", "Accept": "text/html, text/*, */*;q=0.5", "Accept-Encoding": "gzip"}
_IPV4_EMBEDDING_NETWORKS = (ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96"))
_IPV6_UNICAST = ip_network("2000::/3")
_BOM_ENCODINGS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
# On the web these labels denote a superset of Python's codec of the same name (WHATWG Encoding Standard).
_WEB_ENCODINGS = {"iso8859-1": "cp1252", "shift_jis": "cp932", "gb2312": "gb18030", "euc_kr": "cp949"}


def build_tools(options: Options) -> list[Tool]:
    if find_spec("markdownify") is None:
        raise ValueError('The web server needs the `web` extra. In your clone of doorkeep, run: pip install ".[web]"')
    return [Tool(Fetcher(options.allow_private).fetch, read_only=True, open_world=True)]


def is_public_address(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if any(ip in network for network in _IPV4_EMBEDDING_NETWORKS):
            ip = IPv4Address(ip.packed[-4:])
        elif ip not in _IPV6_UNICAST or ip.sixtofour or ip.teredo:
            return False
    return ip.is_global and not ip.is_multicast


async def resolve_host(host: str) -> list[str]:
    address_records = await anyio.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(socket_address[0] for *_, socket_address in address_records))


class Fetcher:
    def __init__(self, allow_private: bool) -> None:
        self.allow_private = allow_private

    async def fetch(self, url: str, start: Annotated[int, Field(ge=0)] = 0) -> str:
        """Read a web page as text, from character `start`."""
        absolute_url = f"https://{url}" if url.startswith("www.") else url
        try:
            with anyio.fail_after(FETCH_TIMEOUT):
                text = await self._follow_redirects(httpx2.URL(absolute_url))
        except TimeoutError as error:
            raise ToolError(f"{url} timed out after {FETCH_TIMEOUT} s. Try another page.") from error
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, LookupError, RecursionError) as error:
            raise ToolError(f"{url} could not be read: {error!r}. Check the URL, or try another page.") from error
        if start and start >= len(text):
            raise ToolError(f"The page has only {len(text)} characters. Use a smaller start.")
        end = start + PAGE_CHARS
        page = text[start:end]
        if end < len(text):
            page += f"\n[More follows: call fetch with start={end}.]"
        return page or "[The page has no text. It may need JavaScript.]"

    async def _follow_redirects(self, url: httpx2.URL) -> str:
        for _ in range(MAX_REDIRECTS + 1):
            addresses = await self._resolve_allowed_addresses(url)
            # Unlike a client, a transport has no cookies and no proxy, which would resolve the host name again.
            async with await anyio.to_thread.run_sync(httpx2.AsyncHTTPTransport) as transport:
                response = await _send_request(transport, url, addresses)
                try:
                    if not response.has_redirect_location:
                        return await _read_text(url, response)
                finally:
                    await response.aclose()
            url = url.join(response.headers["Location"])
        raise ToolError(f"The page redirects more than {MAX_REDIRECTS} times. Try another page.")

    async def _resolve_allowed_addresses(self, url: httpx2.URL) -> list[str]:
        has_valid_port = 0 <= (url.port or 0) < 65536
        if url.scheme not in ("http", "https") or not url.host or url.userinfo or not has_valid_port:
            raise ToolError("Only http(s) URLs without credentials can be fetched. Use the form https://HOST/PATH.")

        addresses = await resolve_host(url.raw_host.decode())
        if not self.allow_private and not all(map(is_public_address, addresses)):
            raise ToolError(f"{url.host} is not a public address. Only the user can set `allow_private` to reach it.")
        return addresses


async def _send_request(transport: httpx2.AsyncHTTPTransport, url: httpx2.URL, addresses: list[str]) -> httpx2.Response:
    """Connect to one of the validated `addresses`, because a second DNS lookup could return a different address."""

    async def send_to_address(address: str) -> httpx2.Response:
        headers = _HEADERS | {"Host": url.netloc.decode()}
        extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": 5}}
        request = httpx2.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
        return await transport.handle_async_request(request)

    for address in addresses[:-1]:
        with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
            return await send_to_address(address)
    return await send_to_address(addresses[-1])


async def _read_text(url: httpx2.URL, response: httpx2.Response) -> str:
    if not response.is_success:
        raise ToolError(f"{url} returned HTTP status {response.status_code}. Check the URL, or try another page.")
    media_type = response.headers.get("Content-Type", "text/plain").partition(";")[0].strip().lower()
    if not media_type.startswith("text/") and not media_type.endswith(("json", "xml", "yaml", "javascript")):
        raise ToolError(f"{url} is {media_type}, not text. Try another page.")
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            break
    is_truncated = len(body) > MAX_BODY_BYTES
    content = bytes(body[:MAX_BODY_BYTES])
    encoding = _find_declared_encoding(content, response.charset_encoding, media_type)
    text = content.decode(encoding or "utf-8", errors="replace")
    is_valid = _is_decodable(content, encoding or "utf-8", is_truncated)
    if not is_valid and not encoding:
        raise ToolError(f"{url} is not UTF-8 and declares no known charset. Try another page.")
    if "html" in media_type:
        text = await anyio.to_thread.run_sync(_convert_to_markdown, text, str(url), abandon_on_cancel=True)
    if not is_valid:
        text = f"[The page is not valid {encoding}: each \ufffd is a byte sequence that could not be decoded.]\n{text}"
    if is_truncated:
        text += f"\n[The page is truncated at {MAX_BODY_BYTES:,} bytes.]"
    return text


def _is_decodable(content: bytes, encoding: str, is_truncated: bool) -> bool:
    """If `is_truncated`, an incomplete character at the end of `content` is accepted."""
    try:
        content.decode(encoding)
    except UnicodeDecodeError as error:
        return is_truncated and error.end == len(error.object)
    return True


def _find_declared_encoding(content: bytes, header_charset: str | None, media_type: str) -> str | None:
    """Consult the byte order mark, the Content-Type header, or the HTML or XML declaration, in that order."""
    for bom, encoding in _BOM_ENCODINGS.items():
        if content.startswith(bom):
            return encoding
    label = header_charset
    if not label and media_type.endswith(("html", "xml")):
        label = EncodingDetector.find_declared_encoding(
            content[:4096], "html" in media_type, search_entire_document=True
        )
    try:
        encoding = codecs.lookup(label or "").name
    except LookupError:
        return None
    return _WEB_ENCODINGS.get(encoding, encoding)


def _convert_to_markdown(html: str, url: str) -> str:
    page = BeautifulSoup(html, "html.parser")
    for element in page(["img", "svg", "template"]):
        element.replace_with(str(element.get("alt", "")))
    for anchor in page("a", href=True):
        with suppress(ValueError):
            anchor["href"] = urljoin(url, str(anchor["href"]))
    return MarkdownConverter(heading_style="atx", escape_underscores=False, escape_asterisks=False).convert_soup(page)
