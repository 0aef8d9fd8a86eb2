"""A `deny` or `ask` rule either restricts the intended calls, or prevents the host from starting."""

import json
import tracemalloc

import pytest

from doorkeep import Host, UsageError
from doorkeep.calls import Tool
from support.decisions import decide_call
from support.endpoint import call_reply
from support.project import define_tool


def build_deny_rule(name, **matcher):
    return {"deny": "*", "when": {name: matcher}}


@pytest.fixture
def create_host(project):
    """A host with the bundled `files` server, in a directory that contains private/a.txt and public/a.txt."""
    for name in ("private", "public"):
        (project.cwd / name).mkdir()
        (project.cwd / name / "a.txt").write_text(f"{name} text")

    def create_host(*rules):
        project.configure({"files": {"bundled": "files", "rules": rules}})
        return project.create_host()

    return create_host


async def get_verdict(host, tool, **arguments):
    return (await host.explain(tool, arguments)).verdict


@pytest.mark.parametrize("under", ["private/**", "private/*", "private/**/*", "private\u00a0", " ./private/\u200b"])
async def test_under_accepts_tree_glob_and_padding(create_host, under):
    async with create_host(build_deny_rule("path", under=under)) as host:
        assert (await host.call("files.read_file", {"path": "private/a.txt"})).outcome == "refused"
        assert (await host.call("files.read_file", {"path": "public/a.txt"})).outcome == "ok"


@pytest.mark.parametrize("verdict", ["deny", "ask"])
@pytest.mark.parametrize(
    "glob",
    ["files.read_file", "files__read_file", "mcp__files__read_file", "files.*", "find_files, read_file\u00a0"],
)
async def test_qualified_and_comma_separated_tool_names_restrict(create_host, verdict, glob):
    async with create_host({verdict: glob}) as host:
        assert await get_verdict(host, "files.read_file", path="public/a.txt") == verdict
        assert await get_verdict(host, "files.list_files") == (verdict if "*" in glob else "allow")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"deny": "raed_file"}, "Did you mean 'read_file'.*optional: true"),
        ({"ask": ["*", "git.read_file"]}, "'git.read_file' matches no tool"),
        (build_deny_rule("path", under="privat"), "does not exist.*optional: true"),
        (build_deny_rule("path", under="/private"), "Write 'private'"),
        (build_deny_rule("path", under="private, secrets") | {"optional": True}, "one rule per directory"),
        (build_deny_rule("path", under="**/private") | {"optional": True}, "one rule per directory"),
        (build_deny_rule("path", matches="private"), "none of its contents. Use `under`"),
        (build_deny_rule("path", matches="private/"), "none of its contents. Use `under`"),
        (build_deny_rule("path", matches="/public/*"), r"Write 'public/\*'"),
        (build_deny_rule("path", matches="private/*,secrets/*"), "one glob"),
        (build_deny_rule("path", equals="a.txt, b.txt"), r"one_of: \[a.txt, b.txt\]"),
        (build_deny_rule("path", equals="private/*"), "Use `matches`"),
        (build_deny_rule("path", equals="a", matches="b*"), "no value satisfies equals and matches"),
        *(
            (build_deny_rule("path", matches=glob), "one glob")
            for glob in (r".*\.env", "^a", "*.{a,b}", "*.a, *.b", "a|b")
        ),
    ],
)
async def test_ineffective_restriction_stops_run(create_host, project, rule, message):
    with pytest.raises(UsageError, match=rf"config.yaml:\d+: .*{message}"):
        async with create_host(rule) as host:
            await host.run("Read it.")
    assert project.endpoint.requests == []


@pytest.mark.parametrize("schema", [{"enum": ["add", "remove"]}, {"anyOf": [{"$ref": "#/$defs/A"}, {"type": "null"}]}])
async def test_restriction_on_value_outside_enum_is_rejected(project, schema):
    definitions = {"$defs": {"A": {"enum": ["add", "remove"]}}}
    project.probe.write_config([define_tool("write", properties={"action": schema}, **definitions)])
    project.configure(
        {"probe": project.probe.build_entry(rules=[build_deny_rule("action", one_of=["remove", "delete"])])}
    )
    with pytest.raises(UsageError, match=r"""\{"equals": "delete"\} matches no value of 'action'"""):
        async with project.create_host() as host:
            await host.tools()


