"""An edit changes only the target entry, and a failed edit leaves the file unchanged."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from doorkeep.config.base import check_path_escapes
from doorkeep.config.editing import ConfigEditor
from doorkeep.config.reading import read_document
from doorkeep.errors import UsageError

LAYOUTS = [
    "",
    "# only a comment",
    "---\n",
    "model: x  # mine\n",
    "servers:\n",
    "servers:  # none yet\n\n# about limits\nlimits: {max_steps: 3}\n",
    "servers: {}  # none yet\nmodel: x\n",
    "servers: {a: {command: x}, b: {command: y},}\n",
    '{\n  "servers": {\n    "a": {"command": "x"}\n  }\n}\n',
    '{"model": "x"}',
    "servers:\r\n    a:\r\n        command: x  # why\r\n\r\n# end\r\n",
    "servers:\n  a:\n    command: x\n    args:\n    - |\n      # text\n\n  # about b\n"
    "  b:\n    command: y\n    env:\n# end",
    "servers:\n  a: &a {command: x}\n  b: *a\n  c:\n    <<: *a\nsystem: |\n  Grüß 🙂\n",
    "system: >\n  last\n  words\n",
    "servers:\n  a: {\n    command: x\n  }\n...\n",
]


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "config.yaml"


def apply_edit(config_path, action, *arguments):
    editor = ConfigEditor(config_path)
    action(editor, *arguments)
    editor.save_file()
    return config_path.read_bytes().decode()


@pytest.mark.parametrize("text", LAYOUTS)
def test_adding_server_preserves_comments_and_other_values(config_path, text):
    config_path.write_bytes(text.encode())
    original_data = read_document(config_path).data or {}
    entry = {"command": "uvx", "args": ["x", "${A:-b}"]}
    edited_text = apply_edit(config_path, ConfigEditor.set_value, ("servers", "new"), entry)
    assert read_document(config_path).data == original_data | {
        "servers": (original_data.get("servers") or {}) | {"new": entry}
    }
    assert ("\r\n" not in text) or "\n" not in edited_text.replace("\r\n", "")
    edited_text = apply_edit(config_path, ConfigEditor.remove_server, "new")
    assert all(line[line.index("#") :] in edited_text for line in text.splitlines() if "#" in line)
    assert (read_document(config_path).data["servers"] or {}) == (original_data.get("servers") or {})


def test_removing_server_preserves_adjacent_comments(config_path):
    template = "# top\nservers:\n  # about a\n{}\n  # about b\n  b: {{command:   'y'}}  # mine\n"
    config_path.write_text(template.format("  a:\n    command: x  # goes\n    env:\n"))
    assert apply_edit(config_path, ConfigEditor.remove_server, "a") == template.format("")


def test_replacing_value_preserves_trailing_comment(config_path):
    config_path.write_text("model: old  # mine\nsystem: x\n")
    assert apply_edit(config_path, ConfigEditor.set_value, ("model",), "new") == "model: new  # mine\nsystem: x\n"


SPECIAL_SCALARS = [
    "no",
    "~",
    "null",
    "1.10",
    "a: b",
    "#x",
    "- x",
    "?x",
    "*",
    "<<",
    "'",
    "a,b",
    "x\ny",
    " x",
    "@x/y",
    "C:\\x",
]
argument_strings = st.sampled_from(SPECIAL_SCALARS) | st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0$")
)


def is_valid_argument(argument):
    """Validation rejects a path that contains a control character, which test_config_loading.py covers."""
    try:
        check_path_escapes(argument)
    except ValueError:
        return False
    return True


@settings(max_examples=60)
@given(
    st.sampled_from(LAYOUTS),
    st.sampled_from(list(filter(str.isprintable, SPECIAL_SCALARS))),
    st.lists(argument_strings.filter(is_valid_argument)),
)
def test_server_name_and_arguments_round_trip(tmp_path_factory, text, name, args):
    config_path = tmp_path_factory.mktemp("edit") / "config.yaml"
    config_path.write_bytes(text.encode())
    apply_edit(config_path, ConfigEditor.set_value, ("servers", name), {"command": "x", "args": args})
    assert ConfigEditor(config_path).build_layer().config.servers[name].args == args


@pytest.mark.parametrize(
    ("action", "arguments", "message"),
    [
        (ConfigEditor.remove_server, ["a"], "anchor"),
        (ConfigEditor.set_value, [("servers", "doorkeep"), {"command": "x"}], "reserved for the built-in tools"),
        (ConfigEditor.set_value, [("servers", "c"), {"url": "nowhere"}], "http://"),
    ],
)
def test_invalid_edit_leaves_file_unchanged(config_path, action, arguments, message):
    text = "servers:\n  a: &a {command: x}\n  b: *a\n"
    config_path.write_text(text)
    with pytest.raises(UsageError, match=message):
        apply_edit(config_path, action, *arguments)
    assert (config_path.read_text(), os.listdir(config_path.parent)) == (text, [config_path.name])


def test_concurrent_modification_is_not_overwritten(config_path):
    editor = ConfigEditor(config_path)
    editor.set_value(("model",), "mine")
    config_path.write_text("model: theirs")
    with pytest.raises(UsageError, match="has changed since it was read"):
        editor.save_file()
    assert config_path.read_text() == "model: theirs"


def test_saving_user_config_sets_private_mode_and_preserves_symlink(home, config_path):
    config_path.write_text("system: x\n")
    config_path.chmod(0o664)
    apply_edit(config_path, ConfigEditor.set_value, ("model",), "a")
    assert config_path.stat().st_mode & 0o777 == 0o664
    symlink = home / "doorkeep.yaml"
    symlink.symlink_to(config_path)
    apply_edit(symlink, ConfigEditor.set_value, ("model",), "b")
    assert symlink.is_symlink()
    assert "model: b" in config_path.read_text()
    assert config_path.stat().st_mode & 0o777 == 0o600
