"""The manual's links, commands and examples."""

import json
import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import click
import jsonschema_rs
import pytest

from docs.config_schema import build_config_schema
from doorkeep.cli import add_default_command, root_command
from doorkeep.config.reading import parse_document
from doorkeep.config.settings import load_settings
from support.endpoint import call_reply

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCHEMA = json.loads((ROOT / "docs" / "doorkeep.schema.json").read_text())


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def find_commands(page):
    """Yield the arguments after `doorkeep` on each line of the page's shell examples."""
    for block in find_code_blocks(page, "sh"):
        for line in re.findall(r"^(?:.*\| |\w+=\S+ )?doorkeep\b(?!-)(.*)", block.replace("\\\n", ""), re.MULTILINE):
            argv = shlex.split(line, comments=True)
            yield list(takewhile(lambda argument: not re.match(r"[<>|&]|2>", argument), argv))


def find_config_examples():
    examples = [(path.name, path.read_text()) for path in sorted((ROOT / "config").glob("*.yaml"))]
    examples += [(page.name, block) for page in PAGES for block in find_code_blocks(page, "yaml")]
    config_pattern = rf"(?:#.*\n|\n)*(?:{'|'.join(SCHEMA['properties'])}):"
    return [pytest.param(text, id=name) for name, text in examples if re.match(config_pattern, text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


def test_readme_links_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("argv", [argv for page in PAGES for argv in find_commands(page)], ids=" ".join)
def test_documented_commands_and_options_exist(argv):
    command = root_command
    argv = add_default_command(argv)
    while isinstance(command, click.Group) and argv and argv[0] in command.commands:
        command = command.commands[argv[0]]
        argv = argv[1:]
    assert command is not root_command
    _, unparsed_arguments, _ = command.make_parser(click.Context(command)).parse_args(list(argv))
    assert unparsed_arguments == []


@pytest.mark.parametrize("text", find_config_examples())
def test_config_examples_load_and_match_schema(text, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{([A-Z_]+)\}", text):
        monkeypatch.setenv(name, "https://value.example")
    file = tmp_path / "example.yaml"
    file.write_text(text)
    assert load_settings(file, tmp_path).layers
    jsonschema_rs.validate(SCHEMA, parse_document(text, file).data)


def test_published_schema_is_current_and_rejects_typos():
    assert build_config_schema() == SCHEMA, "run `make schema`"
    for invalid_fields in ({"trusted": True}, {"trust": "yes"}, {"rules": [{"alow": "x"}]}):
        assert not jsonschema_rs.is_valid(SCHEMA, {"servers": {"git": {"command": "git", **invalid_fields}}})


def test_library_example_runs(project):
    project.configure({})
    (project.cwd / "doorkeep.yaml").write_text(project.config_path.read_text())
    project.add_replies(
        call_reply("get_weather", {"city": "Kiel"}), "Yes.", call_reply("submit_result", {"umbrella": True}), "Dry."
    )
    example = find_code_blocks(ROOT / "docs" / "library.md", "python")[0]
    process = subprocess.run([sys.executable, "-c", example], cwd=project.cwd, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("done Yes.\nTrue\nDry.", "")


@pytest.mark.real_servers
@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "docs" / "schnellstart.md"], ids=lambda page: page.name)
def test_quick_start_runs(project, page):
    init_answers = ["--model", "any", "--base-url", project.endpoint.url, "--context-window", 128_000, "--no-import"]
    project.endpoint.replies = lambda request: "An answer."
    subprocess.run(["git", "init", "--quiet"], cwd=project.cwd, check=True)
    for argv in find_commands(page):
        if argv == ["trust"] or not argv:  # The setup commands end before the trust example.
            break
        process = project.run_command(*argv, *(init_answers if argv == ["init"] else ()))
        assert process.returncode == 0, process.stderr
    assert "git__git_status" in project.get_offered_names() or "git.git_status" in process.stdout

    (project.cwd / "doorkeep.yaml").write_text(find_code_blocks(page, "yaml")[0])
    assert project.run_command("trust", "--yes").returncode == 0
    decisions = {row["tool"]: row["decision"] for row in project.run_json("tools")[1]}
    assert [decisions[name] for name in ("git_status", "git_checkout", "git_reset")] == ["run", "ask", "deny"]
    process = project.run_command("explain", "git.git_commit", '{"repo_path": ".", "message": "m"}')
    assert process.stdout.startswith("run")
