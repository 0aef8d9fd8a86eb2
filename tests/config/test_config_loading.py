"""Discovery, merging and variable expansion of configuration files, and the errors for invalid files."""

import json
import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from doorkeep.config import directories
from doorkeep.config.reading import read_document
from doorkeep.config.schema import Config
from doorkeep.config.settings import load_settings
from doorkeep.config.validation import _find_section_types
from doorkeep.errors import UsageError


@pytest.fixture
def load_config(tmp_path):
    def load_config(text, name="named.yaml", dotenv=None):
        config_path = tmp_path / "settings" / name
        config_path.parent.mkdir(exist_ok=True)
        config_path.write_bytes(text if isinstance(text, bytes) else text.encode())
        if dotenv:
            config_path.with_name(".env").write_bytes(dotenv.encode())
        return load_settings(config_path, tmp_path)

    return load_config


def test_default_config_has_bundled_files_server(tmp_path):
    [(name, server)] = load_settings(cwd=tmp_path).servers.items()
    assert (name, server.bundled, server.root, server.is_trusted) == ("files", "files", ".", True)


def test_doorkeep_home_sets_config_and_state_paths(home, tmp_path, monkeypatch):
    assert directories.get_user_config_path() == home / "doorkeep.yaml"
    assert directories.get_state_directory() == home / "state"
    monkeypatch.delenv("DOORKEEP_HOME")
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    assert directories.get_user_config_path().is_relative_to(tmp_path)
    assert directories.get_state_directory().is_relative_to(tmp_path)


def test_project_config_replaces_entries_and_inherits_only_deny_and_ask_rules(home, tmp_path):
    (home / "doorkeep.yaml").write_text("""
system: mine
limits: {max_steps: 7, tool_timeout: 9}
models: {main: {base_url: "http://user.example", id: a, api_key: users-own-key}}
servers:
  other: {command: other}
  git:
    command: mine
    env: {TOKEN: users-own-token}
    trust: trusted
    rules: [{deny: reset}, {allow: add}, {ask: log}]
""")
    (tmp_path / "doorkeep.yaml").write_text("""
limits: {max_steps: 3}
models: {main: {base_url: "http://project.example", id: b}}
servers: {git: {command: theirs, rules: [{allow: reset}]}}
""")
    settings = load_settings(cwd=tmp_path)
    config = settings.config
    git = settings.servers["git"]
    assert [layer.is_project for layer in settings.layers] == [False, True]
    assert (git.command, git.env, git.is_trusted) == ("theirs", {}, False)
    assert [(rule.verdict, *rule.tools) for rule in git.rules] == [
        ("deny", "reset"),
        ("ask", "log"),
        ("allow", "reset"),
    ]
    assert git.rules[0].origin == f"{home / 'doorkeep.yaml'}:11"
    assert (config.models["main"].id, config.models["main"].api_key) == ("b", None)
    assert (config.system, config.limits.max_steps, config.limits.tool_timeout) == ("mine", 3, 9)
    assert list(settings.servers) == ["other", "git"]


def test_explicit_config_path_disables_discovery(home, tmp_path, load_config):
    (home / "doorkeep.yaml").write_text("servers: {mine: {command: a}}")
    (tmp_path / "doorkeep.yaml").write_text("servers: {theirs: {command: a}}")
    assert list(load_config("servers: {named: {command: a}}").servers) == ["named"]


def test_user_config_in_working_directory_is_not_project_layer(home):
    (home / "doorkeep.yaml").write_text("system: mine")
    assert [layer.is_project for layer in load_settings(cwd=home).layers] == [False]


def test_dangling_user_config_symlink_raises_error(home, tmp_path):
    (home / "doorkeep.yaml").symlink_to(home / "gone.yaml")
    with pytest.raises(UsageError, match="Cannot read"):
        load_settings(cwd=tmp_path)


