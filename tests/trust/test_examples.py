from pathlib import Path

import pytest

from doorkeep import Host
from doorkeep.config.layer import build_layer
from doorkeep.config.reading import read_document
from doorkeep_servers.sandbox import get_unavailable_reason

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "config"


@pytest.mark.parametrize("path", sorted(EXAMPLES_DIRECTORY.glob("*.yaml")), ids=lambda path: path.name)
def test_example_config_loads(path):
    layer = build_layer(read_document(path), allow_unset=True)
    assert (layer.config.servers or layer.config.models) and not layer.notes


async def test_bundled_example_policy_gives_expected_verdicts(tmp_path):
    pytest.importorskip("markdownify")
    cases = [
        ("files.read_file", {"path": "a"}, "allow"),
        ("files.write_file", {"path": "src/a.py"}, "allow"),
        ("files.edit_file", {"path": "src/../Makefile"}, "ask"),
        ("files.delete_file", {"path": "src/a.py"}, "ask"),
        ("shell.run_command", {"command": "git diff"}, "ask" if get_unavailable_reason() else "allow"),
        ("shell.run_command", {"command": "git diff; ls"}, "ask"),
        ("web.fetch", {"url": "https://docs.python.org/3/"}, "allow"),
        ("web.fetch", {"url": "https://docs.python.org.other.example/"}, "ask"),
        ("memory.recall", {}, "allow"),
        ("memory.remember", {"text": "a"}, "ask"),
    ]
    notices = []
    async with Host.from_config(EXAMPLES_DIRECTORY / "bundled.yaml", cwd=tmp_path) as host:
        await host.tools(notices.append)
        assert [
            (name, arguments, (await host.explain(name, arguments)).verdict) for name, arguments, _ in cases
        ] == cases
    assert notices == []
