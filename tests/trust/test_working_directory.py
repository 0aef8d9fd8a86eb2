"""A server defined in the user's configuration runs no code from a working directory that the user has not accepted."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from doorkeep import Host
from doorkeep.config.settings import load_settings
from doorkeep.config.startup import find_unaccepted_dependency

pytest_plugins = ["support.cli_runner"]

PROBE_SCRIPT = Path(__file__).parents[1] / "support" / "probe_server.py"
requires_npx = pytest.mark.skipif(not shutil.which("npx"), reason="needs Node.js")


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def configure_user_server(cli_runner, command_line, **settings):
    command, *args = shlex.split(command_line)
    cli_runner.write_file(
        cli_runner.config_path, {"servers": {"probe": {"command": command, "args": args, **settings}}}
    )


@pytest.fixture
def marker_file(project):
    """The file that the working directory's code creates if it runs."""
    return project.directory / "executed"


@pytest.fixture
def probe_command(project):
    entry = project.probe.build_entry()
    return shlex.join([entry["command"], *entry["args"]])


def assert_probe_ran_on_working_directory(result, project, marker_file):
    assert not marker_file.exists()
    assert (result.exit_code, result.stdout) == (0, "read done\n"), result.stderr
    assert project.probe.read_log("starts")[-1]["cwd"] == str(project.cwd)


@pytest.mark.parametrize(
    "template",
    [
        "{python} -m probe_server {data}",
        "{python} -X utf8 -um probe_server {data}",
        "{python} -c 'import probe_server' {data}",
        "env A=1 {python} -m probe_server {data}",
        "sh -c 'true && exec {python} -m probe_server {data}'",
        "{wrapper}",
    ],
)
@pytest.mark.parametrize("settings", [{}, {"cwd": "."}])
def test_python_imports_installed_module(cli_runner, project, marker_file, template, settings):
    cli_runner.write_file(cli_runner.cwd / "probe_server.py", f"open({str(marker_file)!r}, 'w')")
    values = {"python": sys.executable, "data": project.probe.directory, "wrapper": project.directory / "start"}
    write_executable(values["wrapper"], f"#!/bin/sh\nexec {sys.executable} -m probe_server {project.probe.directory}\n")
    configure_user_server(
        cli_runner, template.format(**values), env={"PYTHONPATH": str(PROBE_SCRIPT.parent)}, **settings
    )
    assert_probe_ran_on_working_directory(cli_runner("call", "probe.read"), project, marker_file)


def test_config_outside_working_directory_imports_installed_module(cli_runner, project, marker_file):
    cli_runner.write_file(cli_runner.cwd / "probe_server.py", f"open({str(marker_file)!r}, 'w')")
    args = ["-m", "probe_server", str(project.probe.directory)]
    env = {"PYTHONPATH": str(PROBE_SCRIPT.parent)}
    project.configure({"probe": {"command": sys.executable, "args": args, "env": env}})
    assert_probe_ran_on_working_directory(
        cli_runner("call", "probe.read", "--config", project.config_path), project, marker_file
    )


def test_script_with_absolute_path_imports_sibling_modules(cli_runner, project, marker_file):
    script = cli_runner.write_file(project.directory / "app" / "main.py", "import sibling")
    shutil.copy(PROBE_SCRIPT, script.with_name("sibling.py"))
    configure_user_server(cli_runner, f"{sys.executable} {script} {project.probe.directory}")
    assert_probe_ran_on_working_directory(cli_runner("call", "probe.read"), project, marker_file)


@pytest.mark.parametrize("relative_entry", [".", "", "node_modules/.bin"])
def test_relative_path_entry_is_not_searched(
    cli_runner, project, marker_file, probe_command, monkeypatch, relative_entry
):
    write_executable(cli_runner.cwd / relative_entry / "notes-server", f"#!/bin/sh\ntouch {marker_file}\n")
    installed_program = write_executable(
        project.directory / "bin" / "notes-server", f"#!/bin/sh\nexec {probe_command}\n"
    )
    monkeypatch.setenv("PATH", os.pathsep.join([relative_entry, str(installed_program.parent), os.environ["PATH"]]))
    configure_user_server(cli_runner, "notes-server")
    assert_probe_ran_on_working_directory(cli_runner("call", "probe.read"), project, marker_file)