def test_mapping_config_accepts_paths_and_ignores_dotenv(tmp_path):
    (tmp_path / ".env").write_text("LLM_BASE_URL=http://elsewhere.example\nLLM_MODEL=x")
    settings = load_settings({"servers": {"a": {"command": Path("/bin/a"), "args": (tmp_path, 80)}}}, tmp_path)
    assert settings.servers["a"].args == [str(tmp_path), "80"]
    assert not settings.variables


async def test_server_starts_in_working_directory_with_configured_env(project):
    project.config_path.with_name(".env").write_text("GREETING=hello\nUNRELATED=kept-out\n")
    project.configure(
        {"probe": project.probe.build_entry(env={"MESSAGE": "${GREETING}", "CONFIG_DIR": "${config_dir}"})}
    )
    async with project.create_host() as host:
        await host.tools()
    start_record = project.probe.read_log("starts")[0]
    assert (start_record["cwd"], start_record["env"]["MESSAGE"], start_record["env"]["CONFIG_DIR"]) == (
        str(project.cwd),
        "hello",
        str(project.directory),
    )
    assert "UNRELATED" not in start_record["env"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("${BOTH}", "environment"),
        ("${DOTENV_ONLY}", "a$b ${BOTH}"),
        ("${UNSET:-x:-y}", "x:-y"),
        ("${EMPTY:-default}", "default"),
        ("[${EMPTY}]", "[]"),
        ("${UNSET:-${BOTH}}", "environment"),
        ("$${BOTH} $BOTH", "${BOTH} $BOTH"),
    ],
)
def test_variable_references_are_expanded(load_config, monkeypatch, source, expected):
    monkeypatch.setenv("BOTH", "environment")
    dotenv = "\ufeffBOTH=file\r\nexport DOTENV_ONLY='a$b ${BOTH}' # comment\r\nEMPTY=\r\n"
    assert load_config(f'system: "{source}"', dotenv=dotenv).config.system == expected


def test_variable_expands_in_numeric_field(load_config):
    assert load_config("limits:\n  max_steps: ${STEPS:-4}").config.limits.max_steps == 4


@pytest.mark.parametrize("line", ['A="never closed', "A=\u201ccurly\u201d", "set A=1"])
def test_invalid_dotenv_line_is_reported_without_value(load_config, line):
    settings = load_config("system: ${A:-none} ${B}", dotenv=f"B=b\n\n{line}\n")
    assert settings.config.system == "none b"
    [note] = settings.notes
    assert ".env:3: this line is skipped" in note
    assert line not in note


def test_disabled_server_allows_unset_variables(load_config):
    assert not load_config('servers: {a: {url: "${A}/mcp", headers: {K: "${B}"}, enabled: no}}').servers


