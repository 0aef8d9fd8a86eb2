import json
from pathlib import Path

from doorkeep.config.editing import ConfigEditor
from doorkeep.config.settings import load_settings
from doorkeep.server_import import import_servers, parse_server_snippet


def test_each_server_gets_outcome_and_nothing_is_printed(tmp_path, capsys):
    config_path = tmp_path / "config.yaml"
    config_path.write_text("servers:\n  old: {command: x}\n")
    entries = {name: {"command": "y"} for name in ("old", "new", "optional")}
    entries["bad"] = {"url": "unix:///x"}
    document = parse_server_snippet(json.dumps(entries), Path("snippet"))
    editor = ConfigEditor(config_path)

    result = import_servers(editor, document, confirm=lambda name, entry: name != "optional")
    editor.save_file()

    outcomes = {server.name: server.outcome for server in result.servers}
    assert outcomes == {"old": "exists", "new": "added", "optional": "declined", "bad": "invalid"}
    servers = load_settings(config_path, tmp_path).servers
    assert {name: server.command for name, server in servers.items()} == {"old": "x", "new": "y"}
    assert tuple(capsys.readouterr()) == ("", "")
