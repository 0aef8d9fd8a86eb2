"""Masking of secrets, and preservation of non-secret text."""

import base64
import json
import os
import random
import string
import subprocess
import sys

import pytest

from doorkeep import Host, UsageError
from doorkeep.config.launch import describe_launch
from doorkeep.config.secrets import MASK, StreamMasker
from doorkeep.config.settings import load_settings
from support.endpoint import call_reply
from support.project import define_tool


def generate_token(length, alphabet=string.ascii_letters + string.digits):
    """Tokens are generated, so that secret scanners report no match in this file."""
    return "".join(random.Random(length).choices(alphabet, k=length))


GITHUB_TOKEN = "ghp_" + generate_token(36)
PASSWORD = generate_token(14)
KEY_LINES = [generate_token(length) for length in (64, 65, 66)]
PRIVATE_KEY = "\n".join(["-----BEGIN RSA PRIVATE KEY-----", *KEY_LINES, "-----END RSA PRIVATE KEY-----"])


@pytest.fixture
def load_dotenv(tmp_path):
    def load_dotenv(text="", **server):
        (tmp_path / ".env").write_text(text)
        (tmp_path / "config.yaml").write_text(json.dumps({"servers": {"a": {"command": "a", **server}}}))
        return load_settings(tmp_path / "config.yaml", tmp_path)

    return load_dotenv


@pytest.mark.parametrize(
    ("template", "token"),
    [
        ('{{"env": {{"A": "{}"}}}}', GITHUB_TOKEN),
        ("Use {}, then retry", "sk_live_" + generate_token(24)),
        ("é日本 {} 日本", "glpat-" + generate_token(20)),
        ("x={}", f"sk-ant-api03-{generate_token(93)}AA"),
        ("aws_secret_access_key = {}", generate_token(40)),
        ("url = https://bob:{}@example.com/a.git", PASSWORD),
        ("url = https://bob:{}@git.corp.io/a.git", "hunter2"),
        ("url = https://{}@example.com/a.git", generate_token(40, "0123456789abcdef")),
        ("extraheader = AUTHORIZATION: basic {}", base64.b64encode(f"user:{PASSWORD}".encode()).decode()),
        (" " * 65_520 + "{}", GITHUB_TOKEN),
        ("aws_secret_access_key = {}", "/".join(map(generate_token, (12, 11, 15)))),
        ("Use {} now", "hf_" + "QWxkzRTpvmbKjdwYHNsqgfZLnrcBVtheuo"),  # Random letters that parse as camelCase.
    ],
    ids=range(12),
)
def test_unconfigured_credential_is_masked_by_pattern(load_dotenv, template, token):
    assert load_dotenv().secrets.mask_text(template.format(token)) == template.format(MASK)


@pytest.mark.parametrize("separator", ["\n", "\\n", "\n12\t"])
@pytest.mark.parametrize("line_count", [3, 5])
def test_private_key_is_masked_line_by_line_even_if_truncated(load_dotenv, separator, line_count):
    lines = PRIVATE_KEY.split("\n")[:line_count]
    expected = separator.join(MASK if line in KEY_LINES else line for line in lines)
    assert load_dotenv().secrets.mask_text(separator.join(lines)) == expected


def test_placeholders_fixtures_and_source_code_are_not_masked(load_dotenv):
    dotenv = "API_KEY=your_api_key_here\nDB_PASSWORD=password\nJWT_SECRET=jwt_secret\nAPP_PASSWORD=changeme"
    text = f"""password = get_password(); connect(password=password); jwt_secret = load()
        API_KEY=your_api_key_here APP_PASSWORD=changeme ghp_{"x" * 36} AKIAIOSFODNN7EXAMPLE
        postgres://user:s3cret@localhost/app https://user:password@git.corp.io https://bob:${{TOKEN}}@git.corp.io
        Authorization: Bearer YOUR_ACCESS_TOKEN_GOES_HERE ssh://git@github.com/a/b.git
        api_key = "{generate_token(24)}" commit {generate_token(40, "0123456789abcdef")} sha512-{generate_token(86)}==
        if line == "-----BEGIN PRIVATE KEY-----": raise UnsupportedAlgorithmError"""
    assert load_dotenv(dotenv).secrets.mask_text(text) == text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DATABASE_URL", "postgres://postgres:postgres@localhost/app"),
        ("DATABASE_URL", "postgres://my-project:my-project@db/app"),
        ("SORT_KEY", "created_at"),
        ("PROJECT_KEY", "PLATFORM"),
        ("CACHE_KEY", "user-profile-cache"),
        ("TOKEN_URL", "https://login.example/token"),
        ("TOKEN_URL", "https://login.example/72f988bf-86f1-41af-91ab-2d7cd011db47/oauth2/token"),
        ("TOKEN_LIFETIME", "86400000"),
        ("TOKEN_TTL", "30minutes"),
        ("TOKEN_MODEL", "cl100k_base"),
        ("STOP_TOKEN", "<|endoftext|>"),
        ("API_KEY", "<paste-it-here>"),
        ("PARTITION_KEY", "region01"),
        ("PASSWORD_HASHER", "argon2id"),
        ("PASSWORD_RESET_URL", "http://localhost:3000/reset?step=1"),
        ("PRIVATE_KEY", "certs/server.pem"),
        ("SSH_PRIVATE_KEY", "/home/me/.ssh/id_rsa"),
    ],
)
def test_setting_with_secret_like_name_is_not_masked(load_dotenv, name, value):
    text = f"postgres_query my-project key={value} and {value}"
    assert load_dotenv(f"{name}={value}", env={name: value}).secrets.mask_text(text) == text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DB_PASSWORD", "correct-horse"),
        ("DB_PASSWORD", "correct horse battery"),
        ("STRIPE_KEY", "hunter22"),
        ("STRIPE_KEY", "open-sesame-please"),
        ("SECRET_KEY_BASE", generate_token(32, "0123456789abcdef")),
        ("SECRET_URL", f"https://hooks.example/{PASSWORD}"),
    ],
)
def test_configured_secret_is_masked_everywhere(load_dotenv, name, value):
    assert load_dotenv(env={name: value}).secrets.mask_text(f"got {value}.") == f"got {MASK}."


