"""Trace export. This module imports the OpenTelemetry SDK, which is in the `otel` extra."""

from collections.abc import Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult
lazy from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter


class WithoutContent(SpanExporter):
    """Removes servers' error messages from the MCP SDK's spans. Other spans are exported unchanged."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._exporter.export([_remove_error_content(span) for span in spans])

    def shutdown(self) -> None:
        self._exporter.shutdown()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._exporter.force_flush(timeout_millis)


def _remove_error_content(span: ReadableSpan) -> ReadableSpan:
    if not span.instrumentation_scope or span.instrumentation_scope.name != "mcp-python-sdk":
        return span
    field_names = ("name", "context", "parent", "resource", "attributes", "links", "kind", "start_time", "end_time")
    return ReadableSpan(
        **{name: getattr(span, name) for name in field_names},
        status=trace.Status(span.status.status_code),
        instrumentation_scope=span.instrumentation_scope,
    )


class _RunSampler(Sampler):
    """Drops spans outside a run. Otherwise each handshake and tool listing would be a separate trace."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def should_sample(
        self, parent_context: Context | None, trace_id: int, name: str, *args: Any, **kwargs: Any
    ) -> SamplingResult:
        parent = trace.get_current_span(parent_context).get_span_context()
        if name.startswith("invoke_agent") or parent.trace_flags.sampled:
            return self._sampler.should_sample(parent_context, trace_id, name, *args, **kwargs)
        return SamplingResult(Decision.DROP)

    def get_description(self) -> str:
        return f"RunsOnly{{{self._sampler.get_description()}}}"


def create_otlp_provider() -> TracerProvider:
    """Create a provider from the standard OTEL_* variables. It flushes pending spans at process exit."""
    resource = Resource.create({"service.name": "doorkeep"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.sampler = _RunSampler(provider.sampler)
    provider.add_span_processor(BatchSpanProcessor(WithoutContent(OTLPSpanExporter())))
    return provider
