import json
import re
import sys

import pytest

from support.endpoint import call_reply, error_reply, stalled_reply
from support.project import define_tool

pytest_plugins = ["support.cli_runner"]


def run_doctor(cli_runner, project):
    result = cli_runner("doctor", "--json", "--config", project.config_path)
    return result.exit_code, {finding["subject"]: finding for finding in json.loads(result.stdout)}


def test_valid_setup_passes(cli_runner, project):
    project.configure({"probe": project.probe.build_entry(start="lazy")}, model={"context_window": 9000})
    project.add_replies(call_reply("ping"), call_reply("ping"))
    exit_code, findings = run_doctor(cli_runner, project)
    facts = findings["server probe"]["facts"]
    assert (exit_code, {finding["status"] for finding in findings.values()}) == (0, {"ok"})
    assert (facts["protocol"], facts["tools"], facts["trust"]) == ("2025-11-25", 2, "untrusted")
    assert facts["tokens"] > 0 and facts["start_seconds"] > 0
    stdout = cli_runner("doctor", "--config", project.config_path).stdout
    assert "untrusted, unconfined, protocol 2025-11-25, started in" in stdout and "calls tools" in stdout
    assert project.get_offered_names() == ["ping"] and not project.probe.calls


def test_each_failure_is_reported_with_remedy(cli_runner, project):
    crash_args = ["-c", "import sys; sys.exit('no database')"]
    servers = {
        "missing": {"command": "no-such-program", "required": True},
        "crashing": {"command": sys.executable, "args": crash_args},
        "probe": project.probe.build_entry(rules=[{"allow": "wirte"}]),
    }
    project.configure(servers, model={"api_key": "a-long-secret"})
    project.add_replies(error_reply(401, "a-long-secret is wrong"))
    result = cli_runner("doctor", "-v", "--config", project.config_path)
    assert result.exit_code == 1 and "[crashing] no database" in result.stderr and "a-long-secret" not in result.stdout
    for expected_text in (
        "Check the name and PATH",
        "| no database",
        "'wirte' matches no tool",
        "failed  model main",
        "chmod 600",
    ):
        assert expected_text in result.stdout


def test_missing_tool_call_small_window_and_failing_fallback_are_reported(cli_runner, project):
    fallback_model = {"base_url": project.endpoint.url, "id": "spare"}
    model = {"context_window": 20, "fallback": "spare"}
    project.configure(model=model, models={"spare": fallback_model})
    project.add_replies("Hello.", error_reply(404))
    exit_code, findings = run_doctor(cli_runner, project)
    tool_call_warning, window_warning = findings["model main"]["warnings"]
    assert (
        exit_code == 1
        and "did not call the test tool" in tool_call_warning
        and "of the context window" in window_warning
    )
    assert findings["model spare"]["status"] == "failed"


@pytest.mark.parametrize("rule", [{"deny": "wirte"}, {"deny": "*", "when": {"path": {"under": "/private/absent"}}}])
def test_ineffective_restriction_fails(cli_runner, project, rule):
    project.configure({"probe": project.probe.build_entry(rules=[rule])})
    result = cli_runner("doctor", "--config", project.config_path)
    assert result.exit_code != 0 and "optional: true" in result.stdout + result.stderr
    assert not re.search(r"^ok +server", result.stdout, re.MULTILINE)


def test_model_timeout_is_reported(cli_runner, project):
    project.configure({}, limits={"model_timeout": 0.1})
    project.add_replies(stalled_reply())
    exit_code, findings = run_doctor(cli_runner, project)
    assert exit_code == 1 and "model_timeout" in findings["model main"]["failures"][0]
    assert str(project.config_path) in findings["configuration"]["warnings"][0]


def test_changed_tool_exits_2(cli_runner, project):
    project.add_replies(call_reply("ping"), call_reply("ping"))
    run_doctor(cli_runner, project)
    project.probe.write_config([define_tool("read", description="Other.")])
    exit_code, findings = run_doctor(cli_runner, project)
    assert exit_code == 2 and "doorkeep trust probe" in findings["server probe"]["failures"][0]


def test_unaccepted_project_starts_and_contacts_nothing(cli_runner, project):
    project.config_path.rename(project.cwd / "doorkeep.yaml")
    result = cli_runner("doctor")
    assert result.exit_code == 2 and "doorkeep trust" in result.stderr
    assert not project.probe.read_log("starts") and not project.endpoint.connections
