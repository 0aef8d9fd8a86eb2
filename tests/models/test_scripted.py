import pytest

from doorkeep.errors import ModelError, UsageError
from doorkeep.messages import ToolUse
from doorkeep.models.client import Request
from doorkeep.models.lookup import open_model, resolve_model
from support.clients import USER_MESSAGE

SCRIPT = """
- {tool: list_files, text: Looking.}
- calls:
    - {tool: read_file, arguments: {path: a}}
    - {tool: read_file, arguments: {path: a}}
- Done.
"""


async def fetch_scripted_reply(directory, history):
    settings = resolve_model("script:s.yaml", {}, {}, directory)
    async with open_model(settings, cache_dir=directory, notify=print) as model:
        return await model.client.complete(Request("script", history))


async def test_reply_is_selected_by_history(tmp_path):
    (tmp_path / "s.yaml").write_text(SCRIPT)
    replies = []
    for _ in range(3):
        replies.append(await fetch_scripted_reply(tmp_path, [USER_MESSAGE, *(reply.message for reply in replies)]))
    assert [(reply.stop, reply.message.text) for reply in replies] == [
        ("tool_use", "Looking."),
        ("tool_use", ""),
        ("end", "Done."),
    ]
    assert replies[1].message.calls == [
        ToolUse(f"call_2_{call_number}", "read_file", {"path": "a"}) for call_number in (1, 2)
    ]
    with pytest.raises(ModelError, match=r"s\.yaml is exhausted: it has no reply 4") as exc_info:
        await fetch_scripted_reply(tmp_path, [reply.message for reply in replies])
    assert not exc_info.value.retryable


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "must be a list"),
        ("text: Hi", "must be a list"),
        ("[Hi, {txet: Hi}]", "reply 2, `txet`"),
        ("[{tool: a, arguments: [1]}]", "`arguments`"),
        ("[[Hi]]", "reply 1"),
    ],
)
async def test_malformed_script_error_includes_location(tmp_path, text, expected):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(UsageError, match=expected):
        await fetch_scripted_reply(tmp_path, [USER_MESSAGE])


async def test_missing_script_error_includes_path(tmp_path):
    with pytest.raises(UsageError, match=r"s\.yaml"):
        await fetch_scripted_reply(tmp_path, [USER_MESSAGE])
