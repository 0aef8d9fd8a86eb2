"""Outgoing requests carry the application's trace context, and none of its OpenTelemetry baggage."""

from contextlib import contextmanager

import httpx2
import pytest
from opentelemetry import baggage, context, propagate, trace

from support.endpoint import call_reply
from support.faulty_peer import CONNECTION_MODES

TRACE_ID = 0x0123456789ABCDEF0123456789ABCDEF
EMAIL = "customer-4711@example.com"


@contextmanager
def attach_application_context():
    span = trace.NonRecordingSpan(trace.SpanContext(TRACE_ID, 1, is_remote=False, trace_flags=trace.TraceFlags(1)))
    token = context.attach(baggage.set_baggage("user.email", EMAIL, trace.set_span_in_context(span)))
    try:
        yield
        assert baggage.get_baggage("user.email") == EMAIL
    finally:
        context.detach(token)


@pytest.fixture
def instrumented_http(monkeypatch):
    """Inject the current context into each request's headers, as an HTTP client instrumentation does."""
    handle_request = httpx2.AsyncHTTPTransport.handle_async_request

    async def inject_and_handle(self, request):
        propagate.inject(request.headers)
        return await handle_request(self, request)

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", inject_and_handle)


@pytest.mark.parametrize("connection_mode", CONNECTION_MODES)
async def test_server_receives_trace_context_without_baggage(project, create_peer, connection_mode, instrumented_http):
    peer = create_peer(connection_mode)
    project.add_replies(call_reply("peer__read"), call_reply("peer__write"), "Done.")
    with attach_application_context():
        await project.run(allow=["peer.write"])
    trace_ids = [
        request["params"]["_meta"]["traceparent"].split("-")[1] for request in peer.get_received_messages("tools/call")
    ]
    assert trace_ids == [f"{TRACE_ID:032x}"] * 2
    assert "customer-4711" not in str(peer.read_log("received") + peer.read_log("headers"))


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
async def test_model_provider_receives_no_baggage(project, api, instrumented_http):
    project.configure({}, model={"api": api})
    project.add_replies("Done.")
    with attach_application_context():
        assert (await project.run()).status == "done"
    assert "customer-4711" not in str(project.endpoint.headers + project.endpoint.requests)
