import json

import pytest

from doorkeep import UsageError
from doorkeep.config.rules import Matcher
from doorkeep.trust.matchers import MATCHER_TYPES
from support.endpoint import call_reply, multi_call_reply
from support.project import define_tool
from support.screen import PseudoTerminal

MATCH = "match"
MISMATCH = "mismatch"
INDETERMINATE = "indeterminate"

CASES = {
    '{"equals": "main"}': {
        MATCH: ["main", ["main", "main"]],
        MISMATCH: ["mainline"],
        INDETERMINATE: ["MAIN", " main", "ma\u200bin", "%6dain", ["main", "dev"], "", [], None, 1, True, {"a": "main"}],
    },
    '{"equals": 1}': {MATCH: [1, 1.0], MISMATCH: [2], INDETERMINATE: [True, "1"]},
    '{"equals": false}': {MATCH: [False], MISMATCH: [True], INDETERMINATE: [0, "false", None]},
    '{"one_of": ["a", "b"]}': {MATCH: ["b", ["a", "b"]], MISMATCH: ["c", ["c", "d"]], INDETERMINATE: [["a", "c"]]},
    '{"min": 1, "max": 10}': {MATCH: [1, 10, 2.5], MISMATCH: [0, 11, 10**30], INDETERMINATE: ["5", True, float("nan")]},
    '{"matches": "OPS-*"}': {
        MATCH: ["OPS-1", "OPS-1/a"],
        MISMATCH: ["HR-1", "XOPS-1", "ls ../../a"],
        INDETERMINATE: [
            "ops-1",
            "OPS-1/../HR-1",
            "OPS-1/%252e%252e/HR-1",
            "OPS-1/.\t./HR-1",
            "OPS-1/..?a",
            "../a/OPS-1",
            7,
        ],
    },
    '{"matches": "rm *"}': {
        MATCH: ["rm a"],
        MISMATCH: ["ls ../../a"],
        INDETERMINATE: ["RM ../../a", "a b/../../c/rm a"],
    },
    '{"matches": "*/*"}': {MATCH: ["a/b"], MISMATCH: ["a"]},
    '{"matches": "*/../*"}': {MISMATCH: ["a", "a/b"], INDETERMINATE: ["a/../b", "a b/../c"]},
    '{"matches": "./in/*"}': {
        MATCH: ["./in/a"],
        MISMATCH: ["inner"],
        INDETERMINATE: ["in", "in/a", "a b/../../c/in/a"],
    },
    '{"under": "in"}': {
        MATCH: ["in", "in/a", "./out/../in/new/a", "link/a", "in/a%20b%20c", "in/1\u202fPM", "in/A$Inner", "in/$_a"],
        MISMATCH: ["out/a%20b", "inner/a", "in/../out", "/etc/passwd"],
        INDETERMINATE: [
            "in/outside_link/a",
            "IN/a",
            "~/a",
            "$HOME/a",
            "file:///a",
            "i*/a",
            "in\\a",
            "in/a\0",
            "/proc/self/cwd/in",
            1,
        ],
    },
    '{"under": "in/a/b"}': {MISMATCH: ["in/b", "i"], INDETERMINATE: [".", "..", "/", "in", "link/a", "IN"]},
    '{"under": "in/a", "matches": "*.txt"}': {
        MATCH: ["in/a/b.txt"],
        MISMATCH: ["in/a/b.md", "b.txt"],
        INDETERMINATE: ["in"],
    },
    '{"matches": "**/.env"}': {MATCH: ["a/.env"], MISMATCH: ["a.env"], INDETERMINATE: [".env"]},
    '{"under": "in/a b"}': {
        INDETERMINATE: ["in/a%20b/c", "in/a b/%2e%2e/c", "in/a b/..%252fc", "in/a b/$A", "in/a b/%TMP%"]
    },
    '{"host": "example.com"}': {
        MATCH: ["https://example.com", "https://example.com/?q=a b", "http://EXAMPLE.com.:80/a?b#c"],
        MISMATCH: ["https://example.com.other.example", "https://a.example.com", "https://other.example/example.com"],
        INDETERMINATE: [
            *("https://example.com:8443", "https://example.com@other.example", "https://other.example\\@example.com"),
            *("https://example.com/ https://other.example", "https://example.com other.example"),
            *("example.com", "ftp://example.com", "https://exa%6dple.com", "https://ｅxample.com", "//example.com"),
        ],
    },
    '{"host": "*.example.com"}': {
        MATCH: ["https://a.b.example.com"],
        MISMATCH: ["https://example.com", "http://aexample.com"],
    },
    '{"host": "127.0.0.1:81"}': {
        MATCH: ["http://127.0.0.1:81/"],
        MISMATCH: ["http://127.0.0.1/"],
        INDETERMINATE: ["http://127.1:81", "http://2130706433:81", "http://0x7f.0.0.1:81", "http://[::ffff:7f00:1]:81"],
    },
}


