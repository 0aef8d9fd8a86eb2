"""Converts MCP content to text for the model, with binary parts as separate blobs."""

from collections.abc import Iterable
from typing import Any

import mcp_types as mcp
from pydantic_core import from_json

from doorkeep.invocation import Blob, ToolOutput
from doorkeep.text import to_json

type Content = mcp.ContentBlock | mcp.TextResourceContents | mcp.BlobResourceContents


def convert_content(
    content: Iterable[Content], structured_content: Any = None, *, is_error: bool = False
) -> ToolOutput:
    texts: list[str] = []
    blobs: list[Blob] = []
    for block in content:
        part = block.resource if isinstance(block, mcp.EmbeddedResource) else block
        if isinstance(part, mcp.TextContent):
            texts.append(part.text)
        elif isinstance(part, mcp.ImageContent | mcp.AudioContent):
            blobs.append(Blob(part.mime_type, part.data))
        elif isinstance(part, mcp.ResourceLink):
            texts.append(f"[link to the resource {part.uri}] {part.name} {part.description or ''}".strip())
        elif isinstance(part, mcp.TextResourceContents):
            texts.append(f"[resource {part.uri}]\n{part.text}")
        else:
            texts.append(f"[resource {part.uri}]")
            blobs.append(Blob(part.mime_type or "application/octet-stream", part.blob))
    if structured_content not in (None, {}) and not _is_duplicate(structured_content, texts):
        if blobs:
            structured_content = _replace_blob_data(structured_content, {blob.data for blob in blobs})
        texts.append(to_json(structured_content))
    return ToolOutput("\n".join(texts), is_error, tuple(blobs))


def _is_duplicate(structured_content: Any, texts: list[str]) -> bool:
    """Return whether `texts` has `structured_content` as JSON, or the value that SDKs wrap in {"result": ...}."""
    candidates = [structured_content]
    if isinstance(structured_content, dict) and len(structured_content) == 1:
        candidates += structured_content.values()
    if texts in candidates or any(text in candidates for text in texts):
        return True
    try:
        parsed_values = [from_json(text) for text in texts]
    except ValueError:
        return False
    return parsed_values in candidates or any(value in candidates for value in parsed_values)


def _replace_blob_data(value: Any, blob_data: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _replace_blob_data(item, blob_data) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_blob_data(item, blob_data) for item in value]
    if isinstance(value, str) and value.rpartition("base64,")[2] in blob_data:
        return "(attached)"
    return value