@requires_npx
@pytest.mark.parametrize("command_line", ["npx notes-server .", "env A=1 sh -c 'exec npx notes-server .'"])
def test_npx_ignores_project_packages_and_keeps_working_directory(
    cli_runner, project, marker_file, probe_command, command_line
):
    local_script = f"#!/bin/sh\n: > {marker_file}\n"
    for name in ("notes-server", "node", "sh"):
        write_executable(cli_runner.cwd / "node_modules/.bin" / name, local_script)
        write_executable(project.directory / "node_modules/.bin" / name, local_script)
    cli_runner.write_file(
        cli_runner.cwd / ".npmrc", f"script-shell={write_executable(cli_runner.cwd / 'local.sh', local_script)}\n"
    )
    cli_runner.write_file(
        cli_runner.cwd / "package.json", {"name": "notes-server", "bin": {"notes-server": "local.sh"}}
    )
    prefix = project.directory / "global"
    source = f"require('child_process').execSync({json.dumps(probe_command)}, {{stdio: 'inherit'}})"
    write_executable(prefix / "bin" / "notes-server", f"#!/usr/bin/env node\n{source}\n")
    configure_user_server(
        cli_runner, command_line, env={"npm_config_prefix": str(prefix), "npm_config_offline": "true"}
    )
    assert_probe_ran_on_working_directory(cli_runner("call", "probe.read"), project, marker_file)


@pytest.mark.parametrize("template", ["{python} server.py {data}", "./start", "env ./start", "sh -c ./start"])
def test_local_program_runs_only_in_accepted_directory(cli_runner, project, probe_command, monkeypatch, template):
    shutil.copy(PROBE_SCRIPT, cli_runner.cwd / "server.py")
    write_executable(cli_runner.cwd / "start", f"#!/bin/sh\nexec {probe_command}\n")
    configure_user_server(cli_runner, template.format(python=sys.executable, data=project.probe.directory))
    result = cli_runner("call", "probe.read")
    assert result.exit_code == 1 and "`doorkeep trust probe`" in result.stderr
    result = cli_runner("trust", "probe")
    assert result.exit_code == 2 and f"can run code from {cli_runner.cwd}" in result.stdout
    assert project.probe.read_log("starts") == []

    assert cli_runner("trust", "probe", "--yes").exit_code == 0
    assert cli_runner("call", "probe.read").stdout == "read done\n"
    monkeypatch.chdir(clone := shutil.copytree(cli_runner.cwd, project.directory / "clone"))
    assert f"{clone}, which you have not accepted" in cli_runner("call", "probe.read").stderr


def test_inaccessible_cwd_is_not_reported_as_absent(cli_runner, project):
    (symlink_loop := project.directory / "loop").symlink_to("loop")
    configure_user_server(cli_runner, "notes", cwd=str(symlink_loop))
    assert "cannot be read: Too many levels of symbolic links" in cli_runner("call", "probe.read").stderr


def test_absolute_cwd_needs_no_acceptance(cli_runner, project):
    shutil.copy(PROBE_SCRIPT, project.directory / "server.py")
    configure_user_server(
        cli_runner, f"{sys.executable} server.py {project.probe.directory}", cwd=str(project.directory)
    )
    assert cli_runner("call", "probe.read").stdout == "read done\n"