async def test_optional_rule_applies_once_directory_exists(create_host, project):
    rules = [{"deny": "absent_tool"}, build_deny_rule("path", under="later")]
    notices = []
    async with create_host(*(rule | {"optional": True} for rule in rules)) as host:
        await host.tools(notices.append)
        (project.cwd / "later").mkdir()
        assert await get_verdict(host, "files.list_files", path="later") == "deny"
    assert notices == []


@pytest.mark.parametrize(("tool", "arguments"), [("search_files", {"regex": "text"}), ("find_files", {"glob": "*"})])
async def test_search_from_parent_directory_is_denied(create_host, tool, arguments):
    async with create_host(build_deny_rule("path", under="private")) as host:
        assert (await host.call(f"files.{tool}", arguments | {"path": "."})).outcome == "refused"
        assert "a.txt" in (await host.call(f"files.{tool}", arguments | {"path": "public"})).text


@pytest.mark.parametrize("glob", ["docs/private/*", "./docs/private/**", "{cwd}/docs/private/*.txt"])
def test_matches_restricts_ancestors_of_its_directory(get_decision, tmp_path, glob):
    rules = build_deny_rule("path", matches=glob.format(cwd=tmp_path)), {"allow": "*"}
    for path in (".", "./", "docs", "docs/private", str(tmp_path), str(tmp_path.parent), "/"):
        assert get_decision({"path": path}, *rules).verdict == "deny", path
    for path in ("doc", "docs/public", ".gitignore", f"{tmp_path}/src"):
        assert get_decision({"path": path}, *rules).verdict == "allow", path


def test_matches_restricts_absolute_and_relative_paths(get_decision, tmp_path):
    assert (
        get_decision({"path": f"{tmp_path}/private/a"}, build_deny_rule("path", matches="private/*")).verdict == "deny"
    )
    assert (
        get_decision({"path": "private/a"}, build_deny_rule("path", matches=f"{tmp_path}/private/*")).verdict == "deny"
    )


def test_undeclared_argument_neither_bypasses_deny_nor_satisfies_allow(get_decision):
    tool = define_tool("write", properties={"paths": {}})
    arguments = {"paths": ["private/a"], "path": "public/a"}
    assert get_decision(arguments, build_deny_rule("path", under="private"), tool=tool).verdict == "deny"
    assert get_decision(arguments, {"allow": "*", "when": {"path": {"under": "public"}}}, tool=tool).verdict == "ask"


@pytest.mark.parametrize(("glob", "should_start"), [("git_reset", True), ("wirte", False)])
async def test_inherited_rule_may_name_tool_of_another_server(project, home, glob, should_start):
    async def accept_review(review):
        return True

    user_entry = {"command": "another-program", "rules": [{"deny": [glob, "probe.read"]}]}
    (home / "doorkeep.yaml").write_text(json.dumps({"servers": {"probe": user_entry}}))
    project.config_path.rename(project.cwd / "doorkeep.yaml")
    async with Host.from_config(cwd=project.cwd, reviewer=accept_review) as host:
        if should_start:
            assert await get_verdict(host, "probe.read") == "deny"
        else:
            with pytest.raises(UsageError, match="Did you mean 'write'"):
                await host.tools()


@pytest.mark.parametrize("is_renamed", [False, True])
async def test_restricted_tool_may_be_removed_mid_run_but_not_renamed(project, is_renamed):
    project.configure({"probe": project.probe.build_entry(pins=False, rules=[{"allow": "*"}, {"deny": "write"}])})
    project.add_replies(call_reply("probe__read", {"announce": True}), call_reply("probe__write_v2"), "Done.")
    async with project.create_host() as host:
        await host.tools()
        renamed_tools = [define_tool("write_v2")] if is_renamed else []
        project.probe.write_config([define_tool("read", read_only=True), *renamed_tools])
        if is_renamed:
            with pytest.raises(UsageError, match="'write' matches no tool"):
                await host.run("Do it.")
        else:
            assert (await host.run("Do it.")).status == "done"
    assert [name for name, _ in project.probe.calls] == ["read"]


def test_rule_memory_does_not_grow_with_tool_count(tmp_path):
    rules = [build_deny_rule("path", equals=f"value-{index}") for index in range(200)]
    host = Host.from_config({"servers": {"probe": {"command": "never-started", "rules": rules}}}, cwd=tmp_path)
    policy = host._registry.policies["probe"]
    decide_call(policy, Tool("probe", "first", {}), {"path": "a"})
    tracemalloc.start()
    try:
        for index in range(100):
            assert decide_call(policy, Tool("probe", f"tool{index}", {}), {"path": "value-7"}).verdict == "deny"
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert allocated_bytes < 1_000_000
