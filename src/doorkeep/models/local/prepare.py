"""The child job that downloads and converts the default model on first use."""

import hashlib
import os
import shutil
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import Any

import httpx2
from filelock import FileLock, Timeout
from huggingface_hub import hf_hub_url
from huggingface_hub.file_download import http_get

from doorkeep.errors import ModelError, UsageError
from doorkeep.filesystem import path_exists
from doorkeep.models.local.child import Notify
from doorkeep.models.local.convert import convert_model
from doorkeep.models.local.source import ModelSource, decode_source


def run_job(job: dict[str, Any], notify: Notify) -> None:
    source = decode_source(job["source"])
    cache_dir = Path(job["cache_dir"])
    gguf_path = source.get_gguf_path(cache_dir)
    staging_directory = source.get_staging_directory(cache_dir)
    lock = FileLock(gguf_path.with_suffix(".lock"))
    try:
        gguf_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            notify("Another process is preparing the embedded model. Waiting for its lock.")
            lock.acquire()
        if not path_exists(gguf_path):
            _build_model(source, staging_directory, gguf_path, notify)
        shutil.rmtree(staging_directory, ignore_errors=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {gguf_path.parent}: {error}. Check its permissions and free space."
        ) from None
    finally:
        lock.release()


def _build_model(source: ModelSource, staging_directory: Path, gguf_path: Path, notify: Notify) -> None:
    staging_directory.mkdir(exist_ok=True)
    temp_path = staging_directory / gguf_path.name
    temp_path.unlink(missing_ok=True)
    total_bytes = sum(size for size, _ in source.files.values())

    def count_downloaded_bytes() -> int:
        paths = [staging_directory / name for name in source.files]
        return sum(path.stat().st_size for path in paths if path.exists())

    missing_bytes = total_bytes - count_downloaded_bytes()
    required_bytes = missing_bytes + source.converted_size
    free_bytes = shutil.disk_usage(staging_directory).free
    if free_bytes < required_bytes:
        raise UsageError(
            f"The embedded model requires {_format_size(required_bytes)} free in {gguf_path.parent}, "
            f"which has {_format_size(free_bytes)}. Free disk space, or select another model with --model."
        )
    if missing_bytes > 0:
        size_text = (
            _format_size(total_bytes)
            if missing_bytes == total_bytes
            else f"the remaining {_format_size(missing_bytes)} of {_format_size(total_bytes)}"
        )
        notify(
            f"Downloading {size_text} for the embedded model, {source.repository}. This happens once, and "
            f"{_format_size(source.converted_size)} is stored in {gguf_path.parent}. "
            "An interrupted download resumes on the next run."
        )
    report_download = _create_progress_reporter("Downloading", notify, start_fraction=1 - missing_bytes / total_bytes)
    for name in source.files:
        _download_file(
            source, staging_directory / name, lambda: report_download(count_downloaded_bytes() / total_bytes)
        )
    notify("Converting the model to 4 bits.")
    convert_model(staging_directory, temp_path, _create_progress_reporter("Converting", notify))
    with temp_path.open("rb+") as file:
        os.fsync(file.fileno())  # Otherwise a power failure could leave an incomplete file at `gguf_path`.
    temp_path.replace(gguf_path)
    notify(f"The embedded model is ready: {gguf_path}")


def _download_file(source: ModelSource, path: Path, on_write: Callable[[], None]) -> None:
    class ObservedFile(FileIO):
        def write(self, data: Any, /) -> int:
            written_bytes = super().write(data)
            on_write()
            return written_bytes

    size, expected_sha256 = source.files[path.name]
    url = hf_hub_url(source.repository, path.name, revision=source.revision)
    try:
        # `hf_hub_download` discards a partial file, but the underlying `http_get` can resume it.
        with ObservedFile(path, "ab") as file:
            if file.tell() < size:
                http_get(url, file, resume_size=file.tell(), expected_size=size)
    except (httpx2.HTTPError, OSError) as error:
        raise ModelError(
            f"Downloading {path.name} of {source.repository} failed: {error}\n"
            "Check the connection and run the command again to resume the download. Set HF_ENDPOINT to use a mirror."
        ) from None
    with path.open("rb") as downloaded_file:
        actual_sha256 = hashlib.file_digest(downloaded_file, "sha256").hexdigest()
    if actual_sha256 != expected_sha256:
        path.unlink()
        raise ModelError(f"The download of {path.name} had the wrong checksum and was deleted. Run the command again.")


def _create_progress_reporter(label: str, notify: Notify, start_fraction: float = 0) -> Callable[[float], None]:
    """Return a callback that takes the completed fraction and calls `notify` at each 5% step after `start_fraction`."""
    reported_step = int(start_fraction * 20)

    def report_progress(fraction: float) -> None:
        nonlocal reported_step
        if int(fraction * 20) > reported_step:
            reported_step = int(fraction * 20)
            notify(f"{label}: {reported_step * 5}%")

    return report_progress


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"