@pytest.mark.parametrize("matcher", CASES)
def test_allow_requires_match_and_deny_applies_unless_mismatch(get_decision, tmp_path, matcher):
    (tmp_path / "in").mkdir()
    (tmp_path / "link").symlink_to("in")
    (tmp_path / "in/outside_link").symlink_to(tmp_path.parent)
    when = {"x": json.loads(matcher)}
    for expected_result, values in CASES[matcher].items():
        for value in values:
            is_allowed = get_decision({"x": value}, {"allow": "write", "when": when}).verdict == "allow"
            is_denied = get_decision({"x": value}, {"allow": "*"}, {"deny": "write", "when": when}).verdict == "deny"
            assert (is_allowed, is_denied) == (expected_result == MATCH, expected_result != MISMATCH), value


def test_every_matcher_field_has_matcher_type():
    assert MATCHER_TYPES.keys() == Matcher.model_fields.keys()


def test_missing_argument_is_indeterminate_and_reported_in_reason(get_decision):
    decision = get_decision({}, {"ask": "write", "when": {"x": {"equals": "a"}}}, {"allow": "write"})
    assert decision.verdict == "ask" and "missing or ambiguous" in decision.reason


def test_argument_names_differing_in_case_are_matched_together(get_decision):
    arguments = {"repo": "mine", "Repo": "theirs"}
    assert get_decision(arguments, {"allow": "write", "when": {"repo": {"equals": "mine"}}}).verdict == "ask"
    assert get_decision(arguments, {"deny": "write", "when": {"repo": {"equals": "theirs"}}}).verdict == "deny"


def test_every_condition_of_rule_must_match(get_decision):
    when = {"a": {"equals": 1}, "b": {"equals": 2}}
    for verdict in ("allow", "deny"):
        assert get_decision({"a": 1, "b": 2}, {verdict: "write", "when": when}).verdict == verdict
        assert get_decision({"a": 1, "b": 3}, {verdict: "write", "when": when}).verdict == "ask"


def test_only_rejects_other_arguments(get_decision):
    rule = {"allow": "write", "only": ["a", "b"]}
    assert [get_decision(arguments, rule).verdict for arguments in ({"a": 1}, {"a": 1, "c": None})] == ["allow", "ask"]
    assert get_decision({"a": 1}, {"allow": "write", "only": []}).verdict == "ask"


def test_under_is_relative_to_server_directory(get_decision, tmp_path):
    rule = {"allow": "write", "when": {"path": {"under": "."}}}
    assert get_decision({"path": str(tmp_path / "sub/a")}, rule, cwd="sub").verdict == "allow"
    assert get_decision({"path": str(tmp_path / "a")}, rule, cwd="sub").verdict == "ask"


def test_ask_and_deny_rules_override_allow_flag(get_decision):
    assert get_decision({}, allow=["probe.wr*"]).reason == "--allow probe.wr*"
    assert get_decision({}, allow=["pro.*", "probe.read"]).verdict == "ask"
    assert [get_decision({}, {verdict: "write"}, allow=["*"]).verdict for verdict in ("ask", "deny")] == ["ask", "deny"]


def test_read_only_setting_marks_tools_of_trusted_server(get_decision):
    for name, verdict in (("get_page", "allow"), ("put_page", "ask")):
        assert get_decision({}, tool={"name": name}, trust="trusted", read_only=["get_*"]).verdict == verdict
    with pytest.raises(UsageError, match="trusted server"):
        get_decision({}, read_only=["get_*"])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"alow": "write"}, "Did you mean 'allow'"),
        ({"deny": "write", "wen": {}}, "Did you mean 'when'"),
        ({"deny": "write", "when": {"path": {"undr": "."}}}, "Did you mean 'under'"),
        ({"allow": "write", "deny": "read"}, "exactly one"),
        ({"allow": "write", "when": {"path": "a"}}, "has no matcher for"),
        ({"allow": "write", "when": {"path": {}}}, "needs a value"),
        ({"allow": "write", "when": {"path": {"under": ""}}}, "needs a value"),
        ({"allow": "write", "when": None}, "keys and values"),
        ({"allow": "write", "only": None}, "needs a list"),
        ({"deny": "write", "only": ["a"]}, "narrows an allow"),
        ({"deny": "write", "when": {"n": {"min": 9, "max": 1}}}, "two rules"),
        ({"deny": "write", "when": {"url": {"host": "https://a.example"}}}, "no scheme"),
        ({"deny": "write", "when": {"url": {"host": "[:::]"}}}, "address"),
    ],
)
def test_invalid_rule_is_rejected_at_load(project, rule, message):
    project.configure({"probe": project.probe.build_entry(rules=[rule])})
    with pytest.raises(UsageError, match=rf"config.yaml:\d+.*{message}"):
        project.create_host()


