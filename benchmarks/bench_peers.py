"""Measures doorkeep and other MCP agent hosts, and prints Markdown tables. Requires Linux or macOS."""

import argparse
import asyncio
import json
import os
import pty
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from peers.endpoint import Endpoint, Workload

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS_DIRECTORY = ROOT / "benchmarks" / "peers"

SDK_REQUIREMENTS = ["mcp==2.4.1", "openai==3.80.0", "pydantic==2.14.4"]
PEER_REQUIREMENTS = {
    "openai-agents": ["openai-agents==0.30.0", *SDK_REQUIREMENTS],
    "pydantic-ai": ["pydantic-ai-slim[openai,mcp]==2.85.0", "fastmcp-slim==4.2.12", *SDK_REQUIREMENTS],
    "agno": ["agno[openai,mcp]==3.1.10", "fastmcp==4.2.12", *SDK_REQUIREMENTS],
    "fast-agent": ["fast-agent-mcp==0.10.48"],  # This package pins its own SDK versions.
}
DOORKEEP_REQUIREMENTS = ["--constraint", str(ROOT / "constraints.txt"), "--editable", str(ROOT)]
DOORKEEP_HOSTS = ["command", "library"]
HOSTS = [*DOORKEEP_HOSTS, *PEER_REQUIREMENTS, "bare-python"]
PARTS = ["compare", "quick", "growth"]

WORKLOADS = {
    "start": Workload("Start", server_count=3, start_seconds=0.5, tool_count=4, step_count=1),
    "loop": Workload("Loop", tool_count=40, step_count=90),
    "stream": Workload("Stream", word_count=20_000),
    "many": Workload("Many", run_count=200, step_count=5, model_latency=0.05),
    "fan-out": Workload("Fan-out", step_count=5, calls_per_step=8, call_latency=0.2),
    "large": Workload("Large result", step_count=1, result_size=20_000_000),
    "writes": Workload("Loop, side effects", tool_count=40, step_count=90, operation="write"),
    "trickle": Workload("Stream, unbatched", word_count=20_000, events_per_chunk=1),
}
# The `Workload` field that is multiplied by ten, and its initial value.
SCALED_FIELDS = {
    "start": ("server_count", 3),
    "loop": ("step_count", 90),
    "stream": ("word_count", 20_000),
    "many": ("run_count", 200),
    "fan-out": ("calls_per_step", 8),
    "large": ("result_size", 6_000_000),  # doorkeep rejects a message over 64 MB.
}
CHAT_PROMPT = b">"
# Each case has the arguments, the expected exit code, and an expected substring of the output.
COMMAND_CASES = [
    ("--help", 0, "Usage"),
    ("sessions", 0, "Do task"),
    ("explain s0.s0_write --config bench.yaml", 0, "run"),
    ("explain files.read_file", 0, "run"),
    ("run task --config invalid.yaml", 2, "max_steps"),
]


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    request_bytes: float


