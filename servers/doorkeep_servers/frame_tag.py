"""The tag in which the host wraps tool output. Inside the output, the host replaces the tag's `<` with `&lt;`."""

import re

# The patterns match any padding and letter case, so that the content can neither close the frame nor open another.
_PADDING = r"[\s\x00-\x1f\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]{0,20}+"
_NAME_LOOKAHEAD = f"(?={_PADDING}/?{_PADDING}{_PADDING.join('tool_output')})"

FRAME_TAG = re.compile(f"<{_NAME_LOOKAHEAD}", re.IGNORECASE)
ESCAPED_FRAME_TAG_PATTERN = f"(?i)&lt;{_NAME_LOOKAHEAD}"  # Compiled on first use, to keep the host's start-up fast.
