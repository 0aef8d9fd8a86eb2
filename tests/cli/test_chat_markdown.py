import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from doorkeep.cli.chat.markdown import MarkdownStream, render_markdown

FRAGMENTS = [
    *("\x1b[2J", "\x1b]8;;x\x07", "\x9b", "\r", "\x01", "\u202e", "&#27;", "&#x202e;", "<http://a/%1b%5b2J>", "\ud800"),
    *(
        "[red]",
        "[/]",
        "[a](",
        ")",
        "![",
        "]",
        "<b>",
        "</kbd>",
        "`",
        "```",
        "~~~",
        "**",
        "# ",
        "> ",
        "- ",
        "1. ",
        "    ",
    ),
    *("|a|b|\n|-|-|\n", "|", "\n", "\n\n", "word ", "漢字"),
]


def split_blocks(text, chunk_size):
    blocks = []
    stream = MarkdownStream(lambda block, is_continuation: blocks.append(block))
    for offset in range(0, len(text), chunk_size):
        stream.feed_text(text[offset : offset + chunk_size])
        assert len(stream.pending_text) < 2000
    stream.flush()
    return blocks


@pytest.fixture(autouse=True)
def color_terminal(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")


def render_plain_text(text, width=80):
    return re.sub(r"\x1b\[[\d;]+m", "", "\n".join(render_markdown(text, width)))


@settings(max_examples=150)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join), st.integers(1, 9))
def test_output_has_no_control_characters_and_is_independent_of_chunk_size(text, chunk_size):
    assert split_blocks(text, chunk_size) == split_blocks(text, 10_000)
    for line in render_plain_text(text, 40).split("\n"):
        assert line.isprintable()
        assert cell_len(line) < 40


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[your bank](https://other.example/x)", "your bank (https://other.example/x)"),
        ("![a chart](https://other.example/x)", "!a chart (https://other.example/x)"),
        ("[a][1]\n\n[1]: https://other.example/x", "[a][1]\n\n[1]: https://other.example/x"),
        ("<!-- hidden --> List<T> [conceal]x[/conceal]", "<!-- hidden --> List<T> [conceal]x[/conceal]"),
        ("one\ntwo", "one\ntwo"),
    ],
)
def test_link_targets_html_and_line_breaks_stay_visible(text, expected):
    assert render_plain_text(text) == expected


def test_narrow_table_preserves_every_character():
    assert render_plain_text(f"|a|b|\n|-|-|\n|{'x' * 90}|{'y' * 90}|", 40).count("x") == 90


def test_blank_line_ends_block_except_in_code_fence_or_list_item():
    blocks = ["Intro\n\n", "````md\n```\n\nstill code\n````\n\n", "1. One\n\n   more\n\n", "End\n"]
    assert split_blocks("".join(blocks).rstrip(), 3) == blocks


@pytest.mark.parametrize("text", ["x " * 20_000, "x" * 20_000, "```\n" + "x = 1\n" * 20_000, "- x\n" * 20_000], ids=len)
def test_long_block_is_split_into_bounded_chunks_without_loss(text):
    blocks = split_blocks(text, 50)
    assert max(map(len, blocks)) < 7000
    assert "".join(blocks).count("x") == 20_000
    assert all(block.startswith("```") == text.startswith("```") for block in blocks)
