"""Runs the command in the test process, with a temporary home directory."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from doorkeep.cli import main
from doorkeep.config.settings import load_settings


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str


class CliRunner:
    def __init__(self, project, home, monkeypatch, capsys):
        self.cwd = project.cwd
        self.config_path = home / "doorkeep.yaml"
        self.home = project.directory / "user"
        self._monkeypatch = monkeypatch
        self._capsys = capsys
        monkeypatch.chdir(self.cwd)
        monkeypatch.setenv("HOME", str(self.home))
        monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
        # These functions change process-wide state, which pytest shares.
        for name in ("gc.freeze", "gc.set_threshold", "signal.signal"):
            monkeypatch.setattr(name, lambda *_: None)

    def __call__(self, *argv):
        self._monkeypatch.setattr(sys, "argv", ["doorkeep", *map(str, argv)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code or 0, *self._capsys.readouterr())

    def write_file(self, path: Path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        return path

    @property
    def config(self):
        return load_settings().config


@pytest.fixture
def cli_runner(project, home, monkeypatch, capsys):
    return CliRunner(project, home, monkeypatch, capsys)
