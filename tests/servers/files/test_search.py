"""The output of search_files and find_files, and the classification of secret files."""

import os
import subprocess
import sys
import unicodedata

import pytest

from doorkeep.config.secrets import MASK, Secrets
from doorkeep_servers import Options, build_server
from doorkeep_servers.files.search import BLOCK_BYTES

SECRET = "q7Zx93kdLm20vB"


@pytest.fixture
def masking_files(create_server):
    secrets = Secrets()
    secrets.add_value(SECRET)
    secrets.add_value("first line 1\nsecond line 2")
    return create_server("files", mask_secrets=secrets.mask_text)


async def test_excerpt_is_masked_before_it_is_truncated(masking_files, create_file):
    create_file("a.log", "first line 1\nsecond line 2\nneedle" + " " * 186 + SECRET)
    assert await masking_files.call_tool("search_files", regex="needle") == "a.log:3:needle" + " " * 186 + MASK[:8]


@pytest.mark.parametrize("template", ["login {}", "login (?={})", "{}|withheld"])
async def test_regex_cannot_probe_secret(masking_files, create_file, template):
    create_file("a.log", f"login {SECRET}")
    matching_output, mismatching_output = [
        await masking_files.call_tool("search_files", regex=template.format(guess)) for guess in ("q7", "q8")
    ]
    assert matching_output == mismatching_output


async def test_secret_files_and_their_backups_are_refused(files, create_file):
    names = [".mcp.json", "credentials.json", "gcp-credentials.json", "terraform.tfstate", "terraform.tfstate.backup"]
    names += [".env~", "#.env#", ".env.swp", ".env-old", ".env copy", ".tls.key.swp", "tls.key.bak.1", ".npmrc.orig"]
    names += ["credentials (1).json", ".credentials.json.swo"]
    for name in names:
        create_file(name, "hunter2")
        assert "allow_secrets" in await files.call_failing_tool("read_file", path=name)
    non_secret_names = [".env.example~", "credentials.py", "id_rsa.pub.bak", "main.tf", "notes.txt~"]
    for name in non_secret_names:
        create_file(name, "hunter2")
    assert await files.call_tool("search_files", regex="hunter") == "\n".join(
        f"{name}:1:hunter2" for name in non_secret_names
    )


async def test_undecodable_files_are_reported(files, create_file):
    create_file(".gitignore", "ignored.txt")
    create_file("ignored.txt", "café".encode("cp1252"))
    create_file("latin.txt", "café menu".encode("cp1252"))
    create_file("wide.txt", "café menu".encode("utf-16"))
    create_file("image.png", b"\0")
    create_file("valid.txt", "\ufffd")
    notes = [
        "[Not searched (UTF-16, not UTF-8): wide.txt]",
        "[Not valid UTF-8, so only ASCII text can match: latin.txt]",
    ]
    summary, *lines = (await files.call_tool("search_files", regex="café")).split("\n")
    assert "Nothing found" in summary
    assert lines == [notes[0], "[Not searched (binary, or UTF-16 without a byte order mark): image.png]", notes[1]]
    assert (await files.call_tool("search_files", regex="menu")).split("\n") == ["latin.txt:1:caf\ufffd menu", *notes]


@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's PATH_MAX")
async def test_unreadable_paths_are_reported(files, root):
    """A path that is too long fails for the superuser too, unlike one without permission bits."""
    name = "d" * 250
    code = f"import os\nfor _ in range(17): os.mkdir('{name}'); open('{'f' * 250}', 'w').close(); os.chdir('{name}')"
    subprocess.run([sys.executable, "-c", code], cwd=root, check=True)
    summary, note = (await files.call_tool("search_files", regex="needle")).split("\n")
    assert "Nothing found" in summary and note.startswith("[Not searched (File name too long): ")
    assert f"{name}, " in note and note.endswith("f]")


async def test_match_across_block_boundary_is_found(files, create_file):
    offsets = (BLOCK_BYTES, (1 << 16) + (1 << 20), BLOCK_BYTES + (1 << 20))
    for index, offset in enumerate(offsets):
        create_file(f"{index}.txt", " " * (offset - 3) + "needle")
    expected = "\n".join(f"{index}.txt:1:{' ' * 100}needle" for index in range(len(offsets)))
    assert await files.call_tool("search_files", regex="needle") == expected


@pytest.mark.parametrize("regex", [r"\Atwo\Z", r"two(?!\s)"])
async def test_regex_is_matched_against_each_line(files, create_file, regex):
    create_file("a.txt", "one\ntwo\nthree\n")
    assert await files.call_tool("search_files", regex=regex) == "a.txt:2:two"


@pytest.mark.parametrize(("stored_form", "glob_form"), [("NFD", "NFC"), ("NFC", "NFD")])
async def test_glob_matches_either_unicode_normalization(files, create_file, root, stored_form, glob_form):
    create_file(unicodedata.normalize(stored_form, "résumé.txt"))
    assert [await files.call_tool("find_files", glob=unicodedata.normalize(glob_form, "résumé*"))] == os.listdir(root)


def test_inaccessible_root_error_includes_cause(root):
    (root / "loop").symlink_to("loop")
    with pytest.raises(ValueError, match="Cannot access the root"):
        build_server("files", Options(root / "loop"))
