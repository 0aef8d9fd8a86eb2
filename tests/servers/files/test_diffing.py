import difflib
import random

import pytest

from doorkeep_servers.files.diffing import find_changes

LINE_COUNT = 30_000
UNIQUE_LINES = [f"line {number}\n" for number in range(LINE_COUNT)]


def test_changes_reproduce_new_lines():
    generator = random.Random(1)
    for _ in range(2000):
        old, new = (generator.choices("abc", k=generator.randrange(20)) for _ in range(2))
        patched_lines = list(old)
        for change in reversed(find_changes(old, new)):
            patched_lines[change.old_start : change.old_end] = new[change.new_start : change.new_end]
        assert patched_lines == new


def test_small_diff_equals_difflib_output(files, create_file):
    old = UNIQUE_LINES[:60]
    new = ["first\n", *old[:10], "changed\n", *old[11:15], *old[17:40], "added\n", *old[40:59]]
    create_file("f", "".join(old))
    expected = "".join(difflib.unified_diff(old, new, "a/f", "b/f"))
    assert files.preview_call("write_file", path="f", content="".join(new)) == expected


@pytest.mark.parametrize(
    "old",
    [UNIQUE_LINES, [f"{number % 150}\n" for number in range(LINE_COUNT)], ["a\n", "b\n"] * (LINE_COUNT // 2)],
    ids=["unique", "repeated", "alternating"],
)
def test_reordering_has_linear_complexity(old):
    class CountedLine(str):
        def __hash__(self):
            nonlocal hash_count
            hash_count += 1
            return str.__hash__(self)

    hash_count = 0
    old = list(map(CountedLine, old))
    assert find_changes(old, random.Random(1).sample(old, LINE_COUNT))
    assert hash_count < 30 * LINE_COUNT


def test_large_reordering_gets_summary_and_first_changes(files, create_file):
    create_file("f", "".join(UNIQUE_LINES))
    preview = files.preview_call(
        "write_file", path="f", content="".join(random.Random(1).sample(UNIQUE_LINES, LINE_COUNT))
    )
    assert "of the 30,000 lines of f" in preview and "Only their order changes" in preview
    assert "\n-line 0\n" in preview and preview.count("\n") < 300


def test_distant_edits_in_repeated_lines_produce_minimal_diff(files, create_file):
    lines = ["same\n"] * LINE_COUNT
    create_file("f", "".join(lines))
    lines[10] = lines[-10] = "other\n"
    assert files.preview_call("write_file", path="f", content="".join(lines)).count("-same\n+other\n") == 2