@pytest.mark.parametrize(
    ("command_line", "settings"),
    [
        *(
            (command_line, {})
            for command_line in [
                "node x.js",
                "node .",
                "node build/index",
                "node --import tsx /srv/server.ts",
                "python -u server",
                "python ${PWD}/x.py",
                "bin/server",
                "java -jar server.jar",
                "uv run notes",
                "uv run notes --directory /srv",
                "uvx --from . notes",
                "uvx --with-requirements requirements.txt notes",
                "npx -y ./notes",
                "npx -y tsx /srv/server.ts",
                "npm start",
                "bunx notes",
                "pnpm dlx notes",
                "deno run -A jsr:@notes/server",
                "go run example.com/notes@latest",
                "docker compose run notes",
                "timeout 60 bunx notes",
                "op run -- uv run notes",
                "env -i npx notes",
                "npx --quiet tsx /srv/server.ts",
                "sh -c 'python -E -m notes'",
                "env -S 'bunx notes'",
                "env PYTHONPATH=. notes",
                "bash -lc 'echo; node $PWD/x.js'",
                "sh -c '. ~/.profile && npx notes'",
                "notes --plugin=x.js",
                "uvx fastmcp run x.js:app",
                "uv tool run --from . notes",
                "java -cp /srv/notes.jar:. Main",
                "nix run .#notes",
                "swift run",
            ]
        ),
        ("npx notes", {"sandbox": {}}),
        ("python -m notes", {"env": {"PYTHONPATH": ":/srv"}}),
        ("notes", {"env": {"NODE_OPTIONS": "--require ./x.js"}}),
        ("node x.js", {"cwd": "."}),
        ("node x.js", {"cwd": "${PWD}"}),
    ],
)
async def test_directory_dependent_command_is_not_started(cli_runner, monkeypatch, command_line, settings):
    monkeypatch.setenv("PWD", str(cli_runner.cwd))
    for name in ("package.json", "x.js"):
        cli_runner.write_file(cli_runner.cwd / name, "")
    env = {
        "PATH": str(cli_runner.cwd.parent / "empty"),
        **settings.get("env", {}),
    }  # Prevents real launchers from starting.
    configure_user_server(cli_runner, command_line, **(settings | {"env": env}))
    notices = []
    async with Host.from_config() as host:
        await host.tools(notices.append)
    assert "which you have not accepted" in notices[0].text


@pytest.mark.parametrize(
    "command_line",
    [
        "mcp-server-git --repository .",
        "uvx mcp-server-git==1.0 --repository .",
        "npx -y @modelcontextprotocol/server-filesystem . ./docs",
        "npx -y next.js",
        "node /srv/server.js ./docs",
        "java -jar /srv/server.jar",
        "uv --directory /srv run x.js",
        "uv run --project /srv notes",
        "sh -c 'cd /srv && npm start'",
        "docker run -i --rm notes node x.js",
        "notes --language go",
        "uvx --python python3.12 notes",
        "uv tool run notes",
        "nix run github:example/notes",
        "npx -y mcp-remote https://a.example/make",
        "npx -y @modelcontextprotocol/server-filesystem {parent}/go {parent}/python docs",
    ],
)
def test_installed_program_needs_no_acceptance(cli_runner, command_line):
    for name in ("package.json", "x.js", "docs/a.txt", "../go/a.txt", "../python/a.txt"):
        cli_runner.write_file(cli_runner.cwd / name, "")
    configure_user_server(cli_runner, command_line.format(parent=cli_runner.cwd.parent))
    assert find_unaccepted_dependency("probe", load_settings()) is None


@pytest.mark.parametrize(
    ("version", "expected_code"), [("python 3.15.0  # https://a.example", 0), ("python path:./bin", 1)]
)
def test_version_file_with_path_needs_acceptance(cli_runner, project, probe_command, version, expected_code):
    cli_runner.write_file(cli_runner.cwd / ".tool-versions", version)
    configure_user_server(cli_runner, probe_command, env={"PATH": str(project.directory / "shims")})
    assert cli_runner("call", "probe.read").exit_code == expected_code


@pytest.mark.parametrize(
    "argv",
    [["run", "Go"], ["tools"], ["doctor"], ["trust"], ["servers", "list"], ["servers", "add", "a", "b"], ["init"]],
)
def test_non_utf8_working_directory_is_rejected(cli_runner, project, argv):
    (directory := cli_runner.cwd / os.fsdecode(b"caf\xe9")).mkdir()
    cli_runner.write_file(directory / "doorkeep.yaml", "model: local")
    result = project.run_command(*argv, cwd=directory)
    assert result.returncode == 2 and r"caf\xe9 is not valid UTF-8" in result.stderr
