from dataclasses import replace

import anyio
import pytest
from filelock import FileLock

from doorkeep.errors import ModelError, UsageError
from doorkeep.models import local

WEIGHTS_FILE = "model.safetensors"


@pytest.fixture
def prepare_model(mock_hub, tmp_path, notices):
    return lambda: local._prepare_default_model(tmp_path, notices.append)


@pytest.fixture
def staging_directory(mock_hub, tmp_path):
    directory = local.DEFAULT_SOURCE.get_staging_directory(tmp_path)
    directory.mkdir(parents=True)
    return directory


async def test_first_use_reports_size_and_stores_only_gguf(prepare_model, mock_hub, notices, tiny_gguf, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_for_a_mirror")
    path = await prepare_model()
    assert notices[0].startswith("Downloading 0.9 MB")
    assert notices.index("Downloading: 100%") < notices.index("Converting: 100%")
    assert path.read_bytes() == tiny_gguf.read_bytes()
    assert [entry for entry in path.parent.iterdir() if entry.suffix != ".lock"] == [path]
    assert not any("Authorization" in headers for _, headers in mock_hub.requests)

    notices.clear()
    mock_hub.requests.clear()
    assert await prepare_model() == path
    assert notices == mock_hub.requests == []


@pytest.mark.parametrize("supports_ranges", [True, False])
async def test_interrupted_download_resumes(
    prepare_model, mock_hub, staging_directory, model_files, notices, tiny_gguf, supports_ranges
):
    mock_hub.supports_ranges = supports_ranges
    (staging_directory / "config.json").write_bytes(model_files["config.json"])
    (staging_directory / WEIGHTS_FILE).write_bytes(model_files[WEIGHTS_FILE][:500_000])
    (staging_directory / "Tiny-0123abcd-Q4_0.gguf").write_bytes(b"GGUF, half written")
    assert (await prepare_model()).read_bytes() == tiny_gguf.read_bytes()
    assert "the remaining 0.4 MB of 0.9 MB" in notices[0]
    range_headers = {name: headers["Range"] for name, headers in mock_hub.requests}
    assert range_headers == {"tokenizer.json": None, WEIGHTS_FILE: "bytes=500000-"}


async def test_cancelling_stalled_download_terminates_child(prepare_model, mock_hub, tmp_path):
    mock_hub.responses_enabled.clear()
    with anyio.fail_after(60):
        async with anyio.create_task_group() as group:
            group.start_soon(prepare_model)
            await anyio.to_thread.run_sync(mock_hub.request_received.wait, 60)
            group.cancel_scope.cancel()
    path = local.DEFAULT_SOURCE.get_gguf_path(tmp_path)
    assert not path.exists()
    with FileLock(path.with_suffix(".lock"), blocking=False) as lock:
        assert lock.is_locked


async def test_concurrent_first_uses_download_once(prepare_model, mock_hub, model_files, notices):
    mock_hub.responses_enabled.clear()
    with anyio.fail_after(60):
        async with anyio.create_task_group() as group:
            group.start_soon(prepare_model)
            group.start_soon(prepare_model)
            while not any("Another process" in notice for notice in notices):
                await anyio.sleep(0.01)
            mock_hub.responses_enabled.set()
    assert [name for name, _ in mock_hub.requests] == list(model_files)
    assert notices.count("Converting: 100%") == 1


async def test_corrupt_download_is_rejected_and_downloaded_again(prepare_model, mock_hub, model_files):
    mock_hub.model_files[WEIGHTS_FILE] = model_files[WEIGHTS_FILE][:-4] + b"oops"
    with pytest.raises(ModelError, match="wrong checksum"):
        await prepare_model()
    mock_hub.model_files[WEIGHTS_FILE] = model_files[WEIGHTS_FILE]
    assert (await prepare_model()).exists()


async def test_failed_download_names_file_and_preserves_other_files(prepare_model, mock_hub, staging_directory):
    del mock_hub.model_files[WEIGHTS_FILE]
    with pytest.raises(ModelError, match=r"(?s)model\.safetensors.*404.*run the command again"):
        await prepare_model()
    assert (staging_directory / "tokenizer.json").exists()


async def test_insufficient_disk_space_is_detected_before_download(prepare_model, mock_hub, monkeypatch):
    monkeypatch.setattr(local, "DEFAULT_SOURCE", replace(local.DEFAULT_SOURCE, converted_size=10**18))
    with pytest.raises(UsageError, match="Free disk space"):
        await prepare_model()
    assert mock_hub.requests == []


async def test_unwritable_cache_error_includes_path(prepare_model, tmp_path):
    (tmp_path / "models").write_text("not a directory")
    with pytest.raises(UsageError, match=r"Cannot write to .*models"):
        await prepare_model()


async def test_stale_downloads_are_deleted_if_model_exists(prepare_model, mock_hub, staging_directory, tmp_path):
    local.DEFAULT_SOURCE.get_gguf_path(tmp_path).write_bytes(b"GGUF")
    (staging_directory / WEIGHTS_FILE).write_bytes(b"left over")
    await prepare_model()
    assert not staging_directory.exists()
    assert mock_hub.requests == []