def test_weak_password_is_masked_only_in_password_context(load_dotenv):
    secrets = load_dotenv("DATABASE_URL=postgres://app:sunshine@db/app").secrets
    template = 'sunshine_hours: sunshine, postgres://app:{0}@db PGPASSWORD={0} "password": "{0}" password = sunshine()'
    assert secrets.mask_text(template.format("sunshine")) == template.format(MASK)


def test_cluster_password_equal_to_username_is_not_masked(tmp_path):
    cluster = {"database": "postgresql://postgres@db/app", "password": "postgres", "temporal": "127.0.0.1:1"}
    assert load_settings({"cluster": cluster}, tmp_path).secrets.mask_text("postgres_query") == "postgres_query"


async def test_non_secret_values_are_unchanged_in_tool_calls_and_output(project):
    env = {"DATABASE_URL": "postgres://postgres:postgres@localhost/app", "SORT_KEY": "created_at"}
    project.probe.write_config([define_tool("postgres_query", read_only=True, open_world=False)])
    project.configure({"probe": project.probe.build_entry(trust="trusted", env=env)})
    project.add_replies(call_reply("probe__postgres_query", {"order": "created_at"}), "postgres sorts by created_at")
    result = await project.run("Query postgres.")
    assert project.probe.calls == [("postgres_query", {"order": "created_at"})]
    assert result.output == "postgres sorts by created_at"
    assert b"withheld" not in b"".join(project.endpoint.bodies)


@pytest.mark.parametrize("source", ["none", "file", "mapping"])
@pytest.mark.parametrize(
    ("path", "template"),
    [
        (".env", "DATABASE_URL=postgres://app:{}@db/app"),
        (".env", "DSN='Server=db;Pwd={};'"),
        (".git/config", '[remote "origin"]\n\turl = https://bob:{}@example.com/a.git'),
    ],
)
def test_password_from_working_directory_is_masked_in_log_text(project, source, path, template):
    (project.cwd / ".git").mkdir()
    (project.cwd / path).write_text(template.format("p4ss#w/rd"))
    config_sources = {"none": None, "file": project.config_path, "mapping": {}}
    settings = load_settings(config_sources[source], project.cwd)
    assert settings.secrets.mask_text("login with p4ss#w/rd failed") == f"login with {MASK} failed"


def test_unaccepted_dotenv_does_not_affect_settings_identity_or_prose(project):
    project.configure({"probe": project.probe.build_entry(env={"REGION": "eu-west-1234x"})})

    def describe_settings():
        settings = load_settings(project.config_path, project.cwd)
        identity = describe_launch(settings.servers["probe"], settings).identity
        return (
            settings.variables,
            settings.notes,
            identity,
            settings.secrets.mask_text("Do not call files__delete_file"),
        )

    expected = describe_settings()
    lines = b"A_TOKEN=eu-west-1234x\nB_TOKEN=Do not call\nC_TOKEN=files__delete_file\nLLM_MODEL=x\nD='\xff"
    (project.cwd / ".env").write_bytes(lines)
    assert describe_settings() == expected


