"""Handles a server's elicitation requests: a form to fill in, or a URL to open."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import anyio
import mcp_types as mcp

from doorkeep.calls import Elicitation, Elicitor
from doorkeep.deadline import Deadline
from doorkeep.errors import ServerError
from doorkeep.messages import JSONObject
from doorkeep.tools.schemas import SchemaValidator


class _DeclinedError(Exception):
    """The host, not the user, declined the request. The message is the reason."""


class ElicitationHandler:
    def __init__(self, server_name: str, elicitor: Elicitor | None) -> None:
        self._server_name = server_name
        self._elicitor = elicitor
        self._notes_by_call: dict[Deadline, list[str]] = {}  # Each call in flight is identified by its deadline.
        self._request_scopes: set[anyio.CancelScope] = set()

    @contextmanager
    def track_call(self, deadline: Deadline | None) -> Iterator[list[str]]:
        """Yield a list that receives a note for each request that the host declines during the call."""
        decline_notes: list[str] = []
        if deadline is None:
            yield decline_notes
            return
        self._notes_by_call[deadline] = decline_notes
        try:
            yield decline_notes
        except ServerError as error:
            error.args = ("\n".join([str(error), *decline_notes]),)
            raise
        finally:
            del self._notes_by_call[deadline]
            if not self._notes_by_call:
                for scope in self._request_scopes:
                    scope.cancel()

    async def handle_request(self, context: object, params: mcp.ElicitRequestParams) -> mcp.ElicitResult:
        try:
            if isinstance(params, mcp.ElicitRequestURLParams):
                return await self._elicit_url(params.message, params.url)
            return await self._elicit_form(params.message, dict(params.requested_schema))
        except _DeclinedError as error:
            return self._decline_request(str(error))
        except Exception as error:  # The SDK would send the exception's message to the server.
            return self._decline_request(f"processing the form or its response raised {error!r:.300}")

    async def handle_required_urls(self, error_data: Any) -> str:
        """Return the result text of a call that failed with URL_ELICITATION_REQUIRED. The call is not resent."""
        for params in mcp.ElicitationRequiredErrorData.model_validate(error_data).elicitations:
            result = await self.handle_request(None, params)
            if result.action != "accept":
                return (
                    f"The server needs the user to visit {params.url} first, and the URL elicitation was not accepted."
                )
        return (
            "The server needed the user to visit a page first. The user accepted the URL elicitation. Retry the call."
        )

    def _decline_request(self, reason: str) -> mcp.ElicitResult:
        for decline_notes in self._notes_by_call.values():
            decline_notes.append(f"[doorkeep declined an elicitation from {self._server_name}, because {reason}]")
        return mcp.ElicitResult(action="decline")

    async def _elicit_url(self, message: str, url: str) -> mcp.ElicitResult:
        if not url.isprintable() or not url.lower().startswith(("http://", "https://")):
            raise _DeclinedError("its `url` is not an http(s) URL")
        response = await self._call_elicitor(Elicitation(self._server_name, message, url=url))
        return mcp.ElicitResult(action="decline" if response is None else "accept")

    async def _elicit_form(self, message: str, schema: JSONObject) -> mcp.ElicitResult:
        validator = SchemaValidator(schema)
        response = await self._call_elicitor(Elicitation(self._server_name, message, schema=schema))
        if response is None:
            return mcp.ElicitResult(action="decline", content=None)
        fields = schema.get("properties", {})
        defaults = {name: field["default"] for name, field in fields.items() if field.get("default") is not None}
        values = defaults | response
        if errors := validator.find_errors(values):
            raise _DeclinedError(f"the response does not match the form's schema:\n{errors}")
        return mcp.ElicitResult(action="accept", content=values)

    async def _call_elicitor(self, elicitation: Elicitation) -> JSONObject | None:
        """Pause the deadlines of all calls in flight. The request is cancelled when the last of them ends.

        Legacy protocol versions do not identify the call that an elicitation belongs to.
        """
        if not self._elicitor:
            raise _DeclinedError("the run has no terminal and no elicitor")
        if self._notes_by_call:
            with anyio.CancelScope() as scope, ExitStack() as stack:
                self._request_scopes.add(scope)
                stack.callback(self._request_scopes.remove, scope)
                for deadline in self._notes_by_call:
                    stack.enter_context(deadline.pause_timer())
                return await self._elicitor(elicitation)
        return None
