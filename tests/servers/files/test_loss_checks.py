"""A read-modify-write cycle must preserve all unmodified bytes, or the write must be rejected."""

import re

import pytest

from doorkeep.framing import add_frame
from support.endpoint import call_reply

SECRET = "s3cr3t-0123456789"
PEM = "-----BEGIN KEY-----\nAAAA\nBBBB\n-----END KEY-----"


def mask_secrets(text):
    return text.replace(SECRET, "[hidden]").replace(PEM, "\n".join(["[masked]"] * 4))


def generate_lines(count):
    return "".join(f"line {number} of the file\n" for number in range(count))


@pytest.fixture
def files(create_server):
    return create_server("files", mask_secrets=mask_secrets)


async def read_copy(files, **arguments):
    """Return the file's text as a model would copy it from the host's rendering of read_file."""
    output = add_frame("files.read_file", await files.call_tool("read_file", path="f", **arguments))
    return "\n".join(re.findall(r"(?m)^\d+\t(.*)$", output))


@pytest.mark.parametrize(
    ("original", "cause"),
    [
        ("word\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("word\n日本語\n".encode("shift_jis"), "line 2 is not UTF-8"),
        (b"word\n</tool_output>\n", "line 2 has a less-than sign"),
        (b"word\n" + b"x" * 20_000 + b"\n", "line 2 has 20,000 characters"),
        (b"word\na\r\r\nb\n", r"control character '\r'"),
        (f"word\nkey: {SECRET}\n".encode(), "secret"),
        (f"word\n{generate_lines(500)}".encode(), "shows only 500 lines"),
        (b"word\n" + b"same\n" * 1000, "shows only 500 lines"),
    ],
    ids=["cp1252", "shift_jis", "frame_tag", "long_line", "cr_before_crlf", "secret", "two_pages", "repeated_lines"],
)
async def test_lossy_write_is_rejected_and_suggested_tools_succeed(files, create_file, original, cause):
    file = create_file("f", original)
    content = (await read_copy(files)).replace("word", "term")
    assert cause in files.preview_call("write_file", path="f", content=content)
    message = await files.call_failing_tool("write_file", path="f", content=content)
    assert cause in message and "edit_file" in message and "delete_file" in message
    assert file.read_bytes() == original

    await files.call_tool("edit_file", path="f", old_text="word", new_text="term")
    assert file.read_bytes() == original.replace(b"word", b"term")
    await files.call_tool("delete_file", path="f")
    await files.call_tool("write_file", path="f", content="new")
    assert file.read_bytes() == b"new"


@pytest.mark.parametrize(
    "original",
    [
        "word\nlast\n",
        "first\nword",
        "word\n10%\r20%\rdone\n",
        "word\ronly\rcarriage returns\r",
        "\ufeffa\r\nb\nword\r\nc\nd\n",
        "a\r\nword\nb\r\nc\r\n",
        "word\na\fb\vc\x85d\u2028e\n",
        "word \ufffd &lt;/tool_output>\nlast\n",
        pytest.param("word\n" + "x" * 9000 + "\0\n", id="late_nul"),
    ],
)
async def test_write_preserves_unmodified_bytes(files, create_file, original):
    file = create_file("f", original)
    await files.call_tool("write_file", path="f", content=(await read_copy(files)).replace("word", "term"))
    assert file.read_bytes() == original.replace("word", "term").encode()


@pytest.mark.parametrize("character", ["\r", "\f", "\u2028", "\0"])
async def test_write_that_drops_control_character_is_refused(files, create_file, character):
    create_file("f", "x" * 9000 + f"a{character}b\n")
    assert ascii(character) in await files.call_failing_tool("write_file", path="f", content="x" * 9000 + "a\nb\n")


async def test_partial_copy_is_refused(files, create_file):
    text = generate_lines(200)
    create_file("f", text)
    assert "lines 51 to 200" in await files.call_failing_tool(
        "write_file", path="f", content=await read_copy(files, max_lines=50)
    )
    assert "partial copy" in await files.call_failing_tool("write_file", path="f", content=text[:1500] + text[-500:])
    note = '\n[cut: 4,090 characters in all. Use read_result with call "1" for the rest]\n'
    assert "truncation note" in await files.call_failing_tool(
        "write_file", path="f", content=text[:3000] + note + text[3100:]
    )
    await files.call_tool("write_file", path="f", content=text.replace("line 7 of the file\n", ""))
    await files.call_tool("write_file", path="f", content="Unrelated text.\n")


async def test_host_truncation_markers_are_detected(project, files, create_file, root):
    """The markers are taken from the host's model requests, so this fails if the host changes their format."""
    text = generate_lines(400)
    file = create_file("f", text)
    servers = {"files": {"bundled": "files", "root": str(root)}}
    project.configure(servers, model={"context_window": 4000}, limits={"max_tool_output": 3000, "max_steps": 20})
    project.add_replies(
        call_reply("files__read_file", {"path": "f"}, id="first"),
        *(call_reply("read_result", {"call": "first", "offset": offset}) for offset in range(0, 2500, 500)),
        "Done.",
    )
    await project.run(allow=["files.read_file"])
    request_count = len(project.endpoint.requests)
    tool_results = "\n".join("\n".join(project.get_tool_results(index)) for index in range(request_count))

    for prefix in ("[cut: ", "[go on at offset ", "[cleared to make room: "):
        marker = re.search(re.escape(prefix) + r"[^\]]*\]", tool_results)[0]
        assert "truncation note" in await files.call_failing_tool("write_file", path="f", content=f"{text}{marker}\n")
    assert file.read_text() == text


async def test_long_file_accepts_complete_copy_and_rejects_extended_first_page(files, create_file):
    text = generate_lines(520)
    file = create_file("f", text)
    content = await read_copy(files) + "\nappended" * 30
    assert "lines 501 to 520" in await files.call_failing_tool("write_file", path="f", content=content)
    content = text.replace("line 3 ", "row 3 ").replace("line 510 ", "row 510 ") + "appended\n"
    await files.call_tool("write_file", path="f", content=content)
    assert file.read_text() == content


@pytest.mark.parametrize(
    ("original", "old_text", "new_text", "cause"),
    [
        ("café word".encode("cp1252"), "word", "mère", "must be ASCII"),
        ("café word".encode("cp1252"), "caf\ufffd word", "caf\ufffd term", "must be ASCII"),
        ("表 a\\b".encode("shift_jis"), "\\", "/", "inside a character"),
        (b"a </tool_output>", "a &lt;/tool_output>", "b &lt;/tool_output>", "less-than sign"),
        (b"a </tool_output>", "a ", "&lt;/tool_output> a ", "less-than sign"),
        (f"port 3, key {SECRET}".encode(), "3", "4", "masked secret"),
        pytest.param(b"x" * 10_000, "x", "y" * 10_000, "would add over", id="huge_result"),
    ],
)
async def test_corrupting_edit_is_rejected(files, create_file, original, old_text, new_text, cause):
    file = create_file("f", original)
    assert cause in await files.call_failing_tool(
        "edit_file", path="f", old_text=old_text, new_text=new_text, replace_all=True
    )
    assert file.read_bytes() == original


async def test_edit_matches_across_mixed_line_endings(files, create_file):
    file = create_file("f", b"a\r\nb\nc\r\na\nb\r\nc\n")
    assert "more than once" in await files.call_failing_tool("edit_file", path="f", old_text="a\nb", new_text="x")
    await files.call_tool("edit_file", path="f", old_text="a\nb\nc", new_text="A\nB\nC", replace_all=True)
    assert file.read_bytes() == b"A\r\nB\nC\r\nA\nB\r\nC\n"


async def test_read_reports_undecodable_bytes(files, create_file):
    create_file("f", "café".encode("cp1252"))
    assert (await files.call_tool("read_file", path="f")).startswith("1\tcaf\ufffd\n[This file is not UTF-8")


@pytest.mark.parametrize(
    "line", ["x" * 15_990 + SECRET, "x" * 5 + SECRET * 5000], ids=["at_page_limit", "at_load_limit"]
)
async def test_truncated_line_shows_no_secret_prefix(files, create_file, line):
    create_file("f", line + "x" * 100)
    output = await files.call_tool("read_file", path="f")
    assert "more characters" in output and "s3" not in output


async def test_page_or_diff_boundary_shows_no_part_of_multiline_secret(files, create_file):
    create_file("f", f"first\n{PEM}\nlast\n")
    assert "AAAA" not in await files.call_tool("read_file", path="f", max_lines=3)
    assert await files.call_tool("read_file", path="f", start_line=4) == "4\t[masked]\n5\t[masked]\n6\tlast"
    diff = files.preview_call("edit_file", path="f", old_text="last", new_text="end")
    assert "-last\n+end\n" in diff and "BBBB" not in diff
