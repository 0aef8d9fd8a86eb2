"""DNS is mocked: each host name resolves to the loopback address, except unknown.test, which fails."""

import gzip
import shutil
import socket
import ssl
import subprocess
import sys
from importlib.machinery import ModuleSpec

import pytest

from doorkeep_servers import web as web_module
from doorkeep_servers.web import is_public_address


@pytest.fixture(autouse=True)
def dns_queries(monkeypatch):
    async def resolve_host(host):
        queried_hosts.append(host)
        if host == "unknown.test":
            raise socket.gaierror("Name or service not known")
        return ["127.0.0.1"]

    queried_hosts = []
    monkeypatch.setattr(web_module, "resolve_host", resolve_host)
    monkeypatch.setattr(web_module, "find_spec", lambda name: ModuleSpec(name, None))  # Only HTML needs the extra.
    return queried_hosts


@pytest.fixture
def web(create_server):
    return create_server("web", allow_private=True)


def test_public_address_classification():
    private_addresses = (
        "127.0.0.2 0.0.0.0 10.1.2.3 172.16.0.9 192.168.1.9 169.254.3.4 100.64.0.9 224.0.0.9 :: ::1 fe80::9%lo"
    )
    special_ipv6_addresses = (
        "fc00::9 fec0::9 ff0e::9 ::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::10.1.2.3 2002:7f00:1:: 2001::9"
    )
    assert not list(filter(is_public_address, f"{private_addresses} {special_ipv6_addresses}".split()))
    assert all(map(is_public_address, ["93.184.1.2", "2a00:1::9", "::ffff:93.184.1.2", "64:ff9b::93.184.1.2"]))


async def test_private_address_is_rejected_before_request(create_server, http_server):
    for url in (http_server.url, f"http://intranet.test:{http_server.server_port}/"):
        assert "allow_private" in await create_server("web").call_failing_tool("fetch", url=url)
    assert not http_server.requests


async def test_redirect_target_is_validated(create_server, http_server, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(web_module, "is_public_address", lambda address: next(verdicts))
    http_server.pages["/go"] = (302, {"Location": f"http://intranet.test:{http_server.server_port}/"}, b"")
    assert "intranet.test is not a public" in await create_server("web").call_failing_tool(
        "fetch", url=f"{http_server.url}/go"
    )
    assert [path for _, path in http_server.requests] == ["/go"]


async def test_fetch_uses_validated_address_and_ignores_proxy(web, http_server, dns_queries, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", http_server.url)
    assert await web.call_tool("fetch", url=f"http://docs.test:{http_server.server_port}/") == "hello"
    assert dns_queries == ["docs.test"]
    assert http_server.requests == [(f"docs.test:{http_server.server_port}", "/")]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("openssl"), reason="needs openssl and SSL_CERT_FILE")
async def test_certificate_must_match_host_name(web, http_server, tmp_path, monkeypatch):
    openssl_command = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=docs.test -addext"
    subprocess.run(
        [*openssl_command.split(), "subjectAltName=DNS:docs.test"], cwd=tmp_path, check=True, capture_output=True
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    http_server.socket = tls_context.wrap_socket(http_server.socket, server_side=True)
    assert await web.call_tool("fetch", url=f"https://docs.test:{http_server.server_port}/") == "hello"
    assert "mismatch" in await web.call_failing_tool("fetch", url=f"https://other.test:{http_server.server_port}/")


async def test_html_converts_to_markdown_with_absolute_links(web, http_server):
    pytest.importorskip("markdownify")
    html = "<style>p{}</style><h1>Café</h1><script>x()</script><p><a href='b'>my_link</a> <img alt=logo src=data:,x>"
    http_server.pages["/go"] = (301, {"Location": "/docs/a"}, b"")
    http_server.pages["/docs/a"] = (200, {"Content-Type": "text/html; charset=latin-1"}, html.encode("latin-1"))
    assert (
        await web.call_tool("fetch", url=f"{http_server.url}/go")
        == f"# Café\n\n[my_link]({http_server.url}/docs/b) logo"
    )


async def test_large_response_is_paginated_and_truncated(web, http_server):
    http_server.pages["/"] = (200, {"Content-Encoding": "gzip"}, gzip.compress(b"x" * 10_000_000))
    assert (
        await web.call_tool("fetch", url=http_server.url)
        == "x" * 16_000 + "\n[More follows: call fetch with start=16000.]"
    )
    assert (
        await web.call_tool("fetch", url=http_server.url, start=2_999_999)
        == "x\n[The page is truncated at 3,000,000 bytes.]"
    )
    assert "smaller start" in await web.call_failing_tool("fetch", url=http_server.url, start=4_000_000)


async def test_fetch_errors_include_cause(web, http_server):
    http_server.pages["/loop"] = (302, {"Location": "/loop"}, b"")
    http_server.pages["/file"] = (302, {"Location": "file:///nothing"}, b"")
    http_server.pages["/png"] = (200, {"Content-Type": "image/png"}, b"x")
    for path, cause in {"/loop": "redirects", "/file": "Only http(s)", "/png": "image/png", "/none": "404"}.items():
        assert cause in await web.call_failing_tool("fetch", url=http_server.url + path)
    assert "not known" in await web.call_failing_tool("fetch", url="http://unknown.test/")
    assert "Invalid" in await web.call_failing_tool("fetch", url="http://a.test:port/")


async def test_unresponsive_server_times_out(web, monkeypatch):
    monkeypatch.setattr(web_module, "FETCH_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_listener:
        assert "timed out after" in await web.call_failing_tool(
            "fetch", url=f"http://127.0.0.1:{unresponsive_listener.getsockname()[1]}/"
        )


async def test_fetch_is_read_only_and_open_world(web):
    annotations = (await web.list_tools())["fetch"].annotations
    assert annotations.read_only_hint and annotations.open_world_hint


async def test_missing_extra_error_includes_install_command(web, monkeypatch):
    monkeypatch.setattr(web_module, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r'pip install "\.\[web\]"'):
        await web.list_tools()


@pytest.mark.parametrize(
    ("content_type", "body", "expected"),
    [
        ("text/html", "<meta charset=Shift_JIS><p>日本語①".encode("cp932"), "日本語①"),
        ("text/html; charset=iso-8859-1", "<p>5 €".encode("cp1252"), "5 €"),
        ("text/xml", '<?xml version="1.0" encoding="windows-1252"?><a>café</a>'.encode("cp1252"), "<a>café</a>"),
        ("text/plain", "café".encode("utf-16"), "café"),
    ],
)
async def test_declared_encoding_is_used(web, http_server, content_type, body, expected):
    pytest.importorskip("markdownify")
    http_server.pages["/"] = (200, {"Content-Type": content_type}, body)
    assert (await web.call_tool("fetch", url=http_server.url)).endswith(expected)


async def test_decoding_errors_are_reported(web, http_server, monkeypatch):
    http_server.pages["/undeclared"] = (200, {}, "café".encode("cp1252"))
    assert "not UTF-8" in await web.call_failing_tool("fetch", url=f"{http_server.url}/undeclared")
    http_server.pages["/invalid"] = (200, {"Content-Type": "text/plain; charset=utf-8"}, b"caf\xe9")
    assert (await web.call_tool("fetch", url=f"{http_server.url}/invalid")).startswith("[The page is not valid utf-8")
    monkeypatch.setattr(web_module, "MAX_BODY_BYTES", 4)
    http_server.pages["/cut"] = (200, {}, "café".encode())
    assert (await web.call_tool("fetch", url=f"{http_server.url}/cut")).startswith("caf")
