"""Converts an endpoint's errors to `ModelError`, with a classification and a hint for the user."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from doorkeep.config.models import ModelSettings
from doorkeep.config.secrets import Secrets, is_secret_name
from doorkeep.errors import ModelError
from doorkeep.models.json_values import encode_json
from doorkeep.models.providers import PROVIDERS, Provider

_MAX_DETAIL_LENGTH = 600

# These patterns match the providers' error bodies, in lower case.
_OVERFLOW_PATTERN = re.compile(
    r'context_length_exceeded|exceed_context_size_error|"code":"?1261\b|prompt is too long|exceeds the context window'
    r"|maximum context length|input token count|reduce the length|greater than the context length"
)
_RATE_LIMIT_PATTERN = re.compile(r"rate.?limit|too many requests")
_NO_CREDIT_PATTERN = re.compile(r"insufficient_quota|credit balance is too low")
_UNKNOWN_MODEL_PATTERN = re.compile(r"model_not_found|(invalid|unknown|not a valid) model")
_STATUS_PATTERN = re.compile(r'"(?:code|status|status_code)":"?([45]\d\d)\b')

# An error inside a stream has no HTTP status, so one is inferred from its type.
_STATUS_BY_ERROR_TYPE = {
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "rate_limit": 429,
    "invalid_request_error": 400,
    "invalid_prompt": 400,
}


class ErrorFactory:
    """Builds the errors of one endpoint, with its credentials masked."""

    def __init__(self, settings: ModelSettings, authorization: str | None) -> None:
        self._settings = settings
        self._provider = PROVIDERS.get(settings.provider or "", Provider())
        url = urlsplit(settings.base_url or "")
        self._display_url = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        password = unquote(url.password or "")
        query_secrets = [value for name, value in parse_qsl(url.query) if is_secret_name(name)]
        self._secrets = Secrets()
        for secret in (settings.api_key, authorization, *settings.headers.values(), password, *query_secrets):
            self._secrets.add_value(secret)

    def build_error(self, summary: str, detail: str = "", hint: str = "", **attributes: Any) -> ModelError:
        """`summary` follows the URL in the message. `detail` is untrusted text, which is masked and truncated."""
        message = f"{self._display_url} {summary}"
        if detail := self._sanitize_detail(detail):
            message += f": {detail}"
        return ModelError(f"{message}. {hint}".strip(), **attributes)

    def build_connection_error(self, cause: BaseException) -> ModelError:
        detail = str(cause) or type(cause).__name__
        hint = "Check that the server is running and that the model's `base_url` is correct."
        return self.build_error("is unreachable", detail, hint, retryable=True)

    def build_api_error(
        self, body: Any, http_status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> ModelError:
        """Classify an error `body`. `http_status` is None for an error inside a stream."""
        headers = headers or {}
        summary = f"returned HTTP {http_status}" if http_status else "reported an error"
        body_text = _format_body(body).lower()
        status = http_status or _infer_status(body_text)
        detail = headers.get("location", "") if _is_redirect(status) else _extract_message(body)

        if _is_overflow(status, body_text):
            hint = (
                "The request exceeds the context window. "
                "Shorten the task, use a larger model, or check its `context_window`."
            )
            return self.build_error(summary, detail, hint, overflow=True, http_status=http_status)

        retry_after = _parse_retry_after(headers)
        is_retryable = _is_retryable(status, body_text, retry_after)
        hint = self._build_hint(status, body_text)
        if status == 429 and _exceeds_tokens_per_minute(headers):
            is_retryable = False
            hint = "This request alone exceeds the account's tokens-per-minute limit, so a retry cannot succeed."
        return self.build_error(
            summary, detail, hint, retryable=is_retryable, retry_after=retry_after, http_status=http_status
        )

    def _sanitize_detail(self, detail: str) -> str:
        # Masking comes first, because a truncated secret would no longer match.
        detail = self._secrets.mask_text(detail)[:_MAX_DETAIL_LENGTH]
        detail = "".join(character if character.isprintable() else " " for character in detail)
        return " ".join(detail.split()).rstrip(".")

    def _build_hint(self, status: int, body_text: str) -> str:
        if status in (401, 403):
            return self._build_api_key_hint()
        if status == 402 or _NO_CREDIT_PATTERN.search(body_text):
            return "Check the account's credit balance."
        if status == 404 or _UNKNOWN_MODEL_PATTERN.search(body_text):
            hint = f"Check the model id `{self._settings.id}`, and `base_url`, which often ends in /v1."
            if self._provider.download_command:
                hint += f" To download the model, run: {self._provider.download_command} {self._settings.id}"
            return hint
        if _is_redirect(status):
            return "Redirects are not followed, so that the API key is sent to no other URL. Correct `base_url`."
        if "available_tools_limit_exceeded" in body_text:
            return "Set the model's `max_tools`."
        return ""

    def _build_api_key_hint(self) -> str:
        if self._provider.key_variable and self._provider.owns_url(self._settings.base_url or ""):
            key_source = f"`api_key` or {self._provider.key_variable}"
        else:
            key_source = "`api_key` (LLM_API_KEY, if LLM_BASE_URL defines the model)"
        if self._settings.api_key:
            return f"Check the model's {key_source}."
        return f"No key was sent. Set the model's {key_source}."


def _is_redirect(status: int) -> bool:
    return 300 <= status < 400


def _is_overflow(status: int, body_text: str) -> bool:
    if status == 429 or _RATE_LIMIT_PATTERN.search(body_text):
        return False
    return status == 413 or bool(_OVERFLOW_PATTERN.search(body_text))


def _is_retryable(status: int, body_text: str, retry_after: float | None) -> bool:
    if _NO_CREDIT_PATTERN.search(body_text):
        return False
    if status in (408, 409, 429) or status >= 500:
        return True
    if status == 402 and retry_after is not None:
        return True
    return "tool_use_failed" in body_text  # The model generated an invalid call; a retry may generate a valid one.


def _infer_status(body_text: str) -> int:
    if status_match := _STATUS_PATTERN.search(body_text):
        return int(status_match[1])
    for error_type, status in _STATUS_BY_ERROR_TYPE.items():
        if error_type in body_text:
            return status
    return 500


def _format_body(body: Any) -> str:
    return body if isinstance(body, str) else encode_json(body).decode()


def _extract_message(body: Any) -> str:
    """Return the message in `body`, whose structure differs between providers."""
    if isinstance(body, list) and len(body) == 1:
        return _extract_message(body[0])
    if not isinstance(body, dict):
        return _format_body(body)
    nested_error = body.get("error") or body.get("message") or body.get("detail")
    if not nested_error:
        return _format_body(body)
    message = _extract_message(nested_error)
    # OpenRouter's message states only that the upstream provider failed. The cause is in `metadata.raw`.
    metadata = body.get("metadata")
    if isinstance(metadata, dict) and metadata.get("raw"):
        message += f" ({_extract_message(metadata['raw'])})"
    return message


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the retry delay in seconds, or None if `headers` contain no valid delay."""
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) / units_per_second
            if math.isfinite(seconds):
                return max(seconds, 0)
    with suppress(KeyError, ValueError, OverflowError):
        retry_time = parsedate_to_datetime(headers["retry-after"]).timestamp()
        return max(retry_time - time.time(), 0)
    return None


def _exceeds_tokens_per_minute(headers: Mapping[str, str]) -> bool:
    with suppress(KeyError, ValueError):
        return int(headers["x-ratelimit-tokens-query-cost"]) > int(headers["x-ratelimit-limit-tokens-minute"])
    return False
