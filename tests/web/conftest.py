import json
import os
import re
import subprocess
from contextlib import ExitStack, contextmanager

import httpx2
import pytest

from support.project import COMMAND, wait_until

TOKEN = "a-token-for-the-tests-only"


class ApiClient(httpx2.Client):
    """A client of a `doorkeep serve` process."""

    def start_run(self, task="Do it.", **fields):
        response = self.post("/api/runs", json={"task": task, **fields})
        assert response.status_code == 202, response.text
        return response.json()["session"]

    def wait_for_result(self, session_id):
        """Wait until the run has ended or paused, and return its state."""
        self.read_events(session_id)
        return self.get(f"/api/runs/{session_id}").json()

    def answer_calls(self, session_id, *call_ids, approve=True, **fields):
        return self.post(f"/api/runs/{session_id}/answers", json={"calls": call_ids, "approve": approve, **fields})

    def read_events(self, session_id, **options):
        with self.stream_events(session_id, **options) as events:
            return list(events)

    @contextmanager
    def stream_events(self, session_id, **options):
        with self.stream("GET", f"/api/runs/{session_id}/events", **options) as response:
            yield parse_events(response.iter_lines())


def parse_events(lines):
    position = None
    for line in lines:
        name, _, value = line.partition(": ")
        if name == "id":
            position = int(value)
        elif name == "data":
            yield {"position": position, **json.loads(value)}
            position = None


@pytest.fixture
def serve(project):
    """A function that starts `doorkeep serve` with the project's configuration and returns an `ApiClient`."""
    log_path = project.directory / "serve.log"

    def start_server(*arguments, token=TOKEN):
        argv = [*COMMAND, "serve", "--config", project.config_path, "--port", "0", *arguments]
        environment = os.environ | {"DOORKEEP_TOKEN": token}
        with log_path.open("w") as log_file:
            process = subprocess.Popen(argv, cwd=project.cwd, env=environment, stdout=log_file, stderr=log_file)
        stack.enter_context(process)
        stack.callback(process.terminate)

        pattern = r"URL: (\S+)\n()" if token else r"URL: (\S+)\nToken: (\S+)\n"
        wait_until(lambda: re.search(pattern, log_path.read_text()) or process.poll() is not None)
        assert process.poll() is None, log_path.read_text()
        url, generated_token = re.search(pattern, log_path.read_text()).groups()
        token = token or generated_token

        client = ApiClient(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=60, trust_env=False)
        client.process = process
        client.token = token
        return stack.enter_context(client)

    with ExitStack() as stack:
        yield start_server
    log_text = log_path.read_text()
    assert "Traceback" not in log_text, log_text
    assert TOKEN not in log_text
