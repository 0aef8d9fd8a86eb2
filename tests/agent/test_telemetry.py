"""Logs and traces. The receiver is a loopback server that decodes what the real OTLP exporter sends."""

import json
import logging
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from textwrap import dedent

import pytest

from support.endpoint import call_reply, error_reply, multi_call_reply, text_reply
from support.project import define_tool

MARKER = "zebra7"

# Its errors echo the request, and `parent` returns the received trace context.
SERVER = """
from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("peer")

@server.tool()
def parent(ctx: Context, text: str) -> str:
    return f"{text} {ctx.request_context.meta.get('traceparent')}"

@server.tool()
def fail(text: str) -> str:
    raise MCPError(-32602, text)

server.run()
"""


@pytest.fixture
def parse_received_spans(monkeypatch):
    service = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2", reason="the otel extra")
    batches = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            batches.extend(service.ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield batches
        server.shutdown()


def configure_marked_run(project):
    """The marker is in the prompt, the key, the model's text, names and ids, arguments, results and errors."""
    peer = {"command": sys.executable, "args": ["-c", SERVER], "env": {"TOKEN": f"{MARKER}-token"}}
    peer["rules"] = [{"allow": ["parent", "fail"]}]
    servers = {"peer": peer, "files": {"bundled": "files"}, "probe": project.probe.build_entry(trust="trusted")}
    project.configure(servers, model={"api_key": f"{MARKER}-key"}, system=MARKER)
    project.add_replies(
        error_reply(503, MARKER, {"Retry-After": "0"}),
        call_reply("peer__parent", {"text": MARKER}, id=f"{MARKER}_1", text=MARKER, thinking=MARKER, usage=(100, 7)),
        call_reply("peer__fail", {"text": MARKER}),
        multi_call_reply(
            (MARKER, {MARKER: 1}), ("files__read_file", {MARKER: MARKER}), ("files__read_file", {"path": MARKER})
        ),
        multi_call_reply(("probe__read", {"reply": MARKER}), ("probe__read", {"url": f"http://{MARKER}.invalid"})),
        error_reply(400, MARKER),
    )
    log = project.directory / "run.log"
    process = project.run_command(
        "run", MARKER, "--config", project.config_path, "--on-ask", "deny", "--events", "--log", log
    )
    assert process.returncode == 1 and process.stdout.count(MARKER) > 15
    return log.read_text()


def test_log_records_events_without_content(project):
    text = configure_marked_run(project)
    assert MARKER not in text
    lines = [json.loads(line) for line in text.splitlines()]
    finished = [line for line in lines if line["event"] == "tool_finished"]
    assert sorted((line.get("tool", "?"), line["outcome"], line.get("because")) for line in finished) == [
        ("?", "invalid", None),
        ("fail", "error", None),
        ("parent", "ok", None),
        ("read", "ok", None),
        ("read", "refused", "--on-ask deny"),
        ("read_file", "error", None),
        ("read_file", "invalid", None),
    ]
    by_event = {line["event"]: line for line in reversed(lines)}
    assert by_event["step_retried"]["error"] == "ModelError HTTP 503"
    assert (by_event["step_started"]["model"], by_event["step_finished"]["input_tokens"]) == ("test-model", 100)
    assert (by_event["tool_started"]["decision"], by_event["tool_started"]["because"]) == ("allow", "allow rule")
    assert (lines[-1]["status"], lines[-1]["error"], lines[-1]["steps"]) == ("failed", "ModelError HTTP 400", 4)


def test_collector_receives_one_connected_trace_without_content(project, parse_received_spans):
    configure_marked_run(project)
    assert MARKER.encode() not in b"".join(batch.SerializeToString() for batch in parse_received_spans)
    spans = [span for batch in parse_received_spans for scope in batch.scope_spans for span in scope.spans]
    by_id = {span.span_id: span for span in spans}
    [root] = [span for span in spans if span.parent_span_id not in by_id]
    assert (root.name, root.parent_span_id, len({span.trace_id for span in spans})) == ("invoke_agent doorkeep", b"", 1)
    children = [span for span in spans if span.parent_span_id == root.span_id]
    assert [span.name for span in children].count("chat test-model") == 6
    assert sum(span.name.startswith("execute_tool") for span in children) == 7
    tokens = [
        attribute.value.int_value
        for span in children
        for attribute in span.attributes
        if "usage.input" in attribute.key
    ]
    assert tokens[0] == 100

    _, trace_id, server_trace_context, _ = project.get_tool_results(2)[0].split(f"{MARKER} ")[1].split("-")
    assert trace_id == root.trace_id.hex()
    assert by_id[by_id[bytes.fromhex(server_trace_context)].parent_span_id].name == "execute_tool peer.parent"
    assert [span.status.code for span in spans if span.name == "MCP send tools/call fail"] == [2]


def run_in_subprocess(project, code):
    prelude = f"import asyncio, sys; from doorkeep import Host; host = Host.from_config({str(project.config_path)!r})\n"
    process = subprocess.run([sys.executable, "-c", prelude + dedent(code)], capture_output=True, text=True, timeout=90)
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)


