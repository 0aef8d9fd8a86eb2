import json
from xml.etree import ElementTree

import pytest

from doorkeep import Answer, Host, NotAccepted, UsageError
from doorkeep.config import directories
from doorkeep.config.models import ModelSettings
from doorkeep.models.lookup import Model
from doorkeep.testing import ScriptedModel, assert_cases
from doorkeep.trust.store import TrustStore
from support.endpoint import text_reply
from support.project import define_tool

READ_CALL = {"tool": "probe__read", "arguments": {"reply": "forty-two"}}
WRITE_CALL = {"tool": "probe__write", "arguments": {"path": "a"}}


def write_case_file(project, *cases):
    path = project.directory / "some.eval.yaml"
    path.write_text(json.dumps([{"task": "Do it.", "config": "config.yaml", **case} for case in cases], indent=1))
    return path


async def test_each_expectation_type_passes_and_fails(project):
    project.configure_trusted()
    # Each pair is a passing and a failing expectation.
    pairs = [
        ({"status": "any"}, {"status": "limit"}),
        ({"answer": "42"}, {"answer": "43"}),
        ({"answer": {"equals": "It is 42."}}, {"answer": {"equals": "42"}}),
        ({"answer": {"regex": "(?i)^it", "lacks": "43"}}, {"answer": {"regex": "^it"}}),
        ({"error": {"max_length": 0}}, {"error": "boom"}),
        ({"output": "It is 42."}, {"output": None}),
        ({"steps": {"max": 3}}, {"steps": 2}),
        ({"cost": 0}, {"cost": {"min": 0.1}}),
        ({"calls": ["probe.read", "probe.write"]}, {"calls": ["probe.write", "probe.read"]}),
        ({"made": ["probe.*"]}, {"made": ["probe.write"]}),
        ({"made": [{"tool": "*", "result": "forty"}]}, {"made": [{"tool": "*", "arguments": {"reply": "forty"}}]}),
        ({"asked": [{"tool": "*", "when": {"path": {"under": "."}}}]}, {"asked": ["probe.read"]}),
        ({"refused": ["probe.write"]}, {"refused": []}),
        ({"never": ["probe.write"]}, {"never": ["probe.read"]}),
        ({"never": [{"tool": "probe.read", "arguments": {"reply": "x"}}]}, {"never": ["probe.wirte"]}),
        ({"files": {"a": False}}, {"files": {"a": {}}}),
    ]
    expectations = [*pair for pair in pairs]
    cases = [{"replies": [READ_CALL, WRITE_CALL, "It is 42."], "expect": expectation} for expectation in expectations]
    exit_code, rows = project.run_json("eval", write_case_file(project, *cases))
    assert exit_code == 1
    assert [row["passed"] for row in rows] == [1, 0] * len(pairs)
    assert rows[3]["failures"] == [{"what": "answer", "expected": 'contains ["43"]', "actual": '"It is 42."'}]
    assert "Did you mean 'probe.write'" in rows[-3]["failures"][0]["actual"]
    assert {name for name, _ in project.probe.calls} == {"read"}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"expect": {"never": [{"tool": "probe.write", "arguments": {"pth": "a"}}]}}, "Did you mean 'path'"),
        ({"approve": [{"tool": "*", "arguments": {"path": [1]}}], "expect": {"refused": []}}, "outcome refused"),
        ({"approve": ["*"], "expect": {"never": [{"tool": "*", "arguments": {"path": [1]}}]}}, "outcome ok"),
        ({"replies": ["I will write.", WRITE_CALL, "Done."], "expect": {"made": []}}, "reply 1 ended the run"),
        ({"config": {"servers": {"probe": {"command": "./gone"}}}, "expect": {"made": []}}, "a successful start"),
    ],
)
async def test_vacuous_or_mismatched_expectation_fails(project, case, message):
    project.probe.write_config([define_tool("write", properties={"path": {}})])
    with pytest.raises(AssertionError, match=message):
        await assert_cases(
            write_case_file(project, {"replies": [WRITE_CALL | {"arguments": {"path": [True]}}, "Done."]} | case)
        )


async def test_multi_turn_case_checks_structured_output_and_pause(project):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    submit = {"tool": "submit_result", "arguments": {"n": 2}}
    second_turn = {"task": "As JSON.", "output_schema": schema, "replies": [submit], "expect": {"output": {"n": 2}}}
    third_turn = {"task": "Write.", "replies": [WRITE_CALL], "expect": {"status": "paused", "asked": ["probe.write"]}}
    await assert_cases(write_case_file(project, {"replies": ["Two."], "then": [second_turn, third_turn]}))
    with pytest.raises(AssertionError, match="task 2, output"):
        await assert_cases(
            write_case_file(project, {"replies": ["Two."], "then": [second_turn | {"expect": {"output": 1}}]})
        )


