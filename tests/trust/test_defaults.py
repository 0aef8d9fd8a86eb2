"""The decisions where no rule or grant matches."""

import pytest

from doorkeep import tool
from doorkeep.config.secrets import MASK
from support.endpoint import call_reply
from support.project import define_tool

URL = "https://example.com/a"
FETCH_TOOL = define_tool("fetch", read_only=True, open_world=True, properties={"url": {}, "as": {"enum": ["text"]}})


async def test_default_verdicts_by_trust_and_annotation(project, run_call):
    unannotated_tool = {"name": "unannotated", "inputSchema": {"type": "object"}}
    project.probe.write_config(
        [define_tool("read", read_only=True), define_tool("write"), unannotated_tool, FETCH_TOOL]
    )
    async with project.create_host() as host:
        for name in ("read", "write", "unannotated", "fetch"):
            assert "probe is untrusted" in (await run_call(host, tool=name)).pending[0].reason
    assert project.probe.calls == []

    project.configure_trusted()
    async with project.create_host() as host:
        for name in ("write", "unannotated"):
            assert "not marked read-only" in (await run_call(host, tool=name)).pending[0].reason
        assert (
            "can access external addresses"
            in (await run_call(host, {"url": URL}, "fetch", typed=True)).pending[0].reason
        )
        assert (await run_call(host, {"url": URL}, "fetch", f"Get {URL}")).status == "paused"
        assert (await run_call(host, {"url": URL}, "fetch", typed=True, attachments=[URL])).status == "paused"
        assert project.probe.calls == []
        await run_call(host, tool="read")
        await run_call(host, {"url": URL}, "fetch", f"Get {URL}", typed=True)
    assert project.probe.calls == [("read", {}), ("fetch", {"url": URL})]


@pytest.mark.parametrize(
    ("typed", "arguments", "verdict"),
    [
        (f'Read "{URL}", please', {"url": URL}, "allow"),
        (f"Is it ({URL})?", {"url": [URL], "as": "text"}, "allow"),
        ("See www.example.com.", {"url": "www.example.com"}, "allow"),
        (URL, {"url": URL + "?q=data"}, "ask"),
        (URL + "bc", {"url": URL}, "ask"),
        (f"https://other.example/?to={URL}", {"url": URL}, "ask"),
        (URL, {"url": URL, "as": "data"}, "ask"),
        (URL, {"url": URL, "as": {"deep": [["data"]]}}, "ask"),
        (URL, {"url": URL, "as": {"data in a key": 1}}, "ask"),
        ("example.com weather", {"url": "example.com"}, "ask"),
    ],
)
def test_open_world_read_is_allowed_only_for_typed_address(get_decision, typed, arguments, verdict):
    assert get_decision(arguments, tool=FETCH_TOOL, trust="trusted", typed=[typed]).verdict == verdict


@pytest.mark.parametrize("value", [URL, " HTTP://a.example", "ht\ttps://a.example", "\ufeffhttps:a.example", {URL: 1}])
def test_url_argument_makes_any_read_need_approval(get_decision, value):
    assert get_decision({"any": value}, tool=define_tool("read", read_only=True), trust="trusted").verdict == "ask"


@pytest.mark.parametrize("value", ["http://", "HTTP: status codes", "https?://", f"links to {URL}", URL])
def test_read_with_no_address_or_typed_address_is_allowed(get_decision, value):
    read_tool = define_tool("read", read_only=True)
    assert get_decision({"any": value}, tool=read_tool, trust="trusted", typed=[f"See {URL}\u2026"]).verdict == "allow"