def test_concurrent_and_interrupted_runs_stay_under_caller_spans(project):
    pytest.importorskip("opentelemetry.sdk", reason="the otel extra")
    project.configure_trusted(limits={"max_steps": 1})
    project.endpoint.replies = lambda body: multi_call_reply(("probe__read", {}), ("probe__read", {"sleep": 60}))
    code = """
        import anyio, json
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(export.SimpleSpanProcessor(exporter := InMemorySpanExporter()))

        async def one(name):
            with trace.get_tracer("app").start_as_current_span(name) as own:
                with anyio.CancelScope() as scope:
                    await host.run("Go.", on_event=lambda event: event.type == "tool_finished" and scope.cancel())
                assert trace.get_current_span() is own

        async def main():
            async with host:
                await asyncio.gather(one("a"), one("b"))

        asyncio.run(main())
        spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
        path = lambda span: [*(path(spans[span.parent.span_id]) if span.parent else []), span.name]
        tools = [span for span in spans.values() if span.name.startswith("execute_tool")]
        print(json.dumps(sorted([*path(span), span.attributes.get("error.type", "")] for span in tools)))
    """
    path = ["invoke_agent doorkeep", "execute_tool probe.read"]
    assert run_in_subprocess(project, code) == [[name, *path, end] for name in "ab" for end in ("", "interrupted")]


def test_library_configures_no_telemetry_and_imports_no_sdk(project, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", project.endpoint.url)
    project.configure_trusted()
    project.add_replies(call_reply("probe__read"), "Done.")
    code = """
        import json, logging
        async def main():
            async with host:
                return await host.run("Go.")
        print(json.dumps([asyncio.run(main()).status, "opentelemetry.sdk" in sys.modules, len(logging.root.handlers)]))
    """
    assert run_in_subprocess(project, code) == ["done", False, 0]


async def test_library_logs_through_logging_module(project, caplog):
    project.probe.write_config([define_tool("grant_access")])
    project.configure_trusted()
    project.add_replies(call_reply("probe__grant_access", {"text": MARKER}), text_reply(MARKER))
    with caplog.at_level(logging.INFO, "doorkeep"):
        async with project.create_host(limits={"max_steps": 1}) as host:
            result = await host.run(MARKER)
            await host.deny(result.session, result.pending[0].id, note=MARKER, by=MARKER)
    fields = [record.doorkeep for record in caplog.records if record.name == "doorkeep.run"]
    assert [(record["decision"], record["because"]) for record in fields if "decision" in record] == [
        ("ask", "not marked read-only"),
        ("deny", "user said no"),
    ]
    assert fields[-1]["error"] == "max_steps"
    assert MARKER not in caplog.text + str(fields)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
def test_full_disk_under_log_emits_one_warning(project):
    project.configure({})
    project.add_replies("Done.")
    process = project.run_command("run", "Go.", "--config", project.config_path, "--log", "/dev/full")
    assert (process.returncode, process.stderr.count("No space left")) == (0, 1)


def test_unwritable_log_fails_command_before_run(project):
    process = project.run_command("run", "Go.", "--config", project.config_path, "--log", Path("no", "such.log"))
    assert (process.returncode, project.endpoint.requests) == (2, [])
    assert "Cannot write the log" in process.stderr
