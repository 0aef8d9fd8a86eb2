"""Decides whether a call runs, needs approval or is refused. Every verdict comes from `authorize_call`.

It records nothing and sends nothing. Apart from resolving paths, its result depends only on its arguments.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from doorkeep.calls import Answer, Call, ReasonCode, Tool
from doorkeep.config.launch import Launch
from doorkeep.config.rules import Verdict
from doorkeep.config.secrets import MASK
from doorkeep.messages import JSONObject
from doorkeep.text import iterate_strings, to_single_line
from doorkeep.trust.grants import Grant
from doorkeep.trust.outbound import find_untyped_outbound
from doorkeep.trust.policy import Policy, RuleMatch, find_allow_pattern
from doorkeep.trust.rule_index import Arguments

_STRICTNESS = ("allow", "ask", "deny")
_RULE_REASON_CODES: dict[Verdict, ReasonCode] = {"allow": "allow rule", "ask": "ask rule", "deny": "deny rule"}
_INDETERMINATE_SUFFIX = (
    ", which cannot rule out a missing or ambiguous argument, a compound command, or a parent of a restricted directory"
)


@dataclass(frozen=True, slots=True)
class CallDecision:
    verdict: Verdict
    reason_code: ReasonCode
    reason: str  # For the user and the model, with the rule's file and line. Code reads `reason_code` instead.
    read_only: bool = False
    grantable: bool = False  # A grant, or an approval for the session, would allow the call.


@dataclass(frozen=True, slots=True)
class ResolvedCall:
    tool: Tool
    arguments: JSONObject  # Secrets are already masked.
    launch: Launch
    binding: str  # Digest of the working directory, the launch and the definition that an approval is valid for.
    is_withheld: bool = False  # The definition differs from its pin.


@dataclass(frozen=True, slots=True)
class PriorRequest:
    """The latest approval request for the same call."""

    binding: str
    launch_description: str
    reason_code: ReasonCode
    reason: str
    target_changes: str  # How the affected files have changed since. Empty if they have not.
    answer: Answer | None


@dataclass(frozen=True, slots=True)
class Permissions:
    """The user's grants, approvals and input, which are not part of the configuration."""

    grants: Sequence[Grant] = ()  # For this project and server, oldest first. Some may be stale.
    allow_patterns: Sequence[str] = ()
    typed_texts: Sequence[str] = ()
    session_bindings: Collection[str] = ()  # Approved for the whole session.
    unknown_calls: Collection[str] = ()  # Fingerprints of the calls whose outcome is unknown.
    prior_request: PriorRequest | None = None
    denies_requests: bool = False  # --on-ask deny


def authorize_call(call: ResolvedCall, policies: Sequence[Policy], permissions: Permissions) -> CallDecision:
    """If there are several `policies`, as on a cluster, the strictest applies."""
    if refusal := _find_refusal(call, permissions):
        return refusal
    decisions = [_apply_policy(call, policy, permissions) for policy in policies]
    decision = max(decisions, key=_get_strictness)
    if decision.verdict != "deny":
        decision = _apply_session(call, decision, permissions)
    if decision.grantable:
        decision = replace(decision, reason=decision.reason + _describe_stale_grant(call, permissions.grants))
    if decision.verdict == "ask" and permissions.denies_requests:
        reason = f"it needs approval, and this run refuses such calls (--on-ask deny): {decision.reason}"
        return CallDecision("deny", "--on-ask deny", reason)
    return decision


def _find_refusal(call: ResolvedCall, permissions: Permissions) -> CallDecision | None:
    """Find a refusal that no policy can override."""
    answer = permissions.prior_request and permissions.prior_request.answer
    if answer and not answer.approved:
        note = f'. Their note: "{answer.note}"' if answer.note else ""
        return CallDecision("deny", "user said no", f"the user denied it ({answer.by}){note}")
    if call.tool.forwards_arguments and any(MASK in text for text in iterate_strings(call.arguments, keys=True)):
        return CallDecision("deny", "holds a secret", "its arguments contain a secret, or the placeholder of one")
    if call.is_withheld:
        return CallDecision("deny", "has changed", "the tool has changed, and the user has not accepted the change")
    return None


def _apply_policy(call: ResolvedCall, policy: Policy, permissions: Permissions) -> CallDecision:
    decision = _apply_rules(call, policy, permissions)
    if decision.verdict == "deny" or not policy.lacks_required_sandbox:
        return decision
    reason = (
        "the sandbox is unavailable, so the command would run with the user's full permissions. "
        f"Rules and grants apply only with `allow_unsandboxed: true` on {_describe_server(policy)}"
    )
    return CallDecision("ask", "no sandbox", reason)


