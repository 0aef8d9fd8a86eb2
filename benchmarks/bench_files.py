"""Measures searches in 50,000 files, with the bundled `files` server and with server-filesystem, both over stdio.

Requires `mcp-server-filesystem` on PATH.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import anyio
import mcp

FILE_COUNT = 50_000
MATCH_COUNT = 10
SAMPLE_COUNT = 5


def create_file_tree(root):
    """Create 550 directories of 1 KB files, and a 50-line .gitignore that matches none of them."""
    (root / ".gitignore").write_text("".join(f"*.ext{index}\nbuild{index}/\n" for index in range(25)))
    for index in range(FILE_COUNT):
        directory = root / f"package{index // 1000}" / f"module{index // 100}"
        directory.mkdir(parents=True, exist_ok=True)
        marker = "target" if index % (FILE_COUNT // MATCH_COUNT) == 0 else "other"
        (directory / f"{marker}{index}.py").write_text("value = compute(first, second)\n" * 32 + f"# {marker}\n")


async def measure_search(label, argv, tool_name, arguments):
    durations = []
    async with mcp.Client(mcp.StdioServerParameters(command=argv[0], args=argv[1:]), mode="legacy") as client:
        for _ in range(SAMPLE_COUNT + 1):
            start_time = time.perf_counter()
            result = await client.call_tool(tool_name, arguments)
            durations.append(time.perf_counter() - start_time)
            assert len(result.content[0].text.splitlines()) == MATCH_COUNT, result
    del durations[0]  # The first call only warms the caches.
    print(f"{label:32} median {statistics.median(durations):.2f} s ({min(durations):.2f} to {max(durations):.2f})")


async def main(root):
    create_file_tree(Path(root))
    bundled_argv = [sys.executable, "-c", "from doorkeep_servers.cli import main; main()", "files", "--root", root]
    reference_argv = ["mcp-server-filesystem", root]
    reference_arguments = {"path": root, "pattern": "**/target*"}
    await measure_search("server-filesystem, by name", reference_argv, "search_files", reference_arguments)
    await measure_search("files, by name", bundled_argv, "find_files", {"glob": "**/target*"})
    await measure_search("files, by content", bundled_argv, "search_files", {"regex": "target"})


if __name__ == "__main__":
    if not shutil.which("mcp-server-filesystem"):
        sys.exit("mcp-server-filesystem is not on PATH. Run: npm install -g @modelcontextprotocol/server-filesystem")
    with tempfile.TemporaryDirectory() as temp_directory:
        anyio.run(main, temp_directory)
