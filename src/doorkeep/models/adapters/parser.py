"""The base class of the parsers that convert one API's response to a reply."""

from abc import ABC, abstractmethod
from contextlib import suppress

from doorkeep.messages import JSONObject
from doorkeep.models.error_factory import ErrorFactory
from doorkeep.models.reply_builder import ReplyBuilder
from doorkeep.models.sse import EventSplitter, parse_json


class StreamError(Exception):
    """A response with a success status contained an error."""

    def __init__(self, body: object) -> None:
        super().__init__(body)
        self.body = body


class ReplyParser(ReplyBuilder, ABC):
    @abstractmethod
    def parse_event(self, event: JSONObject) -> None: ...

    @abstractmethod
    def parse_response(self, response: JSONObject) -> None:
        """Parse a complete response object, such as the body from an endpoint that ignores `stream`."""

    def parse_events(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            if payload == b"[DONE]":
                self.has_ended = True
            if self.has_ended:
                return
            self.parse_event(parse_json(payload))

    def parse_remainder(self, splitter: EventSplitter, errors: ErrorFactory) -> None:
        """Parse the data that `splitter` still buffers at the end of the body."""
        # An incomplete last event is ignored. The reply is then truncated, unless it already has a stop reason.
        with suppress(ValueError):
            self.parse_events(splitter.feed_chunk(b"\n\n"))
        body = bytes(splitter.non_event_data).strip()
        if self.has_ended or not body:
            return
        try:
            response = parse_json(body)
        except ValueError:
            if self.blocks or body.startswith(b"{"):
                return
            hint = "Check `base_url`, which often ends in /v1."
            raise errors.build_error("is not a model API", body.decode(errors="replace"), hint) from None
        if not isinstance(response, dict) or response.get("error"):
            raise StreamError(response)
        self.parse_response(response)