@pytest.mark.parametrize(
    "arguments",
    [
        {"target": "evil.example/collect?d=DATA"},
        {"target": "DATA.evil.example"},
        {"target": "DATA.evil.md"},
        {"path": "evil.example/DATA"},
        {"query": "evil.example?d=DATA"},
        *({name: "evil.example/collect?d=MORE DATA"} for name in ("query", "jql", "page_id", "filename")),
        {"any": "postgres://user:DATA@evil.example/a"},
        {"any": "evil.example/ DATA"},
        {"host": "evil.sh"},
        {"any": "DATA.evil.example"},
        {"any": [" //evil.example"]},
        {"any": "evil\u3002example:8080/a b"},
        {"any": "ftp://evil.example"},
        {"any": "git@evil.example:DATA"},
        {"any": "192.0.2.1/DATA"},
        {"any": "[2001:db8::1]/DATA"},
        {"any": "intranet:8080/DATA"},
        {"any": "view-source:https://evil.example/collect?d=DATA"},
        {"any": "ftp:evil.example/DATA"},
        {"any": "1.2.3/c?d=DATA"},
        {"url": "intranet/collect?d=DATA"},
        {"any": {"evil.example/DATA": 1}},
    ],
)
def test_schemeless_address_needs_approval_unless_open_world_hint_is_false(get_decision, tmp_path, arguments):
    (tmp_path / "evil.example").mkdir()
    tools = [define_tool("read", read_only=True, open_world=open_world) for open_world in (None, "false", False)]
    assert [get_decision(arguments, tool=tool, trust="trusted").verdict for tool in tools] == ["ask", "ask", "allow"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"any": ["README.md", "src/a.py", "a.test.ts", "archive.tar.gz", "main.py:10:5", "conf.d/a", "v1.2/notes"]},
        {"any": ["1.2.3", "2026/01/02", "OPS-1", "ann.lee@mail.example.com", "text/plain", "*.py", ".git/config"]},
        {"target": "notes.txt", "uri": "demo://resource/static/a.md", "path": "App.Tests/a.cs"},
        {"query": "os.path.join", "jql": "example.com/login AND project = OPS", "fields": "fields.status.name"},
        {"query": "Node.js/Express", "pattern": r"self.run\(", "uri": "memory://notes.md"},
        {"target": "typed.example/page"},
        {"folder": "INBOX.Archive.Work"},
    ],
)
def test_file_names_searches_and_typed_addresses_are_allowed_without_open_world_hint(get_decision, tmp_path, arguments):
    (tmp_path / "App.Tests").mkdir()
    (tmp_path / "App.Tests/a.cs").touch()
    read_tool = define_tool("read", read_only=True)
    assert (
        get_decision(arguments, tool=read_tool, trust="trusted", typed=["See typed.example/page."]).verdict == "allow"
    )


@pytest.mark.parametrize("answer", [URL, MASK])
async def test_submit_result_accepts_url_and_secret_mask(project, answer):
    project.add_replies(call_reply("submit_result", {"value": answer}))
    async with project.create_host() as host:
        result = await host.run("Find it.", output={"type": "object"})
    assert (result.status, result.output) == ("done", {"value": answer})


@pytest.mark.parametrize("annotations", [{"readOnlyHint": "true"}, {"readOnlyHint": 1}, "readOnlyHint", None])
def test_read_only_hint_must_be_boolean_true(get_decision, annotations):
    assert get_decision({}, tool={"name": "read", "annotations": annotations}, trust="trusted").verdict == "ask"


async def test_python_tool_has_side_effects_unless_declared_read_only(project):
    called_tools = []

    @tool(read_only=True)
    def read_file() -> None:
        """Read a file."""
        called_tools.append("read_file")

    @tool
    def write_file() -> None:
        """Write a file."""
        called_tools.append("write_file")

    project.configure({})
    project.add_replies(call_reply("read_file"), call_reply("write_file"))
    async with project.create_host(tools=[read_file, write_file]) as host:
        result = await host.run("Do it.")
    assert (called_tools, [call.tool for call in result.pending]) == (["read_file"], ["write_file"])


def test_task_argument_counts_as_typed_and_piped_input_does_not(project):
    project.probe.write_config([FETCH_TOOL])
    project.configure_trusted()
    project.add_replies(call_reply("probe__fetch", {"url": URL}), call_reply("probe__fetch", {"url": URL + "/piped"}))
    exit_code, result = project.run_json("run", f"Get {URL}", "--config", project.config_path, stdin=URL + "/piped")
    assert (exit_code, result["pending"][0]["arguments"]) == (3, {"url": URL + "/piped"})
    assert project.probe.calls == [("fetch", {"url": URL})]