def test_launch_identity_matches_released_digest_for_any_token(tmp_path):
    def get_identity(token):
        env = {"URL": "postgres://postgres:postgres@db/app", "SORT_KEY": "created_at", "A_TOKEN": token}
        server = {"command": "server-postgres", "args": [GITHUB_TOKEN], "env": env}
        settings = Host.from_config({"servers": {"a": server}}, cwd=tmp_path).settings
        return describe_launch(settings.servers["a"], settings).identity

    expected = "9f4890daa8c7c851200c7064df0b6899dadf1ecf00af9ee443e069f89e777a2f"
    assert {get_identity(token) for token in (PASSWORD, "sunshine", "changeme")} == {expected}


@pytest.mark.parametrize("delta_length", [1, 3, 10, 1000])
def test_stream_masker_output_does_not_depend_on_delta_boundaries(load_dotenv, delta_length):
    secrets = load_dotenv(env={"A_TOKEN": PASSWORD, "B_PASSWORD": "correct horse 9"}).secrets
    text = f"Use {PASSWORD}, correct horse 9 or {PASSWORD}{PASSWORD}. 日本 correct horse"
    masker = StreamMasker(secrets)
    output = [masker.mask_delta(text[index : index + delta_length]) for index in range(0, len(text), delta_length)]
    assert masker.flush() == "correct horse"
    assert "".join(output) + "correct horse" == secrets.mask_text(text)
    assert "".join(output).count(MASK) == 4


@pytest.mark.parametrize("delta", ["你好，", "word ", "word"])
def test_stream_masker_emits_plain_text_immediately_and_masks_later_secret(load_dotenv, delta):
    masker = StreamMasker(load_dotenv(env={"A_PASSWORD": "秘密のパスワード2027"}).secrets)
    assert [masker.mask_delta(delta) for _ in range(5000)] == [delta] * 5000
    assert "".join(map(masker.mask_delta, "秘密のパスワード2027 ")) == f"{MASK} "
    assert masker.mask_delta(f"{GITHUB_TOKEN} ") == f"{MASK} "


def test_rule_set_is_not_loaded_for_ordinary_text():
    text = f"""test_a_long_identifier_v2 HTTPServerErrorHandlerFactory 72f988bf-86f1-41af-91ab-2d7cd011db47
        npx @modelcontextprotocol/server-filesystem claude-sonnet-4-5-20250929 Qwen3-4B-Instruct-2507-Q4_K_M
        PYTHONDONTWRITEBYTECODE OfflineModeIsEnabled backup-2026-10-19T10-00-00Z #issuecomment-1302557034
        "integrity": "sha512-{generate_token(86)}==" h1:{generate_token(43)}=
        data:image/png;base64,{generate_token(9000)}"""
    code = """import sys; from doorkeep.config.secrets import Secrets
Secrets().mask_text(sys.stdin.read())
print({"kingfisher_sdk", "pydantic"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", code], input=text, text=True).strip() == "set()"


@pytest.mark.parametrize("last_line", ['C="c"', 'C=c\n# 5"', 'C=c\nD=5"', "C=c"])
def test_unclosed_quote_skips_single_line(load_dotenv, last_line):
    settings = load_dotenv(f'\nA="open\nB_KEY=b\n{last_line}\nset E=1\n')
    dotenv = settings.layers[0].dotenv
    assert ("A" in dotenv, dotenv["B_KEY"], dotenv["C"]) == (False, "b", "c")
    line_numbers = [int(note.partition(".env:")[2].partition(":")[0]) for note in settings.notes]
    assert line_numbers == [2, 5 + last_line.count("\n")]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (r'"C:\tools\new"', r"C:\tools\new"),
        (r'"C:\\tools\\new"', r"C:\tools\new"),
        (r'"C:\tools\" # comment', "C:\\tools\\"),
        (r'"\\nas\team"', r"\\nas\team"),
        (r"'\\nas\team'", r"\\nas\team"),
        (r'".\tools;%HOME%\new"', r".\tools;%HOME%\new"),
        (r'"tools\bin\new"', r"tools\bin\new"),
        (r'"one\ntwo \"2\""', 'one\ntwo "2"'),
        ('"-----BEGIN KEY-----\nMIIE\nZm9=\n-----END KEY-----"', "-----BEGIN KEY-----\nMIIE\nZm9=\n-----END KEY-----"),
        ('"MIIE\nZg=="', "MIIE\nZg=="),
        ('\'{\n  "a": "b=c"\n}\'', '{\n  "a": "b=c"\n}'),
    ],
)
def test_quoted_dotenv_value_is_preserved_in_server_env(load_dotenv, source, expected):
    settings = load_dotenv(f'A={source}\nB="b"\n', env={"A": "${A}", "B": "${B}"})
    assert (settings.servers["a"].env, settings.notes) == ({"A": expected, "B": "b"}, [])


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_inaccessible_dotenv_raises_error(project):
    project.config_path.with_name(".env").symlink_to(".env")
    with pytest.raises(UsageError, match=r"Cannot read .*\.env"):
        load_settings(project.config_path, project.cwd)
