"""Classifies the SDK's exceptions: either the server rejected the request, or its outcome is unknown."""

import httpx2
import mcp_types as mcp
from mcp import MCPError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import ValidationError

from doorkeep.errors import ServerError
from doorkeep.invocation import CallLostError
from doorkeep.tools.mcp.transport import TOO_LARGE, UNREADABLE, Fault, McpTransport

UNAUTHORIZED_STATUSES = (401, 403)
_REJECTION_STATUSES = (*UNAUTHORIZED_STATUSES, 413, 429)
# The SDK reports these client-side failures as if the server had sent them. Only the message identifies them.
_NO_RESPONSE_PREFIXES = ("SSE stream failed", "Unexpected content type", "server answered a request with 202")
# The SDKs' codes for a request that ended without a response. A proxy forwards them while its upstream may continue.
_NO_RESPONSE_CODES = (mcp.REQUEST_TIMEOUT, mcp.CONNECTION_CLOSED, mcp.PARSE_ERROR)


class ResponseTooLargeError(httpx2.ReadError):
    """An HTTP response body exceeded `MAX_MESSAGE_BYTES`."""


def translate_request_error(error: BaseException, transport: McpTransport, server_name: str) -> ServerError:
    """Return a `CallLostError` if the server may have executed the request, and otherwise a `ServerError`."""
    fault = diagnose_error(error, transport)
    if transport.error_status in _REJECTION_STATUSES:
        return ServerError(fault.message)
    if not isinstance(error, MCPError) or _is_response_missing(error, transport):
        return CallLostError(fault.message, is_retryable=fault.kind != "too_large")
    if "no back-channel" in error.message:
        return ServerError(f"{error.message} Set `protocol: legacy` for the server {server_name}.")
    return ServerError(error.message)


def diagnose_error(error: BaseException, transport: McpTransport) -> Fault:
    if transport.fault:
        return transport.fault
    if isinstance(error, ServerError):
        return Fault(str(error))
    if transport.error_status:
        return Fault(_describe_http_error(error, transport.error_status))
    if isinstance(error, ValidationError):
        location = ".".join(map(str, error.errors()[0]["loc"][:2]))
        return Fault(f"the response does not match the MCP schema (at {location})")
    if isinstance(error, MCPError) and error.code == mcp.PARSE_ERROR:
        return UNREADABLE
    cause = _get_cause(error)
    if isinstance(cause, ResponseTooLargeError) or "Server-sent event exceeded" in str(cause):
        return TOO_LARGE
    return Fault(str(cause) or type(cause).__name__)


def is_protocol_independent(error: BaseException, transport: McpTransport) -> bool:
    """Return whether a start that failed with `error` would also fail in another protocol mode."""
    if isinstance(_get_cause(error), ServerError | httpx2.ConnectError | httpx2.ConnectTimeout):
        return True
    if transport.error_status in UNAUTHORIZED_STATUSES:
        return True
    return transport.fault is not None and transport.fault.kind == "too_large"


def _is_response_missing(error: MCPError, transport: McpTransport) -> bool:
    if isinstance(error, ConnectionClosedError | SessionNotFoundError):
        return True
    # The SDK reports an HTTP error without a JSON-RPC body as INTERNAL_ERROR, and so does `McpClient` for any 5xx.
    if transport.error_status and error.code == mcp.INTERNAL_ERROR:
        return True
    return error.code in _NO_RESPONSE_CODES or error.message.startswith(_NO_RESPONSE_PREFIXES)


def _describe_http_error(error: BaseException, status: int) -> str:
    message = f"the server returned HTTP {status}"
    if status in UNAUTHORIZED_STATUSES:
        return f"{message}. Check its `headers`"
    if isinstance(error, MCPError) and error.message != "Server returned an error response":
        return f"{message} ({error})"
    return message


def _get_cause(error: BaseException) -> BaseException:
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        return error.__cause__
    return error
