"""The properties that performance depends on, asserted without timing."""

import gc
import weakref

import httpx2
import pytest

from doorkeep.models.transport import Transport
from support.endpoint import call_reply, text_reply


def test_explain_of_bundled_tool_imports_no_sdk(project, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    process = project.run_command("explain", "files.write_file")
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.stdout.startswith("ask") and "doorkeep.host" in imported_modules
    assert not imported_modules & {"mcp", "openai"}


async def test_lazy_bundled_server_offers_same_tools_before_and_after_start(project):
    project.configure({"files": {"bundled": "files", "start": "lazy"}})
    (project.cwd / "a.txt").write_text("Kiel")
    project.add_replies(call_reply("files__read_file", {"path": "a.txt"}), text_reply("Done."))
    await project.run()
    tools_before, tools_after = (request["tools"] for request in project.endpoint.requests)
    assert tools_before == tools_after and "Kiel" in project.get_tool_results()[0]


@pytest.fixture
def disabled_gc():
    gc.disable()
    yield
    gc.enable()


async def test_request_is_freed_without_garbage_collection(project, monkeypatch, disabled_gc):
    """Each request references the whole history, and the command rarely runs the garbage collector."""
    request_references = []
    send_request = Transport.handle_async_request

    async def record_request(self, request: httpx2.Request):
        request_references.append(weakref.ref(request))
        return await send_request(self, request)

    monkeypatch.setattr(Transport, "handle_async_request", record_request)
    project.add_replies(text_reply("Done."))
    await project.run()
    assert [reference() for reference in request_references] == [None]


@pytest.mark.parametrize("argv", [["--help"], ["servers", "--help"], ["grants"], ["servers", "list"]], ids=" ".join)
def test_quick_command_imports_no_heavy_module(project, monkeypatch, argv):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    process = project.run_command(*argv)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "click" in imported_modules
    assert not imported_modules & {"doorkeep.host", "mcp", "openai", "httpx2", "rich", "prompt_toolkit"}
