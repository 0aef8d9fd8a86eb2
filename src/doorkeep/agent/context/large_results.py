"""Turns a tool's output into what the model reads: masked, bounded and framed. A long output is stored in full."""

import base64
import mimetypes
from dataclasses import dataclass

from doorkeep.agent.active_model import ActiveModel
from doorkeep.calls import Call
from doorkeep.config.schema import READ_RESULT
from doorkeep.config.secrets import Secrets
from doorkeep.framing import add_frame, escape_frame_tags
from doorkeep.invocation import Blob, ToolOutput
from doorkeep.journal.session import Session
from doorkeep.messages import IMAGE_TYPES, Image
from doorkeep.runtime.run_config import RunConfig
from doorkeep.text import compute_digest, replace_surrogates

_MAX_IMAGE_CHARACTERS = 5_000_000
_MAX_IMAGE_COUNT = 8


@dataclass(frozen=True, slots=True)
class FormattedResult:
    full_text: str  # For the user.
    model_text: str
    images: tuple[Image, ...] = ()
    is_stored: bool = False  # `model_text` is truncated, and `full_text` is in the store under the call's id.


@dataclass(frozen=True)
class ResultFormatter:
    session: Session
    run_config: RunConfig
    active_model: ActiveModel
    secrets: Secrets

    def get_size_limit(self) -> int:
        """In characters. The window is in tokens of about four characters, so a result gets a quarter of it."""
        limits = (
            self.run_config.limits.max_tool_output,
            self.active_model.context_window,
            self.active_model.measurements.max_result_size,
        )
        return min(limit for limit in limits if limit)

    def format_message(self, message: str) -> FormattedResult:
        """For the host's own message, which needs no frame."""
        text = self.secrets.mask_text(message)
        return FormattedResult(text, text)

    async def format_output(self, call: Call, output: ToolOutput) -> FormattedResult:
        text, images = await self._extract_content(call, output)
        source = output.source or f"{call.server}.{call.tool}"
        size_limit = self.get_size_limit()
        if len(text) <= size_limit:
            framed_text = add_frame(source, text)
            if len(framed_text) <= max(size_limit, len(add_frame(source, "")) * 2):
                return FormattedResult(text, framed_text, images)
        await self.session.store.store_text(self.session.id, call.id, text)
        return FormattedResult(text, _truncate_text(text, source, call.id, size_limit), images, is_stored=True)

    async def _extract_content(self, call: Call, output: ToolOutput) -> tuple[str, tuple[Image, ...]]:
        """Binary content never becomes text. The model sees it as an image, or it is saved for the user."""
        model = self.active_model.model
        supports_vision = bool(model and model.settings.vision)
        images: list[Image] = []
        lines = [output.text] if output.text else []
        for index, blob in enumerate(output.blobs):
            is_usable_image = blob.media_type in IMAGE_TYPES and len(blob.data) <= _MAX_IMAGE_CHARACTERS
            if supports_vision and is_usable_image and len(images) < _MAX_IMAGE_COUNT:
                images.append(Image(blob.media_type, blob.data))
                lines.append("[an image, attached]")
            else:
                lines.append(await self._save_blob(f"{compute_digest(call.id)[:8]}-{index}", blob))
        text = self.secrets.mask_text(replace_surrogates("\n".join(lines)))
        return text or "(no output)", tuple(images)

    async def _save_blob(self, file_stem: str, blob: Blob) -> str:
        """Return the placeholder line that the model receives."""
        try:
            content = base64.b64decode(blob.data)
        except ValueError:
            return f"[{blob.media_type} content that is not valid base64]"
        file_name = file_stem + (mimetypes.guess_extension(blob.media_type) or ".bin")
        path = await self.session.store.save_file(self.session.id, file_name, content)
        return f"[{blob.media_type}, {len(content):,} bytes, not shown but saved for the user as {path}]"


def _truncate_text(text: str, source: str, call_id: str, size_limit: int) -> str:
    """The start and the end of `text`, framed, within `size_limit` characters."""
    marker = f'\n[cut: {len(text):,} characters in all. Use {READ_RESULT} with call "{call_id}" for the rest]\n'
    size_budget = max(0, size_limit - len(add_frame(source, marker)))
    tail_size = size_budget // 4
    # Escaping lengthens the text, so each part is truncated again afterwards.
    head = escape_frame_tags(text[:size_budget])[: size_budget - tail_size]
    escaped_tail = escape_frame_tags(text[len(text) - tail_size :])
    tail = escaped_tail[len(escaped_tail) - tail_size :]
    return add_frame(source, head + marker + tail)
