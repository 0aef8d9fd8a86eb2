"""The default model's download source and cache paths."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ModelSource:
    repository: str
    revision: str
    files: dict[str, tuple[int, str]]  # Maps each file name to its size in bytes and its SHA-256 digest.
    converted_size: int

    def get_gguf_path(self, cache_dir: Path) -> Path:
        return cache_dir / "models" / f"{self.repository.split('/')[-1]}-{self.revision[:8]}-Q4_0.gguf"

    def get_staging_directory(self, cache_dir: Path) -> Path:
        """Return the directory for downloads and the partial GGUF file. It is deleted after the conversion."""
        return self.get_gguf_path(cache_dir).with_suffix(".partial")


def encode_source(source: ModelSource) -> dict[str, Any]:
    return {
        "repository": source.repository,
        "revision": source.revision,
        "files": source.files,
        "converted_size": source.converted_size,
    }


def decode_source(data: dict[str, Any]) -> ModelSource:
    return ModelSource(
        repository=data["repository"],
        revision=data["revision"],
        files=data["files"],
        converted_size=data["converted_size"],
    )


DEFAULT_SOURCE = ModelSource(
    repository="HuggingFaceTB/SmolLM3-3B",
    revision="fcdab600285a1a9288ed2b08a38e2499bb9cca79",
    files={
        "config.json": (1915, "c72b1031274ff4626e434d0019e88e95a767460135db9ee492eb80652b786af1"),
        "tokenizer.json": (17208819, "7b6a500b662a34eb3f0374db856ba4ad7de4c81040571d78dc0d357238930005"),
        "model-00001-of-00002.safetensors": (
            4966315264,
            "e5eed4113a925264c33e3cdf76cd9f547c06a207ef2270914a7274a2bf685ffd",
        ),
        "model-00002-of-00002.safetensors": (
            1183919744,
            "6c3ad90646457295723e4da5ee8afac47006e20407b122df5174693dd8d68a43",
        ),
    },
    converted_size=1_880_000_000,
)