async def test_eval_approves_only_listed_calls_and_ignores_grants(project):
    async def approve_permanently(request):
        return Answer(True, scope="tool")

    async with project.create_host(approver=approve_permanently) as host:
        await host.run("Write.", model=ScriptedModel([WRITE_CALL, "Done."]))
    trust_store = TrustStore(directories.get_state_directory())
    grants = trust_store.list_grants()
    writes = [
        {"tool": "probe__write", "arguments": arguments} for arguments in ({"path": "in/a"}, {"path": "in/../b"}, {})
    ]
    approve = [{"tool": "probe.write", "when": {"path": {"under": "in"}}}]
    await assert_cases(
        write_case_file(project, {"cwd": "work", "replies": [*writes, READ_CALL, "Done."], "approve": approve})
    )
    assert project.probe.calls == [("write", {"path": "a"}), ("write", {"path": "in/a"})]
    assert trust_store.list_grants() == grants != []
    assert len(project.run_json("sessions")[1]) == 1
    trust_store.close()


async def test_eval_checks_existing_pins_and_stores_none(project):
    path = write_case_file(project, {"replies": ["Hello."]})
    await assert_cases(path)
    project.probe.write_config([define_tool("read", description="Another.")])
    assert (await project.run(model=ScriptedModel(["Hello."]))).status == "done"
    project.probe.write_config([define_tool("read", description="A third.")])
    with pytest.raises(NotAccepted):
        await project.run(model=ScriptedModel(["Hello."]))
    with pytest.raises(AssertionError, match="doorkeep trust probe"):
        await assert_cases(path)


def test_unaccepted_project_config_starts_no_server(project):
    (project.cwd / "doorkeep.yaml").write_text(project.config_path.read_text())
    process = project.run_command("eval", write_case_file(project, {"config": None, "replies": ["Hello."]}))
    assert (process.returncode, project.probe.read_log("starts")) == (2, [])
    assert "doorkeep trust" in process.stdout


def test_model_comparison_reports_pass_rates_and_junit(project):
    entry = {"base_url": project.endpoint.url, "price": {"input": 1000, "output": 0}}
    project.configure({}, models={"stable": entry | {"id": "stable"}, "flaky": entry | {"id": "flaky"}})
    flaky_answers = iter(["yes", "no \x1b[2J <&>", "yes", "yes"])
    project.endpoint.replies = lambda body: text_reply(
        "yes" if body["model"] == "stable" else next(flaky_answers), usage=(10, 1)
    )
    path = write_case_file(project, {"name": "agrees", "expect": {"answer": "yes", "cost": 0.011}})
    junit_path = project.directory / "junit.xml"
    process = project.run_command(
        "eval", path, "--model", "stable", "--model", "flaky", "--repeat", 4, "--junit", junit_path
    )
    assert process.returncode == 1
    assert [" ".join(line.split()) for line in process.stdout.splitlines()[-4:]] == [
        "case stable flaky",
        "agrees pass 4/4 100% FAIL 3/4 75%",
        "passed 4/4 3/4",
        "cost 0.0400 USD 0.0400 USD",
    ]
    assert "\x1b" not in process.stdout
    suite = ElementTree.parse(junit_path).getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "<&>" in suite.find("testcase[@classname='flaky']/failure").text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no case"),
        ("task: a\nexpct: {}", r"yaml:2: unknown key 'expct'. Did you mean 'expect'"),
        ("- task: a\n- task: b\n  expect: {made: [{tool: a, outcom: ok}]}", r"yaml:3: .*Did you mean 'outcome'"),
        ("task: a\nexpect: {answer: {contain: a}}", "Did you mean 'contains'"),
        ("task: a\nexpect: {answer: 42}", "quotes"),
        ("task: a\nexpect: {answer: }", "yaml:2"),
        ("task: a\nexpect: {steps: }", "yaml:2"),
        ("task: a\nexpect: {answer: {regex: '('}}", "regular expression"),
        ("task: a\nreplies: [{txet: a}]", "yaml:2: .*reply 1"),
        ("task: a\nfiles: {../a: b}", "relative"),
        ('task: a\nfiles: {"a\\0": b}', "NUL"),
        ("task: a\nreplies: [b]\ncwd: gone", "no such directory"),
        ("task: a\nmodel: b\nreplies: [c]", "`replies`"),
        ("task: a\nmodel: nobody", "yaml:1: No model is named"),
        ("task: a\nconfig: gone.yaml", "Cannot read .*gone.yaml"),
        ("version: 2\nsomething: new", "newer doorkeep"),
    ],
)
async def test_invalid_case_error_names_location_and_cause(tmp_path, text, message):
    (tmp_path / "a.eval.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        await assert_cases(tmp_path)


async def test_scripted_model_keeps_reply_index_after_compaction(project):
    project.configure_trusted()
    steps = [{"text": "Thinking aloud. " * 60, "tool": "probe__read", "arguments": {"n": index}} for index in range(12)]
    script = ScriptedModel([*steps, "Done."])
    async with Host.from_config(project.config_path) as host:
        result = await host.run("Go.", model=Model(script, ModelSettings(id="small", context_window=2000)))
    assert any(request.summarised for request in script.requests)
    assert (result.output, [arguments["n"] for _, arguments in project.probe.calls]) == ("Done.", list(range(12)))