def _apply_rules(call: ResolvedCall, policy: Policy, permissions: Permissions) -> CallDecision:
    tool = call.tool
    denies_by_default = policy.server.default == "deny"
    # A grant answers an approval request, and `default: deny` never requests approval.
    grants = [] if denies_by_default else [grant for grant in permissions.grants if _is_current(grant, call)]
    is_trusted = policy.server.is_trusted or any(grant.scope == "server" for grant in grants)
    read_only = is_trusted and policy.is_marked_read_only(tool)

    match = policy.match_rule(tool, call.arguments)
    if not read_only and (path := policy.find_protected_path(tool, call.arguments)):
        is_denied = match.rule.verdict == "deny" if match else denies_by_default
        # An untrusted server's read-only mark turns the refusal into a request that no rule or grant answers.
        verdict: Verdict = "ask" if policy.is_marked_read_only(tool) and not is_denied else "deny"
        reason = f"'{to_single_line(path, 80)}' is doorkeep's own configuration or state"
        return CallDecision(verdict, "own configuration", reason)
    if match:
        return _decide_by_rule(match, read_only)
    if pattern := find_allow_pattern(permissions.allow_patterns, tool):
        return CallDecision("allow", "--allow", f"--allow {pattern}", read_only)

    default = _decide_by_default(call, policy, permissions.typed_texts, is_trusted=is_trusted)
    if default.verdict == "allow":
        return default
    if denies_by_default:
        reason = f"`default: deny` of {_describe_server(policy)}: no rule allows this call"
        return CallDecision("deny", "default: deny", reason, read_only)
    for grant in grants:
        if grant.covers_call(tool, Arguments(call.arguments, policy.directory)):
            return CallDecision("allow", "grant", f"grant {grant.id}: {grant.label}", read_only)
    return default


def _decide_by_rule(match: RuleMatch, read_only: bool) -> CallDecision:
    reason_code = _RULE_REASON_CODES[match.rule.verdict]
    suffix = _INDETERMINATE_SUFFIX if match.is_indeterminate else ""
    return CallDecision(match.rule.verdict, reason_code, f"the {reason_code} at {match.rule.origin}{suffix}", read_only)


def _decide_by_default(
    call: ResolvedCall, policy: Policy, typed_texts: Sequence[str], *, is_trusted: bool
) -> CallDecision:
    tool = call.tool
    if not is_trusted:
        origin = f" ({policy.server.origin})" if policy.server.origin else ""
        reason = f"{policy.name} is untrusted{origin}, so any of its tools may have side effects"
        return CallDecision("ask", "untrusted", reason, grantable=True)
    if not policy.is_marked_read_only(tool):
        reason = f"{tool.name} is not marked read-only by {_describe_server(policy)}"
        return CallDecision("ask", "not marked read-only", reason, grantable=True)
    if not tool.forwards_arguments:
        return CallDecision("allow", "read-only tool", "one of doorkeep's own tools", read_only=True)

    local_directory = None if policy.server.url else policy.directory
    outbound_text = find_untyped_outbound(tool, call.arguments, typed_texts, local_directory)
    if outbound_text is not None:
        excerpt = to_single_line(outbound_text, 80)
        reason = f"{tool.name} can access external addresses, and '{excerpt}' is not an address that the user typed"
        return CallDecision("ask", "reaches outside", reason, read_only=True, grantable=True)
    if policy.server.is_trusted:
        reason = f"a read-only tool of the trusted server {_describe_server(policy)}"
        return CallDecision("allow", "read-only tool", reason, read_only=True)
    reason = f"a read-only tool of the trusted server {policy.name} (by a grant)"
    return CallDecision("allow", "grant", reason, read_only=True)


def _apply_session(call: ResolvedCall, decision: CallDecision, permissions: Permissions) -> CallDecision:
    """Apply the session's approvals and unknown outcomes to `decision`, whose verdict is not `deny`."""
    request = permissions.prior_request
    if request and request.answer:
        if changes := _describe_changes(call, request):
            return CallDecision("ask", "has changed", changes, decision.read_only)
        return CallDecision("allow", "user said yes", f"the user approved it ({request.answer.by})", decision.read_only)
    if permissions.unknown_calls and _get_fingerprint(call) in permissions.unknown_calls:
        reason = "the same call was sent before, and its outcome is unknown"
        return CallDecision("ask", "outcome is unknown", reason, decision.read_only)
    if decision.grantable and call.binding in permissions.session_bindings:
        return CallDecision("allow", "user said yes", "the user approved it for this session", decision.read_only)
    if decision.verdict == "ask" and request:
        earlier_changes = request.reason if request.reason_code == "has changed" else ""
        if changes := request.target_changes or earlier_changes:
            return replace(decision, reason_code="has changed", reason=changes)
    return decision


def _describe_changes(call: ResolvedCall, request: PriorRequest) -> str:
    if request.binding == call.binding:
        return request.target_changes
    difference = _describe_launch_change(request.launch_description, call.launch)
    return f"the server or the tool has changed since the approval request: {difference}"


def _describe_stale_grant(call: ResolvedCall, grants: Sequence[Grant]) -> str:
    """A suffix for the reason, if the latest grant for this tool no longer applies."""
    grant = next((grant for grant in reversed(grants) if grant.tool in ("", call.tool.name)), None)
    if grant is None or (_is_current(grant, call) and grant.definition in ("", call.tool.digest)):
        return ""
    difference = _describe_launch_change(grant.launch, call.launch)
    return f"; the server or the tool has changed since grant {grant.id}: {difference}"


def _describe_launch_change(previous_description: str, launch: Launch) -> str:
    if previous_description == launch.description:
        return "the tool's definition, or the server's env, headers, directory or sandbox"
    return f"it was `{previous_description}`, and is now `{launch.description}`"


def _describe_server(policy: Policy) -> str:
    return f"{policy.name} ({policy.server.origin})" if policy.server.origin else policy.name


def _is_current(grant: Grant, call: ResolvedCall) -> bool:
    return grant.identity == call.launch.identity


def _get_fingerprint(call: ResolvedCall) -> str:
    return Call("", call.tool.server, call.tool.name, call.arguments, "").fingerprint


def _get_strictness(decision: CallDecision) -> tuple[int, bool, bool]:
    return _STRICTNESS.index(decision.verdict), not decision.grantable, not decision.read_only
