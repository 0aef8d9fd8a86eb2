"""An entry under `models`."""

import re
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator

from doorkeep.config.base import HeaderText, HttpUrl, PathText, Section

ENVIRONMENT_MODEL_NAME = "$LLM_MODEL"  # The name that a session records for the model that LLM_* variables describe.


class Price(Section):
    """Per million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cache_read: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None


class ModelSettings(Section):
    provider: str | None = None
    id: PathText = ""
    base_url: HttpUrl | None = Field(default=None, repr=False)  # The URL may contain a password.
    api_key: HeaderText | None = Field(default=None, repr=False)
    headers: dict[HeaderText, HeaderText] = Field(default={}, repr=False)
    body: dict[str, Any] = Field(default={}, repr=False)
    context_window: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    thinking_budget: PositiveInt | None = None
    temperature: NonNegativeFloat | None = None
    seed: int | None = None
    vision: bool | None = None
    price: Price | None = None
    currency: str = "USD"
    fallback: str | None = None

    # The request format of the endpoint. The provider's defaults apply to the keys that the entry omits.
    api: Literal["chat", "messages", "responses"] = "chat"
    omit: list[str] = Field(default=[])
    rename: dict[str, str] = Field(default={})
    efforts: dict[str, str] = Field(default={})
    tool_choices: list[Literal["auto", "none", "required"]] = Field(default=["auto", "none", "required"])
    max_tools: PositiveInt | None = None
    max_tool_description: PositiveInt | None = None
    call_id_pattern: str = "[A-Za-z0-9_-]{1,40}"

    # These keys apply only to `api: chat`.
    effort_field: Literal["reasoning_effort", "reasoning", "thinking"] = "reasoning_effort"
    response_format: Literal["json_schema", "json_object"] = "json_schema"
    needs_reasoning_content: bool = False
    needs_call_signature: bool = False
    needs_turn_after_results: bool = False
    sends_finish_reason: bool = True

    @field_validator("body")
    @classmethod
    def _reject_reserved_body_keys(cls, body: dict[str, Any]) -> dict[str, Any]:
        if reserved_keys := sorted(body.keys() & {"model", "messages", "input", "tools", "stream"}):
            raise ValueError(f"doorkeep sets `{reserved_keys[0]}` itself; remove it from `body`")
        return body

    @field_validator("headers")
    @classmethod
    def _validate_header_names(cls, headers: dict[str, str]) -> dict[str, str]:
        if not all(re.fullmatch(r"[\w.-]+", name) for name in headers):
            raise ValueError("a header name can contain only letters, digits, `-`, `_` and `.`")
        return headers

    @field_validator("call_id_pattern")
    @classmethod
    def _validate_call_id_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern
