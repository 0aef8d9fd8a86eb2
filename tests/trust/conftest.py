import pytest

from doorkeep import Host
from doorkeep.calls import Tool
from support.decisions import decide_call
from support.endpoint import call_reply
from support.project import define_tool


@pytest.fixture
def get_decision(tmp_path):
    """Decides a call under a server's settings without starting it. `tmp_path` is the working directory."""

    def get_decision(arguments, *rules, tool=None, typed=(), allow=(), **settings):
        entry = {"command": "never-started", "rules": list(rules), **settings}
        host = Host.from_config({"servers": {"probe": entry}}, cwd=tmp_path)
        policy = host._registry.policies["probe"]
        definition = tool or define_tool("write")
        return decide_call(policy, Tool("probe", definition["name"], definition), arguments, typed=typed, allow=allow)

    return get_decision


@pytest.fixture
def run_call(project):
    """Starts a run in which the model makes one call. The result's status is `paused` if the call needs approval."""

    async def run_call(host, arguments=None, tool="write", task="Do it.", **options):
        request_count = len(project.endpoint.requests)
        project.endpoint.replies[request_count:] = [call_reply(f"probe__{tool}", arguments or {}), "Done."]
        return await host.run(task, **options)

    return run_call


class ScriptedApprover:
    """Returns `answers` in order, then False. A callable answer is called with the request."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.requests = []

    async def __call__(self, request):
        self.requests.append(request)
        answer = self.answers.pop(0) if self.answers else False
        return answer(request) if callable(answer) else answer


@pytest.fixture
def create_approver():
    return ScriptedApprover


@pytest.fixture
def create_reviewer():
    """A reviewer has the same signature as an approver."""
    return ScriptedApprover
