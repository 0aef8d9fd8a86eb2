"""The embedded model: a llama.cpp server in a child process on loopback. Only children import its libraries."""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path

from doorkeep.config.models import ModelSettings
from doorkeep.errors import UsageError
from doorkeep.filesystem import path_exists
from doorkeep.models.local.child import run_child_job
from doorkeep.models.local.source import DEFAULT_SOURCE, encode_source

DEFAULT_CONTEXT_WINDOW = 8192


def is_installed() -> bool:
    """Return whether the packages of the `local` extra are installed."""
    return all(find_spec(name) for name in ("xllamacpp", "gguf", "huggingface_hub", "numpy"))


@asynccontextmanager
async def serve_model(
    settings: ModelSettings, *, cache_dir: Path, notify: Callable[[str], None]
) -> AsyncIterator[ModelSettings]:
    """Serve the GGUF file `settings.id`, or else the default model, and yield the settings for connecting to it."""
    if not is_installed():
        raise UsageError('The embedded model requires the `local` extra. In a clone, run: pip install ".[local]"')
    if settings.id:
        path = Path(settings.id)
        _validate_gguf_file(path)
        template = ""
    else:
        path = await _prepare_default_model(cache_dir.absolute(), notify)
        template = Path(__file__).with_name("template.jinja").read_text(encoding="utf-8")
        # Without the stop sequence, this model generates a second call with guessed arguments.
        body = {"stop": ["</tool_call>"], **settings.body}
        settings = settings.model_copy(update={"body": body, "temperature": settings.temperature or 0.0})
    api_key = secrets.token_urlsafe(32)
    job = {
        "path": str(path),
        "template": template,
        "api_key": api_key,
        "context_window": settings.context_window or DEFAULT_CONTEXT_WINDOW,
    }
    async with run_child_job("server", job, operation=f"Serving {path}", notify=notify) as (server_url, context_window):
        yield settings.model_copy(
            update={"base_url": f"{server_url}/v1", "api_key": api_key, "context_window": context_window}
        )


async def _prepare_default_model(cache_dir: Path, notify: Callable[[str], None]) -> Path:
    path = DEFAULT_SOURCE.get_gguf_path(cache_dir)
    # Both paths exist if a process was interrupted while it was deleting the downloads.
    if not path.exists() or DEFAULT_SOURCE.get_staging_directory(cache_dir).exists():
        job = {"source": encode_source(DEFAULT_SOURCE), "cache_dir": str(cache_dir)}
        async with run_child_job("prepare", job, operation="Preparing the embedded model", notify=notify):
            pass
    return path


def _validate_gguf_file(path: Path) -> None:
    try:
        if not (path_exists(path) and path.is_file()):
            raise UsageError(
                f"There is no model file at {path}. Specify local/PATH.gguf, or `local` for the default model."
            )
        with path.open("rb") as file:
            magic_bytes = file.read(4)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    if magic_bytes != b"GGUF":
        raise UsageError(f"{path} is not a GGUF file. Download the model in GGUF format, or specify `local`.")
