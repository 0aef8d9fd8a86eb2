"""A session's messages: all of them, and the compacted form that the model is sent."""

from dataclasses import replace

from doorkeep.framing import FRAME_END
from doorkeep.journal.entries import CompactionEntry
from doorkeep.messages import Block, Image, Message, Text, ToolResult, ToolUse
from doorkeep.text import to_json

# All sizes are in characters.
_IMAGE_SIZE = 5000  # About what providers charge for one image.
_CALL_MARKUP_SIZE = 60
_MIN_CLEARED_SIZE = 100  # A result is cleared only if that saves more than this.


class History:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.visible_messages: list[Message] = []
        self.size = 0  # Of `visible_messages`.
        self.compaction = CompactionEntry(0, 0)
        self.user_texts: list[tuple[int, Text]] = []  # Each with the index of its message.

    def add_message(self, message: Message) -> None:
        self.messages.append(message)
        self.visible_messages.append(message)
        self.size += measure_message(message)

    def add_note(self, note: str) -> None:
        """Append `note` to the last user or tool message, since some providers reject a separate message there."""
        if self.messages[-1].role == "assistant":
            self.add_message(Message("user", (Text(note, "host"),)))
            return
        marked_note = f"[doorkeep: {note}]"
        self.size += len(marked_note)
        self.messages[-1] = _append_text(self.messages[-1], marked_note)
        self.visible_messages[-1] = _append_text(self.visible_messages[-1], marked_note)

    def apply_compaction(self, entry: CompactionEntry) -> None:
        self.compaction = entry
        self.visible_messages = self.build_compacted_messages(entry)
        self.size = sum(map(measure_message, self.visible_messages))

    def build_compacted_messages(self, entry: CompactionEntry) -> list[Message]:
        summary_end = entry.summarised_count
        cleared_end = max(summary_end, entry.cleared_count)
        messages = []
        if summary_end:
            user_texts = [text for index, text in self.user_texts if entry.user_text_start <= index < summary_end]
            messages.append(Message("user", (*user_texts, Text(entry.summary, "summary"))))
        for index in range(summary_end, cleared_end):
            head_size = entry.head_size if index == cleared_end - 1 else 0
            messages.append(clear_results(self.messages[index], head_size))
        return messages + self.messages[cleared_end:]


def clear_results(message: Message, head_size: int = 0) -> Message:
    """Replace each long result with its first `head_size` characters and a reference to the rest."""
    if message.role != "tool":
        return message
    results = (block for block in message.blocks if isinstance(block, ToolResult))
    return Message("tool", tuple(_clear_result(result, head_size) for result in results))


def measure_message(message: Message) -> int:
    return sum(map(measure_block, message.blocks))


def measure_block(block: Block) -> int:
    if isinstance(block, Image):
        return _IMAGE_SIZE
    if isinstance(block, ToolUse):
        return _CALL_MARKUP_SIZE + len(block.id) + len(block.name) + len(to_json(block.arguments))
    if isinstance(block, ToolResult):
        return _CALL_MARKUP_SIZE + len(block.call_id) + len(block.text) + _IMAGE_SIZE * len(block.images)
    return len(block.text)


def _append_text(message: Message, text: str) -> Message:
    *earlier_blocks, last_block = message.blocks
    if isinstance(last_block, ToolResult):
        extended_result = replace(last_block, text=f"{last_block.text}\n{text}")
        return replace(message, blocks=(*earlier_blocks, extended_result))
    return replace(message, blocks=(*message.blocks, Text(text, "host")))


def _clear_result(result: ToolResult, head_size: int) -> ToolResult:
    """Text after the frame comes from the host or the user, and is retained."""
    output, frame_end, notes = result.text.partition(FRAME_END)
    if not frame_end:
        return result
    head = f"{output[:head_size]}{frame_end}\n" if head_size else ""
    text = f'{head}[cleared to make room: read_result with call "{result.call_id}" has it all]{notes}'
    cleared_result = ToolResult(result.call_id, text, result.is_error)
    saved_size = measure_block(result) - measure_block(cleared_result)
    return cleared_result if saved_size > _MIN_CLEARED_SIZE else result
