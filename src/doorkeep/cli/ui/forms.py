"""Prompts for the fields of a server's elicitation form, one at a time."""

from collections.abc import Awaitable, Callable

from doorkeep.messages import JSONObject
from doorkeep.text import to_single_line
lazy from doorkeep.form_values import parse_field_value

type AskLine = Callable[[str], Awaitable[str | None]]

_TYPE_HINTS = {"boolean": "y/n", "array": "separate with commas"}


async def prompt_for_form(schema: JSONObject, ask_line: AskLine) -> JSONObject | None:
    """Return the entered values, or None at the end of input. An optional field that is left empty is omitted."""
    values = {}
    for name, field_schema in schema.get("properties", {}).items():
        is_optional = name not in schema.get("required", ()) or "default" in field_schema
        prompt = _format_field_prompt(name, field_schema, is_optional)
        error_line = ""
        while True:
            line = await ask_line(error_line + prompt)
            if line is None:
                return None
            if not line:
                if is_optional:
                    break
                error_line = "  This field is required.\n"
                continue
            field_value = parse_field_value(line, field_schema)
            if not field_value.error_message:
                values[name] = field_value.value
                break
            error_line = f"  {to_single_line(field_value.error_message)}\n"
    return values


def _format_field_prompt(name: str, field_schema: JSONObject, is_optional: bool) -> str:
    hints = [
        field_schema.get("description"),
        _format_choices(field_schema.get("items", field_schema)),
        _TYPE_HINTS.get(field_schema.get("type", "")),
    ]
    if "default" in field_schema:
        hints.append(f"default {field_schema['default']}")
    elif is_optional:
        hints.append("optional")
    title = field_schema.get("title") or name
    hint_text = "; ".join(filter(None, hints)) or "required"
    return "  " + to_single_line(f"{title} ({hint_text}):")


def _format_choices(schema: JSONObject) -> str:
    alternatives = schema.get("oneOf") or schema.get("anyOf") or ()
    titled_values = [(alternative.get("const"), alternative.get("title")) for alternative in alternatives]
    titled_values += zip(schema.get("enum", ()), schema.get("enumNames", ()), strict=False)
    if titled_values:
        return " | ".join(f"{value} = {title}" for value, title in titled_values)
    return " | ".join(map(str, schema.get("enum", ())))
