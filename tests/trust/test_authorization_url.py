"""A server's OAuth authorization URL is validated, and is never passed on a command line."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.project import wait_until
from support.screen import PseudoTerminal


class IssuerHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        base_url = f"http://127.0.0.1:{self.server.server_port}"
        metadata = {"resource": f"{base_url}/mcp", "authorization_servers": [base_url], "issuer": base_url}
        metadata |= {
            "authorization_endpoint": self.server.authorization_url.format(base_url),
            "token_endpoint": f"{base_url}/token",
        }
        metadata |= {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
        body = json.dumps(metadata).encode()
        self.send_response(200 if "well-known" in self.path else 401)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("authorization_url", ["file:///login", "javascript:login()", "{}/login;$(true)`true`"])
def test_authorization_url_is_not_passed_to_browser_command(project, authorization_url):
    browser = project.directory / "browser"
    argv_log = project.directory / "browser-argv"
    browser.write_text(f'#!/bin/sh\necho "$@" > {argv_log}\n')
    browser.chmod(0o700)
    with ThreadingHTTPServer(("127.0.0.1", 0), IssuerHandler) as issuer:
        issuer.authorization_url = authorization_url
        threading.Thread(target=issuer.serve_forever, args=(0.01,), daemon=True).start()
        project.configure(
            {"remote": {"url": f"http://127.0.0.1:{issuer.server_port}/mcp", "oauth": {"client_id": "id"}}}
        )
        argv = ["servers", "login", "remote", "--no-keychain", "--config", project.config_path]
        with PseudoTerminal(*argv, cwd=project.cwd, env={"BROWSER": str(browser)}) as terminal:
            if authorization_url.startswith("{}"):
                terminal.wait_for_output("Log in at")
                browser_arguments = wait_until(lambda: argv_log.exists() and argv_log.read_text())
                assert browser_arguments.startswith("http://") and "true" not in browser_arguments
            else:
                assert terminal.wait_for_exit() != 0 and "http or https" in terminal.text and not argv_log.exists()
        issuer.shutdown()
