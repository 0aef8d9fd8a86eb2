"""`doorkeep doctor`."""

import click

from doorkeep.cli.options import config_option, json_option, verbose_option
from doorkeep.cli.ui.output import print_json
from doorkeep.text import escape_controls, to_single_line
lazy from doorkeep.cli.run_driver import build_host_options
lazy from doorkeep.cli.signals import run_interruptibly
lazy from doorkeep.cli.ui.formatting import style_text
lazy from doorkeep.cli.ui.terminal import Terminal
lazy from doorkeep.config import directories
lazy from doorkeep.config.settings import load_settings
lazy from doorkeep.diagnostics import ConfigFinding, Finding, ModelFinding, ServerFinding, run_diagnostics

_STATUS_COLORS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command("doctor")
@config_option
@click.option("--model", help="Check this model, not the configured one.")
@json_option
@verbose_option
def check_setup(config: str | None, model: str | None, as_json: bool, verbose: bool) -> int:
    """Check the configuration, each server and the model, and print a remedy for each failure.

    The model is sent one small request.
    """
    settings = load_settings(config)  # `settings.notes` are reported as findings, not printed as warnings.
    options = build_host_options(Terminal.detect_terminal(), verbose=verbose)
    options["model"] = model or None
    on_finding = None if as_json else _print_finding
    findings = run_interruptibly(lambda: run_diagnostics(settings, on_finding, **options))
    if as_json:
        print_json([_encode_finding(finding) for finding in findings])
    if any(isinstance(finding, ServerFinding) and finding.server.changes for finding in findings):
        return 2
    return 1 if any(finding.failures for finding in findings) else 0


def _print_finding(finding: Finding) -> None:
    status = style_text(f"{finding.status:8}", _STATUS_COLORS[finding.status])
    subject, summary = _describe_finding(finding)
    click.echo(status + to_single_line(f"{subject}: {summary}" if summary else subject))
    for diagnostic in [*finding.failures, *finding.warnings]:
        for line in diagnostic.message.splitlines():
            click.echo(f"          {escape_controls(line)}")


def _encode_finding(finding: Finding) -> dict[str, object]:
    subject, summary = _describe_finding(finding)
    return {
        "status": finding.status,
        "subject": subject,
        "summary": summary,
        "failures": [failure.message for failure in finding.failures],
        "warnings": [warning.message for warning in finding.warnings],
        "facts": _encode_server_facts(finding) if isinstance(finding, ServerFinding) else {},
    }


def _encode_server_facts(finding: ServerFinding) -> dict[str, object]:
    server = finding.server
    return {
        "server": server.name,
        "trust": _format_trust(finding),
        "protocol": server.protocol_version,
        "start_seconds": server.start_seconds,
        "tools": server.offered_tool_count,
        "tokens": server.offered_token_count,
    }


def _describe_finding(finding: Finding) -> tuple[str, str]:
    """Return the subject and the summary of `finding`."""
    if isinstance(finding, ConfigFinding):
        return "configuration", _summarize_config(finding)
    if isinstance(finding, ServerFinding):
        return f"server {finding.server.name}", _summarize_server(finding)
    assert isinstance(finding, ModelFinding)
    subject = "model" if finding.name is None else f"model {finding.name}"
    return subject, _summarize_model(finding)


def _summarize_config(finding: ConfigFinding) -> str:
    if not finding.paths:
        return f"none yet; `doorkeep init` writes {directories.get_user_config_path()}"
    return ", ".join(map(str, finding.paths))


def _summarize_server(finding: ServerFinding) -> str:
    server = finding.server
    details = [_format_trust(finding), finding.confinement]
    if server.state == "up":
        details += [
            f"protocol {server.protocol_version}",
            f"started in {server.start_seconds:.1f} s",
            f"{server.offered_tool_count} tools",
            f"about {server.offered_token_count:,} tokens a request",
        ]
    return ", ".join(details)


def _summarize_model(finding: ModelFinding) -> str:
    if not finding.settings:
        return ""
    details = [f"{finding.settings.provider} {finding.settings.id}".rstrip()]
    if finding.settings.provider == "local":
        details.append("not started")
    if finding.response_seconds is not None:
        details.append(f"answered in {finding.response_seconds:.1f} s")
    if finding.calls_tools:
        details.append("calls tools")
    if finding.context_window:
        details.append(f"window of {finding.context_window:,} tokens")
    return ", ".join(details)


def _format_trust(finding: ServerFinding) -> str:
    return "trusted" if finding.server.is_trusted else "untrusted"
