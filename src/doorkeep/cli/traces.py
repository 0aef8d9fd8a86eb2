"""Exports traces according to the standard OTEL_* variables. The library only creates the spans."""

import os

lazy from opentelemetry.trace import set_tracer_provider

from doorkeep.cli.ui.output import print_warning
lazy from doorkeep.otel import create_otlp_provider


def configure_trace_export() -> None:
    """Other programs read the same variables, so an unsupported value is a warning and not an error."""
    default_exporter = "otlp" if _get_exporter_setting("ENDPOINT") else "none"
    exporters = os.environ.get("OTEL_TRACES_EXPORTER") or default_exporter
    if "otlp" not in exporters or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return
    if _get_exporter_setting("PROTOCOL") not in (None, "http/protobuf"):
        print_warning(
            "No traces are sent: set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, and the collector's HTTP port."
        )
        return
    try:
        set_tracer_provider(create_otlp_provider())
    except ImportError:
        print_warning('No traces are sent: the `otel` extra is required. In a clone, run: pip install ".[otel]"')
    except ValueError as error:
        print_warning(f"No traces are sent: an OTEL_* variable is invalid: {error}")


def _get_exporter_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