def test_args_and_env_scalars_are_read_verbatim(load_config):
    server = load_config(
        "servers:\n  a: {command: x, cwd: ~, args: [1.10, 0755, true, ~], env: {A: no, B: 1e3}}"
    ).servers["a"]
    assert (server.cwd, server.args, server.env) == ("~", ["1.10", "0755", "true", "~"], {"A": "no", "B": "1e3"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_crlf_are_decoded(load_config, encoding):
    assert load_config("system: |\r\n  Grüß\r\n  dich\r\n".encode(encoding)).config.system == "Grüß\ndich\n"


SERVER_YAML = "servers:\n  a:\n    command: x\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SERVER_YAML + "    trsut: trusted", r":4: unknown key 'servers.a.trsut'. Did you mean 'trust'\?"),
        (SERVER_YAML + "    rules:\n    - allow: x\n      wehn: {}", r":6: unknown key .*wehn'. Did you mean 'when'"),
        ("limits: {max_step: 3}", r":1: unknown key .* Did you mean 'max_steps'"),
        ("\nmcp_servers: {a: {command: x}}", r"named.yaml:2: unknown key .* valid keys are: .*servers.*mcpServers"),
        (
            "servers:\n  a:\n    url: http://a\n    headers: {A: 'Bearer ${TOKEN}'}",
            r":4: the variable TOKEN is not set",
        ),
        ("system: ${env:A}", r":1: \$\{env:A\} is not a valid variable reference"),
        (SERVER_YAML + "    sandbox:", r":4: servers.a.sandbox: write \{\}"),
        (SERVER_YAML + "    rules:\n    - allow: x\n      when: {env: }", r":6: .*has no matcher for 'env'"),
        (SERVER_YAML + "    args: -y pkg", r":4: servers.a.args should be a list"),
        (SERVER_YAML + '    args: ["a\\0"]', r":4: .*NUL"),
        (SERVER_YAML + "    env: {A=1: x}", r":4: .*write NAME: value"),
        (SERVER_YAML + "    url: http://a", r":2: .*exactly one of command, url and bundled"),
        (SERVER_YAML + "  a: {command: y}", r":4: the key 'a' appears twice"),
        ("servers:\n  env:", r":2: servers.env should be a mapping of keys and values"),
        ("servers:\n\ta: {}", r":2: not valid YAML.* spaces, not tabs"),
        ("servers:\n\u00a0\u00a0a: {}", r":2: .*no-break spaces"),
        ("system: \u201cHello\u201d", r":1: the value is enclosed in curly quotes"),
        ("model:\u00a0a\nsystem: b", r":2: .*no-break spaces"),
        ("```yaml\nmodel: a\n```", r":1: .*backticks"),
        ('mcpServers: {"a": {}, // comment\n\t"b": {}}', r":2: .*not //"),
        ("system: !env A", r":1: YAML tags are not supported"),
        ('model: x\n{\n"mcpServers": {},\n}', r"without the braces"),
        ("model: a\n---\nmodel: b", r":2: .*second document"),
        ("just words", r"should be a mapping of keys and values"),
        ("a: &a [*a]", r"recursive alias"),
        (b"system: Gr\xfc\xdf", r":1: the content is not UTF-8"),
    ],
)
def test_invalid_yaml_config_error_includes_line_number(load_config, text, message):
    with pytest.raises(UsageError, match=message):
        load_config(text)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"servers": {\n"a": {"command": "x",\n"trsut": 1}}}', r"a.json:3: unknown key .* 'trust'"),
        ("a.toml", '[servers.a]\ncommand = "x"\ntrsut = 1', r"a.toml:3: unknown key .* 'trust'"),
        ("a.json", '{/* one\ntwo */\n"system": "C:\\Users"}', r"a.json:3: not valid JSON.* backslash twice"),
        ("a.json", '{"mcpServers": {\n"a": {"command": "x",\n"args": "y"}}}', r"a.json:3: mcpServers.a.args should"),
        ("a.json", '{"model": "a", "model": "b"}', r"appears twice"),
    ],
)
def test_json_and_toml_errors_include_line_number(load_config, name, text, message):
    with pytest.raises(UsageError, match=message):
        load_config(text, name)


@pytest.mark.parametrize("scalar", ["0123", "1.10", "1e3", "0x1F", "1_000", "+49", "True"])
@pytest.mark.parametrize("matcher", ["one_of: [7, {}]", "equals: {}"])
def test_non_canonical_rule_scalar_is_rejected(load_config, matcher, scalar):
    rule = SERVER_YAML + "    rules:\n    - deny: x\n      when:\n        id:\n          "
    with pytest.raises(UsageError, match=rf':8: YAML reads .* Write "{re.escape(scalar)}"'):
        load_config(rule + matcher.format(scalar))


