"""Converts a stored session to an eval case that replays it."""

import io
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from doorkeep.calls import Tool
from doorkeep.config.schema import HOST_SERVER, SUBMIT_RESULT, Limits
from doorkeep.errors import UsageError
from doorkeep.evals.attempts import Attempt, list_attempts, split_by_task
from doorkeep.evals.cases import FORMAT_VERSION
from doorkeep.framing import format_approval_note
from doorkeep.journal.entries import (
    CallEntry,
    CompactionEntry,
    DecisionEntry,
    EndEntry,
    Entry,
    ReplyEntry,
    SetupEntry,
    TaskEntry,
)
from doorkeep.journal.store import Store
from doorkeep.messages import JSONObject, Text
from doorkeep.trust.policy import matches_tool_pattern

_REPRODUCIBLE_LIMITS = ("max_steps", "max_repeats")


async def record_case(store: Store, session: str) -> JSONObject:
    journal = await store.load_entries(session)
    runs = split_by_task(journal)
    if not runs:
        raise UsageError(f"Session {session} contains no task, so there is nothing to replay.")
    setup = _filter_entries(SetupEntry, journal)[-1]
    was_compacted = any(isinstance(entry, CompactionEntry) for entry in journal)
    first_turn, *later_turns = (_build_turn(entries, was_compacted=was_compacted) for entries in runs)
    header = {"version": FORMAT_VERSION, "name": f"session {session}", "config": setup.config, "cwd": setup.cwd}
    return {
        **_remove_empty_values(header),
        **first_turn,
        **_remove_empty_values({"then": later_turns}),
        "recorded": await _record_tools(store, session, journal),
    }


async def _record_tools(store: Store, session: str, journal: Sequence[Entry]) -> JSONObject:
    """Return the definition and the results of each called tool, by server and tool name."""
    tools_by_server: dict[str, JSONObject] = {}
    for entry in _filter_entries(DecisionEntry, journal):
        if entry.definition:
            server_tools = tools_by_server.setdefault(entry.server, {})
            server_tools[entry.tool] = {"definition": entry.definition, "results": []}
    for attempt in list_attempts(journal):
        call = attempt.call
        recorded_tool = tools_by_server.get(call.server, {}).get(call.tool)
        if attempt.is_sent and recorded_tool:
            text = await store.load_text(session, call.id) or _remove_approval_note(attempt)
            outcome = attempt.outcome if attempt.outcome in ("ok", "unknown") else "error"
            recorded_tool["results"].append({"arguments": call.arguments, "text": text, "outcome": outcome})
    return tools_by_server


def _remove_approval_note(attempt: Attempt) -> str:
    if attempt.answer and attempt.answer.note:
        return attempt.result_text.removesuffix(format_approval_note(attempt.answer.note))
    return attempt.result_text


def _build_turn(entries: Sequence[Entry], *, was_compacted: bool) -> JSONObject:
    setups = _filter_entries(SetupEntry, entries)
    initial_allow = setups[0].allow
    attempts = list_attempts(entries)
    texts = _list_task_texts(entries)
    limits = {name: value for name, value in setups[-1].overrides.items() if name in Limits.model_fields}
    if was_compacted:  # A replay is never compacted, so it counts far more tokens than the session used.
        limits |= {"max_tokens": 10**12, "max_session_tokens": None}
    approved_attempts = [
        attempt for attempt in attempts if attempt.is_approved or _is_allowed_on_resume(attempt, initial_allow)
    ]
    options = {
        "attachments": [text.text for text in texts if text.source == "attachment"],
        "output_schema": setups[-1].schema,
        "allow": list(initial_allow),
        "limits": limits,
        "approve": [_build_call_pattern(attempt) for attempt in approved_attempts],
    }
    call_checks = [_build_call_check(attempt, initial_allow) for attempt in attempts if _is_reproducible(attempt)]
    task = " ".join(text.text for text in texts if text.source != "attachment")
    return {
        "task": task or "(attachments alone)",
        "typed": any(text.source == "typed" for text in texts),
        **_remove_empty_values(options),
        "replies": _build_replies(entries),
        "expect": _build_status_expectation(entries, attempts) | _remove_empty_values({"calls": call_checks}),
    }


