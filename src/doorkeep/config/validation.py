"""Validates a document against a pydantic model. Errors name the file, the line and the most similar valid key."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from doorkeep.config.reading import Document, Location
from doorkeep.errors import UsageError
from doorkeep.text import format_suggestion, to_single_line

_MAX_ERRORS = 8


def validate_document[SectionT: BaseModel](
    section: type[SectionT], document: Document, extra_keys: Sequence[str] = ()
) -> SectionT:
    """`extra_keys` are valid top-level keys that the caller has removed from `document`."""
    try:
        return section.model_validate(document.data)
    except ValidationError as error:
        messages: dict[Location, str] = {}
        for detail in error.errors():
            location = _trim_location(detail["loc"], document.data)
            valid_keys = _list_valid_keys(section, location[:-1])
            if len(location) == 1:
                valid_keys += extra_keys
            message = _format_error(document.get_source_location(location), detail, valid_keys)
            messages.setdefault(location, f"{document.format_location(location)}: {message}")
        raise UsageError("\n".join(list(messages.values())[:_MAX_ERRORS])) from None


def _trim_location(location: Location, data: Any) -> Location:
    """Return the prefix of `location` that exists in `data`. Pydantic also appends the names of union members."""
    for depth, key in enumerate(location):
        is_key = isinstance(data, dict) and key in data
        is_index = isinstance(data, list) and isinstance(key, int)
        if not (is_key or is_index):
            return location[:depth]
        data = data[key]
    return location


def _format_error(location: Location, detail: ErrorDetails, valid_keys: list[str]) -> str:
    key_path = to_single_line(".".join(map(str, location)))
    subject = key_path or "the file"
    if detail["type"] == "extra_forbidden":
        suggestion = format_suggestion(str(location[-1]), valid_keys)
        return f"unknown key '{key_path}'.{suggestion} The valid keys are: {', '.join(valid_keys)}."
    if detail["type"] in ("model_type", "dict_type"):
        return f"{subject} should be a mapping of keys and values (`key: value`, with a space after the colon)."
    if detail["type"] == "list_type":
        return f"{key_path} should be a list, as in [one, two]."
    if detail["type"] == "missing":
        return f"{subject} needs the key '{detail['loc'][-1]}'."
    return f"{subject}: {detail['msg'].removeprefix('Value error, ')}."


def _list_valid_keys(section: type[BaseModel], location: Location) -> list[str]:
    for key in location:
        if field := section.model_fields.get(str(key)):
            section = next(_find_section_types(field.annotation), section)
    return [field.alias or name for name, field in section.model_fields.items()]


def _find_section_types(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _find_section_types(argument)
