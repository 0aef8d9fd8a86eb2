from doorkeep.config.settings import load_settings
from doorkeep.diagnostics import run_diagnostics


async def test_findings_are_typed_and_nothing_is_printed(project, capsys):
    project.configure({"probe": project.probe.build_entry(start="lazy"), "missing": {"command": "no-such-program"}})
    project.add_replies("No tool call.")
    streamed_findings = []
    findings = await run_diagnostics(load_settings(project.config_path, project.cwd), streamed_findings.append)

    config_finding, probe_finding, missing_finding, model_finding = findings
    assert config_finding.paths == [project.config_path]
    assert (probe_finding.status, probe_finding.confinement, probe_finding.server.state) == ("ok", "unconfined", "up")
    assert [failure.code for failure in missing_finding.failures] == ["server_unavailable"]
    assert "no_tool_call" in [warning.code for warning in model_finding.warnings]
    assert streamed_findings == findings
    assert tuple(capsys.readouterr()) == ("", "")