def _list_task_texts(entries: Sequence[Entry]) -> list[Text]:
    if isinstance(entries[1], CallEntry):
        return [Text(f"Call {entries[1].use.name}", "host")]
    task_entry = _filter_entries(TaskEntry, entries)[-1]
    return [block for block in task_entry.blocks if isinstance(block, Text)]


def _is_allowed_on_resume(attempt: Attempt, initial_allow: Sequence[str]) -> bool:
    """An `--allow` pattern added on resume did not apply from the start, so it is replayed as an approval."""
    if attempt.reason_code != "--allow":
        return False
    tool = Tool(attempt.call.server, attempt.call.tool, {})
    return not any(matches_tool_pattern(pattern, tool) for pattern in initial_allow)


def _is_reproducible(attempt: Attempt) -> bool:
    """The built-in search and paging tools depend on the model's context window, and are always allowed."""
    if not attempt.decision:
        return False
    return attempt.call.server != HOST_SERVER or attempt.call.tool == SUBMIT_RESULT


def _build_call_pattern(attempt: Attempt) -> JSONObject:
    call = attempt.call
    return {"tool": f"{call.server}.{call.tool}" if call.server else "*", "id": call.id}


def _build_call_check(attempt: Attempt, initial_allow: Sequence[str]) -> JSONObject:
    pattern = _build_call_pattern(attempt)
    if _is_allowed_on_resume(attempt, initial_allow):
        return pattern | {"outcome": attempt.outcome}
    return pattern | {"decision": attempt.decision}


def _build_status_expectation(entries: Sequence[Entry], attempts: Sequence[Attempt]) -> JSONObject:
    """Interruptions, provider failures, and time and token limits do not recur in a replay, so they expect `any`."""
    end_entries = _filter_entries(EndEntry, entries)
    if not end_entries:
        return {"status": "any"}
    end_entry = end_entries[-1]
    if end_entry.status == "done" and end_entry.output is not None:
        return {"status": "done", "output": end_entry.output}
    if end_entry.status == "limit" and end_entry.cause in _REPRODUCIBLE_LIMITS:
        return {"status": "limit"}
    if end_entry.status == "paused" and not any(map(_was_answered, attempts)):
        return {"status": "paused"}
    return {"status": "any"}


def _was_answered(attempt: Attempt) -> bool:
    return attempt.decision == "asked" and (attempt.is_approved or attempt.outcome is not None)


def _build_replies(entries: Sequence[Entry]) -> list[JSONObject]:
    if isinstance(entries[1], CallEntry):  # The scripted model repeats the user's direct call.
        tool_use = entries[1].use
        return [{"calls": [{"id": tool_use.id, "tool": tool_use.name, "arguments": tool_use.arguments}]}]
    replies = [_build_reply(entry) for entry in _filter_entries(ReplyEntry, entries)]
    for reply in replies[:-1]:
        if "stop" in reply and "calls" not in reply:  # This reply ended the run, which was then resumed.
            reply["stop"] = "pause"
    return replies


def _build_reply(entry: ReplyEntry) -> JSONObject:
    calls = [
        {"id": tool_use.id, "tool": tool_use.name, "arguments": "unreadable" if tool_use.fault else tool_use.arguments}
        for tool_use in entry.message.calls
    ]
    stop_reason = None if entry.stop in ("end", "tool_use") else entry.stop
    return _remove_empty_values({"text": entry.message.text, "calls": calls, "stop": stop_reason})


def _filter_entries[T](entry_type: type[T], entries: Sequence[Entry]) -> list[T]:
    return [entry for entry in entries if isinstance(entry, entry_type)]


def _remove_empty_values(mapping: JSONObject) -> JSONObject:
    return {key: value for key, value in mapping.items() if value}


class _CaseRepresenter(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> Any:
        """Only the double-quoted style preserves every character."""
        style = None if data.isascii() and data.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_CaseRepresenter.add_representer(str, _CaseRepresenter.represent_str)


def to_yaml(data: object) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _CaseRepresenter
    yaml.width = 2**31
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    buffer = io.StringIO()
    yaml.dump(data, buffer)
    return buffer.getvalue()
