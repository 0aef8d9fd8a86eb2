"""Converts and validates the text entered for one field of a server's elicitation form."""

import math
from dataclasses import dataclass
from typing import Any

from doorkeep.messages import JSONObject
lazy from doorkeep.tools.schemas import SchemaValidator

_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


@dataclass(frozen=True)
class FieldValue:
    value: Any
    error_message: str | None  # None if `value` matches the field's schema.


def parse_field_value(text: str, field_schema: JSONObject) -> FieldValue:
    """Convert `text` to the type of `field_schema` and validate it. Array items are separated by commas."""
    value = _convert_text(text, field_schema)
    messages = [message for _, message in SchemaValidator(field_schema).iterate_errors(value)]
    return FieldValue(value, "; ".join(messages) or None)


def _convert_text(text: str, field_schema: JSONObject) -> Any:
    """Return `text` unchanged if it cannot be converted, so that validation reports the type mismatch."""
    try:
        match field_schema.get("type"):
            case "integer":
                return int(text)
            case "number":
                number = float(text)
                return number if math.isfinite(number) else text
            case "boolean":
                return _BOOLEANS[text.lower()]
            case "array":
                return [item.strip() for item in text.split(",")]
    except ValueError, KeyError:
        pass
    return text
