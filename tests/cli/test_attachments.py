import sys

import pytest

from doorkeep.cli.attachments import read_attachment, read_piped_input
from doorkeep.errors import UsageError

LEGACY_TEXTS = ["first\ncafé\n".encode("cp1252"), "first\n日本語\n".encode("shift_jis")]


def test_file_in_legacy_encoding_never_reaches_model(project):
    (project.cwd / "notes.txt").write_bytes(LEGACY_TEXTS[0])
    project.add_replies("Done.")
    process = project.run_command("run", "Summarise.", "--file", "notes.txt")
    assert process.returncode == 2
    assert "notes.txt is not UTF-8 at line 2" in process.stderr and "iconv" in process.stderr
    assert not project.endpoint.requests


@pytest.mark.parametrize("content", LEGACY_TEXTS)
def test_piped_input_in_legacy_encoding_is_refused(tmp_path, monkeypatch, content):
    (tmp_path / "input").write_bytes(content)
    with (tmp_path / "input").open() as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        with pytest.raises(UsageError, match="piped input is not UTF-8 at line 2"):
            read_piped_input()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_encodings_are_decoded(tmp_path, encoding):
    (tmp_path / "notes.txt").write_text("café 日本語", encoding=encoding)
    assert "\ncafé 日本語\n" in read_attachment("notes.txt", tmp_path)
