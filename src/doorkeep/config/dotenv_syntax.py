"""Parses a `.env` as python-dotenv does, except for unclosed quotes and for the backslashes of Windows paths."""

import io
import re

lazy from dotenv.parser import Reader, parse_binding

from doorkeep.config.yaml_reader import CURLY_QUOTED

_QUOTED_LINE = re.compile(r"""(?:export\s+)?([^\s=#]+)\s*=\s*("[^"]*"|'[^']*')\s*(?:#.*)?""")
_WINDOWS_PATH = re.compile(r"(^|[\s;=,])([A-Za-z]:|\.\.?|~|%\w+%|\\\\[\w.$-]+)\\|\\(?![nrt])\w")
# A name followed only by `=` or `==` is the padded last line of base64.
_ASSIGNMENT = re.compile(r"""\n[ \t]*(export[ \t]+)?[A-Za-z_][\w.-]*+[ \t]*=(?!=?["']?[ \t]*$)""", re.MULTILINE)
_QUOTE_IN_COMMENT = re.compile(r"\n[ \t]*#.*\Z")


def parse_dotenv(text: str) -> tuple[dict[str, str], list[tuple[int, str]]]:
    """Return the variables in `text`, and a line number and a hint for each skipped line."""
    values: dict[str, str] = {}
    errors: list[tuple[int, str]] = []
    if not text:
        return values, errors
    reader = Reader(io.StringIO(text, newline=None))
    while reader.has_next():
        start_offset = reader.position.chars
        binding = parse_binding(reader)
        source = binding.original.string.lstrip()
        indent = binding.original.string.removesuffix(source)
        line_number = binding.original.line + indent.count("\n")
        first_line, _, continuation = source.rstrip().partition("\n")
        quoted_line = _QUOTED_LINE.fullmatch(first_line)
        if quoted_line and _has_literal_backslashes(quoted_line[2][1:-1]):
            values[quoted_line[1]] = quoted_line[2][1:-1]
        elif continuation and (binding.error or _has_unclosed_quote(source)):
            errors.append((line_number, r"Close the quote. In a value with NAME=value lines, write line breaks as \n."))
        elif binding.error or CURLY_QUOTED.fullmatch(binding.value or ""):
            errors.append((line_number, "Write NAME=value, with straight quotes if any."))
        else:
            if binding.key and binding.value is not None:
                values[binding.key] = binding.value
            continue
        # The parser may have consumed further lines in search of a closing quote.
        reader.position.chars = start_offset + len(indent) + len(first_line)
        reader.position.line = line_number
    return values, errors


def _has_unclosed_quote(source: str) -> bool:
    """Whether the multi-line binding `source` extends into another assignment or ends inside a comment."""
    return bool(_ASSIGNMENT.search(source) or _QUOTE_IN_COMMENT.search(source.rstrip()))


def _has_literal_backslashes(value: str) -> bool:
    """True for `C:\\tools\\new`. False if every backslash is doubled, or if the only escapes are line breaks."""
    if "\\" not in value.replace("\\\\", ""):
        return False
    normalized_value = re.sub(r"(?<!^)\\\\", "/", value)
    return _WINDOWS_PATH.search(normalized_value) is not None
