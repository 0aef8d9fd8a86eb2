"""Validates and encodes the JSON values that are exchanged with a model endpoint."""

import json
import math
from typing import Any

from pydantic_core import from_json, to_json

from doorkeep.messages import JSONObject

MAX_DEPTH = 64


def parse_arguments(text: str) -> tuple[JSONObject, str | None]:
    """Return a call's arguments and an error message or None. Invalid JSON is never repaired: the guess would run."""
    try:
        value = from_json(normalize_surrogates(text, "strict").strip() or "{}", allow_inf_nan=False)
        _validate_value(value, MAX_DEPTH)
    except UnicodeError:
        return {}, "the arguments are not valid Unicode"
    except ValueError as error:
        return {}, f"the arguments are not valid JSON ({error})"
    if not isinstance(value, dict):
        return {}, "the arguments must be one JSON object"
    return value, None


def _validate_value(value: object, remaining_depth: int) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is out of range")
    if isinstance(value, dict | list):
        if not remaining_depth:
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            _validate_value(child, remaining_depth - 1)


def normalize_surrogates(text: str, errors: str = "replace") -> str:
    """Join surrogate pairs. `errors` is the codec error handler for lone surrogates, which UTF-8 cannot encode."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", errors)


def encode_json(value: object) -> bytes:
    try:
        return to_json(value, inf_nan_mode="null")
    except ValueError:  # `value` contains a lone surrogate.
        text = normalize_surrogates(json.dumps(value, ensure_ascii=False))
        return to_json(from_json(text), inf_nan_mode="null")


def normalize_call_id(value: object) -> str:
    return "" if value in (None, "null") else normalize_surrogates(str(value))


def get_token_count(usage: Any, *path: str) -> int:
    """Return the count at `path`, or 0 if it is missing or invalid, so that it cannot reduce the recorded usage."""
    value = usage
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, int | float) and 0 <= value < 2**40:
        return int(value)
    return 0
