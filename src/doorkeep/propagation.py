"""Limits the OpenTelemetry context that outgoing requests carry to the trace context."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import baggage, context


@contextmanager
def suppress_baggage() -> Iterator[None]:
    """Clear the application's baggage in the current context, so that no propagator or instrumentation can send it."""
    token = context.attach(baggage.clear())
    try:
        yield
    finally:
        context.detach(token)
