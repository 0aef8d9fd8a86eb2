"""A working directory with a configuration, a probe server and a scripted endpoint, and the command run in it."""

import json
import subprocess
import sys
import time
from pathlib import Path

from doorkeep import Host

COMMAND = [sys.executable, "-m", "doorkeep"]


def define_tool(name, *, read_only=False, open_world=None, description="A tool.", **schema):
    annotations = {"readOnlyHint": read_only} | ({} if open_world is None else {"openWorldHint": open_world})
    schema = {"type": "object", **schema}
    return {"name": name, "description": description, "inputSchema": schema, "annotations": annotations}


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


class Probe:
    """By default it has `read`, marked read-only, and `write`."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        self.write_config([define_tool("read", read_only=True), define_tool("write")])

    def write_config(self, tools, instructions="", results=None):
        content = {"tools": tools, "instructions": instructions, "results": results or {}}
        (self.directory / "server.json").write_text(json.dumps(content))

    def build_entry(self, **settings):
        script = Path(__file__).with_name("probe_server.py")
        return {"command": sys.executable, "args": ["-S", str(script), str(self.directory)], **settings}

    def read_log(self, name):
        path = self.directory / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    @property
    def calls(self):
        return [(record["tool"], record["arguments"]) for record in self.read_log("calls")]


class Project:
    """The `project` fixture. Its configuration, `config_path`, is outside its working directory, `cwd`."""

    def __init__(self, directory, endpoint):
        self.directory, self.endpoint = directory, endpoint
        self.cwd = directory / "work"
        self.cwd.mkdir()
        self.config_path = directory / "config.yaml"
        self.probe = Probe(directory / "probe")
        self.configure()

    def configure(self, servers=None, model=None, **settings):
        """By default: the endpoint as the model `main`, and the probe as the untrusted server `probe`."""
        main = {"base_url": self.endpoint.url, "id": "test-model", **(model or {})}
        config = {"model": "main", "servers": {"probe": self.probe.build_entry()} if servers is None else servers}
        config |= settings | {"models": {"main": main, **settings.get("models", {})}}
        self.config_path.write_text(json.dumps(config, indent=1))

    def configure_trusted(self, **settings):
        self.configure({"probe": self.probe.build_entry(trust="trusted")}, **settings)

    def add_replies(self, *replies):
        self.endpoint.replies += replies

    def create_host(self, **options):
        return Host.from_config(self.config_path, cwd=self.cwd, **options)

    async def run(self, task="Do it.", **options):
        async with self.create_host() as host:
            return await host.run(task, **options)

    def run_command(self, *argv, stdin="", cwd=None, timeout=90):
        """Without a terminal, and with no --config unless it is in `argv`."""
        argv = [*COMMAND, *map(str, argv)]
        process = subprocess.run(
            argv, cwd=cwd or self.cwd, input=stdin, capture_output=True, text=True, timeout=timeout
        )
        assert "Traceback" not in process.stderr, process.stderr
        return process

    def run_json(self, *argv, **options):
        """The exit code, and what the command printed with --json."""
        process = self.run_command(*argv, "--json", **options)
        assert process.stdout, process.stderr
        return process.returncode, json.loads(process.stdout)

    def get_tool_results(self, request=-1):
        """The tool results in a request that the model was sent."""
        return [
            request["content"] for request in self.endpoint.requests[request]["messages"] if request["role"] == "tool"
        ]

    def get_offered_names(self, request=-1):
        return [request["function"]["name"] for request in self.endpoint.requests[request].get("tools", [])]
