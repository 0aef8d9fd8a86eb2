"""The package, installed outside the checkout, runs a task with an approval. PYTHONS lists the interpreters to test."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
SCRIPT = """
- {tool: files.read_file, arguments: {path: a.txt}}
- {tool: other.write_file, arguments: {path: b.txt, content: plum}}
- Copied.
"""


def run_process(*argv, cwd=None, expected_exit_code=0):
    process = subprocess.run(list(map(str, argv)), cwd=cwd, input="", capture_output=True, text=True)
    assert process.returncode == expected_exit_code, process.stdout + process.stderr
    return process


def check_approved_copy(bin_directory, working_directory):
    working_directory.mkdir()
    (working_directory / "a.txt").write_text("plum")
    (working_directory / "script.yaml").write_text(SCRIPT)
    servers = f"files: {{bundled: files}}, other: {{command: '{bin_directory / 'doorkeep-server'}', args: [files]}}"
    (working_directory / "config.yaml").write_text(f"{{model: 'script:script.yaml', servers: {{{servers}}}}}")
    paused_process = run_process(
        bin_directory / "doorkeep",
        "run",
        "Copy it.",
        "--config",
        "config.yaml",
        cwd=working_directory,
        expected_exit_code=3,
    )
    assert not (working_directory / "b.txt").exists()
    approve_arguments = paused_process.stderr.partition("doorkeep approve ")[2].splitlines()[0].split()
    assert run_process(bin_directory / "doorkeep", "approve", *approve_arguments).stdout == "Copied.\n"
    assert (working_directory / "b.txt").read_text() == "plum"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    dist_directory = tmp_path_factory.mktemp("dist")
    run_process("uv", "build", "--out-dir", dist_directory, ROOT)  # uv builds the wheel from the sdist.
    return {
        "wheel": next(dist_directory.glob("*.whl")),
        "sdist": next(dist_directory.glob("*.tar.gz")),
        "git": f"git+{ROOT.as_uri()}",
    }


def install_with_pip(python, source, directory):
    run_process(python, "-m", "venv", directory)
    run_process(
        directory / "bin/python",
        "-m",
        "pip",
        "install",
        "--no-compile",
        "--constraint",
        ROOT / "constraints.txt",
        source,
    )
    return directory / "bin"


def install_with_uv_tool(python, source, directory):
    variables = f"UV_TOOL_DIR={directory / 'tools'}", f"UV_TOOL_BIN_DIR={directory / 'bin'}"
    run_process(
        "env",
        *variables,
        "uv",
        "tool",
        "install",
        "--python",
        python,
        "--constraints",
        ROOT / "constraints.txt",
        source,
    )
    return directory / "bin"


@pytest.mark.parametrize("python", os.environ.get("PYTHONS", sys.executable).split())
@pytest.mark.parametrize("install", [install_with_pip, install_with_uv_tool])
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installed_package_runs_task_with_approval(tmp_path, sources, source, install, python):
    bin_directory = install(python, sources[source], tmp_path / "install")
    check_approved_copy(bin_directory, tmp_path / "work")

    installed_packages = {
        path.name.partition("-")[0] for path in (tmp_path / "install").glob("**/site-packages/*.dist-info")
    }
    assert "mcp" in installed_packages
    assert not installed_packages & {
        "numpy",
        "xllamacpp",
        "markdownify",
        "opentelemetry_sdk",
        "temporalio",
        "psycopg",
        "pytest",
    }
    no_model_process = run_process(
        bin_directory / "doorkeep", "run", "Hello.", cwd=tmp_path / "work", expected_exit_code=2
    )
    assert all(hint in no_model_process.stderr for hint in ("OPENROUTER_API_KEY", "LLM_BASE_URL", "[local]"))


def test_wheel_contains_all_tracked_files(sources):
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    tracked_paths = run_process("git", "ls-files", "src", "servers", cwd=ROOT).stdout.split()
    assert {name.partition("/")[2] for name in tracked_paths} <= set(names)
    assert "doorkeep/py.typed" in names
