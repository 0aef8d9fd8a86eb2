"""An inaccessible path is reported with its cause, and is never treated as missing.

A symlink loop simulates a permission error, which the root user cannot get.
"""

import errno
import json
import os

import pytest

from doorkeep import UsageError
from doorkeep.config import directories
from doorkeep.evals.cases import load_cases
from doorkeep.models import local
from doorkeep.testing import assert_cases
from support.faulty_peer import Peer

CAUSE = os.strerror(errno.ELOOP)


def create_symlink_loop(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(path.name)
    return path


def write_case(project, **case):
    project.configure({})
    path = project.directory / "paths.eval.yaml"
    path.write_text(json.dumps({"task": "Do it.", "config": "config.yaml", "replies": ["Done."], **case}))
    return path


async def test_inaccessible_login_fails_only_its_server(project):
    create_symlink_loop(directories.get_state_directory() / "logins")
    peer, notices = Peer(project.directory / "peer", "modern-http"), []
    project.configure({"peer": peer.build_entry(), "probe": project.probe.build_entry()})
    try:
        async with project.create_host() as host:
            assert {tool.server for tool in await host.tools(notices.append)} == {"probe"}
    finally:
        peer.stop_listening()
    assert any(CAUSE in notice.text for notice in notices)
    assert peer.read_log("received") == []
    logout = project.run_command("servers", "logout", "peer", "--config", project.config_path)
    assert logout.returncode != 0
    assert CAUSE in logout.stderr


async def test_inaccessible_model_file_is_reported(project, monkeypatch):
    monkeypatch.setattr(local, "is_installed", lambda: True)
    project.configure({})
    with pytest.raises(UsageError, match=CAUSE):
        await project.run(model=f"local/{create_symlink_loop(project.cwd / 'model.gguf')}")


async def test_inaccessible_file_does_not_pass_as_absent_in_eval(project):
    create_symlink_loop(project.cwd / "output")
    case_path = write_case(project, cwd="work", expect={"files": {"output/a.txt": False}})
    with pytest.raises(AssertionError, match=CAUSE):
        await assert_cases(case_path)


async def test_inaccessible_eval_cwd_is_reported(project):
    create_symlink_loop(project.directory / "loop")
    with pytest.raises(UsageError, match=CAUSE):
        await assert_cases(write_case(project, cwd="loop"))


def test_unreadable_directory_of_eval_cases_is_reported(project, monkeypatch):
    write_case(project)
    scandir = os.scandir

    def scandir_or_deny(path):
        if os.path.samefile(path, project.cwd):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_or_deny)
    with pytest.raises(UsageError, match="work: Permission denied"):
        load_cases([project.directory])