def test_under_is_rejected_for_remote_server(project):
    project.configure(
        {"server": {"url": project.endpoint.url, "rules": [{"allow": "*", "when": {"a": {"under": "."}}}]}}
    )
    with pytest.raises(UsageError, match="remote"):
        project.create_host()


async def test_unmatchable_allow_rule_emits_warning(project):
    project.probe.write_config([define_tool("write", properties={"path": {}})])
    rules = [{"allow": "wirte"}, {"allow": "write", "when": {"pth": {"under": "."}}, "only": ["paht"]}]
    project.configure({"probe": project.probe.build_entry(trust="trusted", read_only=["get_*"], rules=rules)})
    notices = []
    async with project.create_host() as host:
        await host.tools(lambda notice: notices.append(notice.text))
    expected = ["'wirte' matches no tool of probe. Did you mean 'write'?", "'pth'. Did you", "'paht'. Did", "'get_*'"]
    assert all(fragment in notice for fragment, notice in zip(expected, notices, strict=True))


async def test_always_denied_tool_is_neither_offered_nor_run(project, run_call):
    project.probe.write_config(
        [define_tool("read", read_only=True), *map(define_tool, ["write", "erase", "other", "check"])]
    )
    rules = [{"allow": "write", "when": {"n": {"max": 1}}}, {"allow": "erase"}, {"deny": "er*"}, {"ask": "check"}]
    project.configure({"probe": project.probe.build_entry(trust="trusted", default="deny", rules=rules)})
    async with project.create_host() as host:
        assert "the deny rule at" in (await run_call(host, tool="erase")).refused[0].reason
        assert project.get_offered_names() == ["probe__read", "probe__write", "probe__check"]
        assert "`default: deny`" in (await run_call(host, tool="other")).refused[0].reason
        assert "`default: deny`" in (await run_call(host, {"n": 2})).refused[0].reason
        assert (await run_call(host, tool="check")).status == "paused"
        assert (await host.call("probe.erase")).outcome == "refused"
        await run_call(host, {"n": 1})
        await run_call(host, tool="read")
    assert project.probe.calls == [("write", {"n": 1}), ("read", {})]


def test_explain_reports_file_and_line(project):
    rules = "\n      - allow: write\n      - deny: write\n        when: {n: {min: 5}}\n"
    entry = "".join(f"    {key}: {json.dumps(value)}\n" for key, value in project.probe.build_entry().items())
    project.config_path.write_text(f"servers:\n  probe:\n{entry}    rules:{rules}")
    process = project.run_command("explain", "probe.write", '{"n": 7}', "--config", project.config_path)
    assert process.stdout == f"deny: the deny rule at {project.config_path}:7\n"
    assert project.probe.calls == []


def test_decisions_are_identical_with_and_without_terminal(project):
    rules = [{"allow": "write", "when": {"n": {"max": 1}}}, {"deny": "write", "when": {"n": {"min": 9}}}]
    project.configure({"probe": project.probe.build_entry(rules=rules)})
    project.add_replies(*[multi_call_reply(*(call_reply("probe__write", {"n": n}) for n in (1, 9, 5))), "Done."] * 2)
    exit_code, result = project.run_json("run", "Go", "--config", project.config_path, "--on-ask", "deny")
    rule_reason, on_ask_reason = (call["reason"] for call in result["refused"])
    assert exit_code == 0 and rule_reason.startswith("the deny rule at") and "--on-ask deny" in on_ask_reason
    assert "user denied" not in str(project.get_tool_results())
    with PseudoTerminal("run", "Go", "--config", project.config_path, cwd=project.cwd) as terminal:
        terminal.wait_for_output(r"n: 5\n[^$]*\[q\]uit:")
        terminal.send_keys("n\n")
        assert terminal.wait_for_exit() == 0
    assert project.probe.calls == [("write", {"n": 1})] * 2
    assert project.get_tool_results(1)[:2] == project.get_tool_results(3)[:2]
