"""Structured output: the schema that a run's answer must satisfy."""

import re
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from doorkeep.errors import UsageError
from doorkeep.messages import JSONObject
from doorkeep.tools.python import UntitledSchema, format_validation_errors
from doorkeep.tools.schemas import MAX_DEPTH, SchemaValidator, exceeds_depth, inline_references, to_portable_schema

type OutputType = type[BaseModel] | JSONObject

_CODE_FENCE = re.compile(r"```\w*\n(.*)```", re.DOTALL)


class OutputSchema:
    """Providers require an object, so an answer of any other type is wrapped as {"result": ...}."""

    def __init__(self, output_type: OutputType) -> None:
        self._model_class: type[BaseModel] | None = None
        if isinstance(output_type, type) and issubclass(output_type, BaseModel):
            self._model_class = output_type
            self.schema = output_type.model_json_schema(schema_generator=UntitledSchema)
        elif isinstance(output_type, dict):
            self.schema = output_type
        else:
            raise UsageError("The output must be described by a JSON Schema object or a pydantic model class.")
        if exceeds_depth(self.schema):
            raise UsageError(f"The output schema is nested more than {MAX_DEPTH} levels deep.")
        try:
            # A pydantic class checks its own formats, and accepts more: a `datetime` needs no UTC offset.
            self._validator = SchemaValidator(self.schema, strict=self._model_class is None)
        except ValueError as error:
            raise UsageError(f"The output schema is not a valid JSON Schema: {error}") from None

        inlined_schema = inline_references(self.schema)
        implied_type = "object" if "properties" in inlined_schema else None
        self._is_wrapped = inlined_schema.get("type", implied_type) != "object"
        self.provider_schema = _wrap_schema(inlined_schema) if self._is_wrapped else to_portable_schema(self.schema)

    def unwrap_value(self, value: Any) -> Any:
        is_wrapper = self._is_wrapped and isinstance(value, dict) and list(value) == ["result"]
        return value["result"] if is_wrapper else value

    def find_errors(self, value: Any) -> str:
        """One line for each error, or an empty string."""
        if errors := self._validator.find_errors(value):
            return errors
        try:
            self.convert_value(value)
        except ValidationError as error:
            return format_validation_errors(error)
        return ""

    def convert_value(self, value: Any) -> Any:
        """An instance of the pydantic class, if the schema came from one."""
        return self._model_class.model_validate_json(to_json(value)) if self._model_class else value

    def parse_text(self, text: str) -> tuple[Any, str]:
        """The JSON value in a reply's text, and its errors."""
        fence = _CODE_FENCE.fullmatch(text.strip())
        try:
            value = self.unwrap_value(from_json(fence[1] if fence else text, allow_inf_nan=False))
        except ValueError as error:
            return None, f"- it is not JSON: {error}"
        return value, self.find_errors(value)


def _wrap_schema(schema: JSONObject) -> JSONObject:
    return {"type": "object", "properties": {"result": schema}, "required": ["result"], "additionalProperties": False}