def install_host(host, python):
    """Install `host` in its own venv unless that is up to date, and return the venv's bin directory."""
    is_peer = host in PEER_REQUIREMENTS
    requirements = PEER_REQUIREMENTS.get(host, DOORKEEP_REQUIREMENTS)
    venv = ROOT / ".build" / "bench" / (host if is_peer else "doorkeep")
    python_version = subprocess.check_output([python, "-VV"], text=True)
    constraints = None if is_peer else (ROOT / "constraints.txt").read_text()
    stamp = repr([python_version, requirements, constraints])
    stamp_path = venv / "done"
    if not stamp_path.exists() or stamp_path.read_text() != stamp:
        print(f"Installing {venv}", file=sys.stderr)
        subprocess.run([python, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-qq", "--disable-pip-version-check", *requirements], check=True)
        stamp_path.write_text(stamp)
    return venv / "bin"


def prepare_bin_directories(hosts, options):
    bin_directories = {}
    for host in [*hosts, *DOORKEEP_HOSTS]:
        if options.doorkeep_python and host not in PEER_REQUIREMENTS:
            bin_directories[host] = options.doorkeep_python.absolute().parent
        else:
            bin_directories[host] = install_host(host, options.python)
    return bin_directories


class Benchmark:
    def __init__(self, hosts, bin_directories, round_count, directory):
        self.hosts = hosts
        self.bin_directories = bin_directories
        self.round_count = round_count
        self.directory = directory
        self.python = bin_directories["library"] / "python"
        self.doorkeep = bin_directories["command"] / "doorkeep"
        # No other variable is inherited: no API key, proxy, exporter or PYTHONDONTWRITEBYTECODE.
        self.environment = {
            "PATH": os.defpath,
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "HOME": str(directory),
            "DO_NOT_TRACK": "1",
            "DOORKEEP_HOME": str(directory / "home"),
            "PYDANTIC_AI_NO_BANNER": "1",
            "AGNO_TELEMETRY": "false",
        }

    def build_server_entries(self, workload):
        entries = {}
        for index in range(workload.server_count):
            name = f"s{index}"
            arguments = ["-S", SCRIPTS_DIRECTORY / "server.py", name, workload.tool_count, workload.start_seconds]
            entries[name] = {"command": str(self.python), "args": list(map(str, arguments))}
        return entries

    def write_config(self, servers, url):
        trusted_servers = {
            name: entry | {"trust": "trusted", "rules": [{"allow": f"{name}_write"}]} for name, entry in servers.items()
        }
        config = {
            "models": {"bench": {"id": "bench", "base_url": url}},
            "limits": {"max_steps": 1000},
            "servers": trusted_servers,
        }
        (self.directory / "bench.yaml").write_text(json.dumps(config))

    def prepare_command(self, host, workload, url):
        """Write the input files for `workload`, and return the argv that runs it on `host`."""
        servers = self.build_server_entries(workload)
        self.write_config(servers, url)
        if host != "command":
            module_suffix = "doorkeep" if host == "library" else host.replace("-", "_")
            job = {"url": url, "servers": servers, "runs": workload.run_count}
            script_path = SCRIPTS_DIRECTORY / f"with_{module_suffix}.py"
            return [self.bin_directories[host] / "python", script_path, json.dumps(job)]
        tasks = [f"Do task {index}." for index in range(workload.run_count)]
        if len(tasks) == 1:
            arguments = ["run", *tasks]
        else:
            (self.directory / "tasks.jsonl").write_text("".join(json.dumps({"task": task}) + "\n" for task in tasks))
            arguments = ["batch", "tasks.jsonl", "--concurrency", str(len(tasks)), "--name", str(time.time())]
        return [self.doorkeep, *arguments, "--config", "bench.yaml"]

    async def time_command(self, argv, expected_exit_code=0):
        timer_argv = [self.python, "-S", SCRIPTS_DIRECTORY / "time_command.py", *argv]
        with tempfile.TemporaryFile("w+") as stderr_file:
            process = await asyncio.create_subprocess_exec(
                *timer_argv, cwd=self.directory, env=self.environment, stdout=subprocess.PIPE, stderr=stderr_file
            )
            stdout, _ = await process.communicate()
            stderr_file.seek(0)
            report = json.loads(stdout) | {"stderr": stderr_file.read()}
        exit_code = report["exit_code"]
        assert exit_code == expected_exit_code, f"{argv[:2]} exited with code {exit_code}:\n{report['stderr'][-3000:]}"
        return report

    async def measure_workload(self, host, workload):
        endpoint = Endpoint(workload)
        server = await asyncio.start_server(endpoint.handle_connection, "127.0.0.1", 0, backlog=4096, limit=1 << 20)
        async with server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
            report = await self.time_command(self.prepare_command(host, workload, url))
        endpoint.verify_runs(report["stdout"])
        if workload.start_seconds:
            seconds = report["total_seconds"]
        else:
            seconds = report["last_output_time"] - endpoint.first_request_time
        print(f"{workload.title}, {host}: {seconds:.3f} s, {report['megabytes']:.0f} MB", file=sys.stderr)
        return Measurement(seconds, report["megabytes"], endpoint.request_bytes)

    async def measure_medians(self, cases):
        """Return a median `Measurement` per (host, workload) case. Each round starts with a different case."""
        samples = {case: [] for case in cases}
        for round_index in range(self.round_count):
            offset = round_index % len(cases)
            for case in cases[offset:] + cases[:offset]:
                samples[case].append(await self.measure_workload(*case))
        return [Measurement(*map(median, zip(*samples[case], strict=True))) for case in cases]

    async def compare_hosts(self, workload_names):
        rows = []
        for name in workload_names:
            workload = WORKLOADS[name]
            medians = await self.measure_medians([(host, workload) for host in self.hosts])
            seconds, megabytes, _ = zip(*medians, strict=True)
            rows.append(self.build_comparison_row(f"{workload.title}, s", seconds, ".2f"))
            if name in ("start", "large"):
                rows.append(self.build_comparison_row(f"{workload.title}, MB", megabytes, ".0f"))
        ratio_headers = [f"Best peer ÷ {host}" for host in self.list_ratio_hosts()]
        print_table(["Workload", *self.hosts, *ratio_headers], rows)

    def list_ratio_hosts(self):
        has_peers = any(host in PEER_REQUIREMENTS for host in self.hosts)
        return [host for host in self.hosts if host in DOORKEEP_HOSTS] if has_peers else []

    def build_comparison_row(self, title, values, format_spec):
        value_by_host = dict(zip(self.hosts, values, strict=True))
        peer_values = [value for host, value in value_by_host.items() if host in PEER_REQUIREMENTS]
        ratios = [f"**{min(peer_values) / value_by_host[host]:.2f}**" for host in self.list_ratio_hosts()]
        return [title, *(format(value, format_spec) for value in values), *ratios]

    async def measure_scaling(self, workload_names):
        rows = []
        for name in workload_names:
            if name not in SCALED_FIELDS:
                continue
            field, size = SCALED_FIELDS[name]
            cases = [("library", replace(WORKLOADS[name], **{field: size * factor})) for factor in (1, 10)]
            baseline, scaled = await self.measure_medians(cases)
            row = [WORKLOADS[name].title, f"{field}: {size:,} → {size * 10:,}"]
            for baseline_value, scaled_value, format_spec in zip(baseline, scaled, (".2f", ".0f", ",.0f"), strict=True):
                ratio = scaled_value / baseline_value
                row.append(f"{baseline_value:{format_spec}} → {scaled_value:{format_spec}} (x{ratio:.1f})")
            rows.append(row)
        print_table(["Workload", "Size", "Seconds", "Peak MB", "Bytes sent to the model"], rows)

    async def measure_commands(self):
        await self.measure_workload("command", WORKLOADS["start"])  # This stores a session and caches the tool list.
        (self.directory / "invalid.yaml").write_text("limits: {max_step: 3}")
        durations = defaultdict(list)
        for _ in range(self.round_count * 3):
            for arguments, expected_exit_code, expected_text in COMMAND_CASES:
                report = await self.time_command([self.doorkeep, *arguments.split()], expected_exit_code)
                assert expected_text in report["stdout"] + report["stderr"], report
                durations[f"`doorkeep {arguments}`"].append(report["total_seconds"])
            durations["`doorkeep chat`, until its prompt"].append(self.time_chat_prompt())
        print_table(["Command", "Seconds"], [[title, f"{median(samples):.2f}"] for title, samples in durations.items()])

    def time_chat_prompt(self):
        master_fd, terminal_fd = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd)
        argv = [self.doorkeep, "chat", "--config", "bench.yaml"]
        output = b""
        start_time = time.monotonic()
        with subprocess.Popen(
            argv, cwd=self.directory, env=self.environment, start_new_session=True, **streams
        ) as chat:
            os.close(terminal_fd)
            while CHAT_PROMPT not in output:
                chunk = os.read(master_fd, 4096)
                if not chunk:
                    sys.exit(f"The chat exited before it printed its prompt: {output}")
                output += chunk
            seconds = time.monotonic() - start_time
            chat.kill()
        os.close(master_fd)
        return seconds


def print_table(headers, rows):
    for row in [headers, ["---"] * len(headers), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=HOSTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--python", default=sys.executable, help="the interpreter for the venvs (default: this one)")
    parser.add_argument(
        "--doorkeep-python",
        type=Path,
        help="the interpreter of a venv in which doorkeep is installed, to measure it instead of this checkout",
    )
    return parser.parse_args()


async def main():
    options = parse_options()
    hosts = options.hosts if "compare" in options.parts else DOORKEEP_HOSTS
    bin_directories = prepare_bin_directories(hosts, options)
    # /tmp may be a tmpfs, on which the journal's fsync calls would take no time.
    (ROOT / ".build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / ".build") as directory:
        benchmark = Benchmark(hosts, bin_directories, options.rounds, Path(directory))
        version = subprocess.check_output([benchmark.python, "-V"], text=True).strip()
        print(
            f"{version}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, medians of {options.rounds} rounds.\n"
        )
        for host in hosts:
            await benchmark.measure_workload(host, Workload("Warm-up", step_count=1))  # This compiles the bytecode.
        for part in options.parts:
            match part:
                case "compare":
                    await benchmark.compare_hosts(options.workloads)
                case "quick":
                    await benchmark.measure_commands()
                case "growth":
                    await benchmark.measure_scaling(options.workloads)


if __name__ == "__main__":
    asyncio.run(main())
