"""Runs doorkeep as the conformance suite's client, without access to the scenario's name.

It configures the server, calls every tool, and logs in whenever an error message tells the user to.
"""

import httpx2

from doorkeep import Host
from doorkeep.config.settings import load_settings
from doorkeep.deadline import Deadline
from doorkeep.errors import ServerError
from doorkeep.invocation import Invocation
from doorkeep.tools.mcp.oauth import OAuthLogin

SERVER_NAME = "suite"
CLIENT_METADATA_URL = "https://conformance-test.local/client-metadata.json"  # Only compared, never fetched.
SAMPLE_VALUES = {"string": "text", "number": 1, "integer": 1, "boolean": True, "array": [], "object": {}}


async def open_url(url):
    async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser:
        await browser.get(url)


async def accept_defaults(elicitation):
    return {}


def build_sample_arguments(tool):
    schema = tool.definition.get("inputSchema", {})
    fields = schema.get("properties", {})
    return {key: SAMPLE_VALUES[fields[key]["type"]] for key in schema.get("required", ())}


async def call_tools(settings, scenario_calls):
    async with Host(settings, elicitor=accept_defaults, save=False) as host:
        tools = await host.tools()
        # One scenario call violates its tool's schema with a null, to verify that no header is derived from it. The
        # gate would reject that call, and omitting the null would verify nothing, so these calls use the connection.
        for call in scenario_calls:
            client = await host._servers.connections[SERVER_NAME].ensure_connected()
            output = await client.call_tool(call["name"], Invocation(call["arguments"], Deadline(30)))
            if output.is_error:
                raise ServerError(output.text)
        if scenario_calls:
            return
        for tool in tools:
            result = await host.call(tool.label, build_sample_arguments(tool))
            if result.outcome != "ok":
                raise ServerError(result.text)


async def run_scenario(url, context):
    oauth = {key: context[key] for key in ("client_id", "client_secret", "issuer") if key in context}
    entry = {"url": url, "required": True, "oauth": oauth | {"client_metadata_url": CLIENT_METADATA_URL}}
    settings = load_settings({"servers": {SERVER_NAME: entry}})
    while True:  # The loop is unbounded, to verify that doorkeep stops requesting a login.
        try:
            return await call_tools(settings, context.get("toolCalls", ()))
        except ServerError as error:
            if f"doorkeep servers login {SERVER_NAME}" not in str(error):
                raise
        await OAuthLogin(SERVER_NAME, settings.servers[SERVER_NAME], settings.secrets).log_in(open_url, keychain=False)
