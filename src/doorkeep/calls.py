"""Tools and calls as the gate sees them, and the requests and answers between the gate and the user."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from doorkeep.messages import JSONObject
from doorkeep.text import compute_digest

# These three are plain aliases, because `get_args` returns nothing for a `type` alias.
Scope = Literal["once", "session", "tool", "folder", "host", "value", "server"]
Outcome = Literal["ok", "error", "invalid", "refused", "skipped", "unknown"]
"""`invalid`, `refused` and `skipped` calls were never sent. An `unknown` call was sent and got no response."""

ReasonCode = Literal[
    "allow rule", "ask rule", "deny rule", "--allow", "--on-ask deny", "default: deny", "grant", "user said yes",
    "user said no", "read-only tool", "untrusted", "not marked read-only", "reaches outside", "own configuration",
    "holds a secret", "has changed", "outcome is unknown", "no sandbox",
]  # fmt: skip
"""The cause of a decision. Unlike the reason text, it quotes no content, so it may be logged."""


@dataclass(frozen=True)
class Effects:
    """What a built-in tool declares about itself."""

    read_only: bool
    forwards_arguments: bool  # Its arguments can leave the host, so they are checked for secrets and addresses.


@dataclass(frozen=True)
class CallParent:
    """Who made a call: the model in a reply, the user directly, or another call."""

    kind: Literal["reply", "user", "call"]
    call_id: str | None = None  # If `kind` is `call`.


REPLY_PARENT = CallParent("reply")
USER_PARENT = CallParent("user")


@dataclass(frozen=True, eq=False)
class Tool:
    server: str
    name: str
    definition: JSONObject  # As the server sent it.
    forwards_arguments: bool = True  # False only for a built-in tool that declares so in its `Effects`.

    @property
    def label(self) -> str:
        return f"{self.server}.{self.name}"

    @property
    def schema(self) -> JSONObject:
        return self.definition.get("inputSchema") or {"type": "object"}

    @property
    def description(self) -> str:
        return str(self.definition.get("description") or self.definition.get("title") or "")

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.definition)

    def has_hint(self, annotation: str) -> bool:
        return self.get_annotation(annotation) is True

    def get_annotation(self, name: str) -> object:
        annotations = self.definition.get("annotations")
        return annotations.get(name) if isinstance(annotations, dict) else None


@dataclass(frozen=True)
class Listing:
    """A server's tool definitions and instructions: everything from it that reaches the model unrequested."""

    tools: Mapping[str, JSONObject] = field(default_factory=dict)
    instructions: str = ""


@dataclass(frozen=True)
class Call:
    """A tool call, with the reason for the gate's decision."""

    id: str
    server: str
    tool: str
    arguments: JSONObject
    reason: str

    @property
    def fingerprint(self) -> str:
        """Equal for two calls of the same tool with the same arguments."""
        return compute_digest([self.server, self.tool, self.arguments])


@dataclass(frozen=True)
class Answer:
    approved: bool
    scope: Scope = "once"
    argument: str | None = None  # For the scope `value`: the argument to bind. None binds all arguments.
    note: str = ""  # Sent to the model.
    stop: bool = False  # With a denial: also end the run.
    by: str = "approver"  # Recorded in the journal.


@dataclass(frozen=True)
class Offer:
    """A scope of approval, beyond the one call, that the approver may choose."""

    label: str
    scope: Scope
    argument: str | None = None


@dataclass(frozen=True)
class ApprovalRequest(Call):
    session: str = ""
    origins: Mapping[str, str] = field(default_factory=dict)  # Where each address, path or id first appeared.
    preview: str | None = None  # A diff or a description, from a bundled server.
    offers: tuple[Offer, ...] = ()
    upcoming: tuple[Call, ...] = ()  # The later calls of this step that also need approval.


@dataclass(frozen=True)
class Review:
    """A project's configuration file or a server's changed tools, which need consent before they are used."""

    subject: str
    details: str


@dataclass(frozen=True)
class Elicitation:
    """A server's request for user input: a form with a `schema`, or a `url` to visit."""

    server: str
    message: str
    schema: JSONObject | None = None
    url: str | None = None


type Approver = Callable[[ApprovalRequest], Awaitable[bool | Answer]]
type Reviewer = Callable[[Review], Awaitable[bool]]
type Elicitor = Callable[[Elicitation], Awaitable[JSONObject | None]]
"""Returns the form's values (`{}` to accept a URL), or None to decline."""