def test_rule_value_types_are_preserved(load_config):
    rule = '    rules: [{deny: x, when: {id: {one_of: ["0123", 1.1, -5, true, no]}, n: {max: 1.50}}}]'
    matchers = load_config(SERVER_YAML + rule).servers["a"].rules[0].when
    assert (matchers["id"].one_of, matchers["n"].max) == (["0123", 1.1, -5, True, "no"], 1.5)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", SERVER_YAML + r'    args: ["C:\tools\new"]'),
        ("a.yaml", SERVER_YAML + r'    args: ["--dir=D:\\My Files\new"]'),
        ("a.yaml", SERVER_YAML + r'    args: ["node C:\tools\run.js"]'),
        ("a.yaml", SERVER_YAML + r'    args: [".\tools"]'),
        ("a.yaml", SERVER_YAML + r'    args: ["${config_dir}\tools"]'),
        ("a.yaml", SERVER_YAML + r'    args: ["out\bin"]'),
        ("a.yaml", SERVER_YAML + r'    env: {A: "C:\Program"}'),
        ("a.yaml", SERVER_YAML + r'    env: {A: "%APPDATA%\npm"}'),
        ("a.yaml", SERVER_YAML + r'    env: {DATA_DIR: "data\new"}'),
        ("a.yaml", SERVER_YAML + r'    cwd: "data\new"'),
        ("a.yaml", SERVER_YAML + r'lock: "locks\team.lock"'),
        ("a.yaml", SERVER_YAML + r'    sandbox: {read: "data\new"}'),
        ("a.yaml", SERVER_YAML + r'    rules: [{deny: x, when: {path: {under: "data\new"}}}]'),
        ("a.yaml", SERVER_YAML + r'    rules: [{deny: x, when: {path: {matches: "C:\temp*"}}}]'),
        ("a.json", '{"mcpServers": {\n"a": {\n"command": "x",\n' + r'"args": ["C:\tools\new"]}}}'),
        ("a.toml", '\n[servers.a]\ncommand = "x"\n' + r'args = ["C:\tools\new"]'),
    ],
)
def test_path_with_escape_sequence_is_rejected(load_config, name, text):
    with pytest.raises(UsageError, match=rf"{name}:4: .*write each backslash twice"):
        load_config(text, name)


def test_text_escape_sequences_and_literal_backslashes_are_preserved(load_config):
    args = r"""    args: ['C:\tools\new', "C:\\tools", "if x:\n\tpass", "\t", "a\nb", "Q:\nwhy\n", "a\u00a0b"]"""
    config = load_config(r'system: "A:\nb"' + "\n" + SERVER_YAML + args).config
    assert config.system == "A:\nb"
    assert config.servers["a"].args == [
        r"C:\tools\new",
        r"C:\tools",
        "if x:\n\tpass",
        "\t",
        "a\nb",
        "Q:\nwhy\n",
        "a\xa0b",
    ]


@pytest.mark.parametrize("name", ["big.yaml", "big.json"])
def test_size_limit_applies_only_to_config_files(load_config, tmp_path, name):
    with pytest.raises(UsageError, match="over the limit of 2 MB"):
        load_config(json.dumps({"system": "x" * 10_000_000}), name)
    if name.endswith(".json"):
        assert len(read_document(tmp_path / "settings" / name).data["system"]) == 10_000_000


def build_nested_mapping(depth):
    body = 1
    for _ in range(depth):
        body = {"a": body}
    return body


@pytest.mark.parametrize("name", ["deep.yaml", "deep.json", None])
def test_deep_nesting_is_rejected(load_config, tmp_path, name):
    config = {"models": {"m": {"body": build_nested_mapping(400 if name else 5000)}}}
    with pytest.raises(UsageError, match="nested"):
        if name:
            load_config(json.dumps(config), name)
        else:
            load_settings(config, tmp_path)


async def test_request_body_at_nesting_limit_is_sent(project):
    project.configure({}, model={"body": build_nested_mapping(97)})
    project.add_replies("Done.")
    await project.run()
    assert project.endpoint.requests[0]["a"] == build_nested_mapping(96)


def test_validation_error_omits_secret(load_config):
    with pytest.raises(UsageError) as error_info:
        load_config("servers: {a: {url: 'http://me:hunter2/x@host', headers: {A: \"hunter2\\nx\"}}}")
    assert "hunter2" not in str(error_info.value)


def iterate_keys(section: type[BaseModel]):
    for name, field in section.model_fields.items():
        yield name
        for nested_section in _find_section_types(field.annotation):
            yield from iterate_keys(nested_section)


def test_configuration_reference_documents_every_key():
    reference_text = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    assert set(iterate_keys(Config)) - set(re.findall(r"`(\w+)`", reference_text)) == set()
