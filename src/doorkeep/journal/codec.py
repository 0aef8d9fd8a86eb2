"""The JSON form of journal entries: the stored format, also used by `show --json` and the HTTP event stream.

Never rename a key. Give a new key a default in the decoder, and add it to web/schemas.json.
"""

from collections.abc import Callable
from typing import Any, Literal, assert_never, get_args

from pydantic_core import SchemaValidator, core_schema

from doorkeep.calls import Answer, CallParent, Outcome, ReasonCode, Scope
from doorkeep.events import Status
from doorkeep.journal.entries import (
    AnswerEntry,
    CallEntry,
    CompactionEntry,
    DecisionEntry,
    EndEntry,
    Entry,
    LoadedToolsEntry,
    NoteEntry,
    ReplyEntry,
    ResultEntry,
    SetupEntry,
    TaskEntry,
    UsageEntry,
)
from doorkeep.messages import (
    Block,
    Image,
    JSONObject,
    Message,
    Source,
    StopReason,
    Text,
    Thinking,
    ToolResult,
    ToolUse,
    Usage,
)
from doorkeep.serializers import encode_usage

type _Validator[T] = Callable[[object], T]


def _build_validator(schema: core_schema.CoreSchema, *, nullable: bool = False) -> _Validator[Any]:
    return SchemaValidator(core_schema.nullable_schema(schema) if nullable else schema).validate_python


def _build_enum_validator(*values: str) -> _Validator[Any]:
    return _build_validator(core_schema.literal_schema(list(values)))


_STRING = core_schema.str_schema()
_STRING_MAP = core_schema.dict_schema(_STRING, _STRING)

_to_str: _Validator[str] = _build_validator(_STRING)
_to_int: _Validator[int] = _build_validator(core_schema.int_schema())
_to_float: _Validator[float] = _build_validator(core_schema.float_schema())
_to_bool: _Validator[bool] = _build_validator(core_schema.bool_schema())
_to_list: _Validator[list[Any]] = _build_validator(core_schema.list_schema())
_to_object: _Validator[JSONObject] = _build_validator(core_schema.dict_schema())
_to_str_map: _Validator[dict[str, str]] = _build_validator(_STRING_MAP)
_to_str_pair: _Validator[tuple[str, str]] = _build_validator(core_schema.tuple_schema([_STRING, _STRING]))
_to_optional_str: _Validator[str | None] = _build_validator(_STRING, nullable=True)
_to_optional_int: _Validator[int | None] = _build_validator(core_schema.int_schema(), nullable=True)
_to_optional_float: _Validator[float | None] = _build_validator(core_schema.float_schema(), nullable=True)
_to_optional_object: _Validator[JSONObject | None] = _build_validator(core_schema.dict_schema(), nullable=True)
_to_optional_str_map: _Validator[dict[str, str] | None] = _build_validator(_STRING_MAP, nullable=True)
_to_reason_code: _Validator[ReasonCode] = _build_enum_validator(*get_args(ReasonCode))
_to_outcome: _Validator[Outcome] = _build_enum_validator(*get_args(Outcome))
_to_scope: _Validator[Scope] = _build_enum_validator(*get_args(Scope))
_to_source: _Validator[Source] = _build_enum_validator(*get_args(Source))
_to_status: _Validator[Status] = _build_enum_validator(*get_args(Status))
_to_stop_reason: _Validator[StopReason] = _build_enum_validator(*get_args(StopReason))
_to_on_ask: _Validator[Literal["pause", "deny"]] = _build_enum_validator("pause", "deny")
_to_role: _Validator[Literal["user", "assistant", "tool"]] = _build_enum_validator("user", "assistant", "tool")
_to_parent_kind: _Validator[Literal["user", "call"]] = _build_enum_validator("user", "call")
_to_verdict: _Validator[Literal["allow", "ask", "deny"]] = _build_enum_validator("allow", "ask", "deny")


def encode_entry(entry: Entry) -> JSONObject:
    data = _encode_entry_fields(entry)
    data["type"] = entry.type
    data["time"] = entry.time
    return data


def _encode_entry_fields(entry: Entry) -> JSONObject:
    match entry:
        case ReplyEntry():
            return {
                "message": _encode_message(entry.message),
                "stop": entry.stop,
                "usage": encode_usage(entry.usage),
                "cost": entry.cost,
                "currency": entry.currency,
                "constrained": entry.is_constrained,
            }
        case DecisionEntry():
            return {
                "call_id": entry.call_id,
                "server": entry.server,
                "tool": entry.tool,
                "verdict": entry.verdict,
                "ground": entry.reason_code,
                "reason": entry.reason,
                "side_effects": entry.has_side_effects,
                "binding": entry.binding,
                "launch": entry.launch,
                "instance": entry.instance_id,
                "definition": entry.definition,
                "losses": entry.removed_lines_digest,
                "targets": entry.targets,
            }
        case ResultEntry():
            return {
                "result": _encode_block(entry.result),
                "outcome": entry.outcome,
                "seconds": entry.seconds,
                "kept": entry.is_stored,
            }
        case SetupEntry():
            return {
                "cwd": entry.cwd,
                "config": entry.config,
                "choices": entry.overrides,
                "schema": entry.schema,
                "allow": entry.allow,
                "on_ask": entry.on_ask,
                "chosen_at": entry.overrides_time,
                "has_context": entry.has_context,
                "policies": entry.policies,
            }
        case TaskEntry():
            # "blocks" must be the first key: an SQL query matches on that prefix.
            return {"blocks": [_encode_block(block) for block in entry.blocks]}
        case NoteEntry():
            return {"text": entry.text, "restarted": entry.restarted_instances}
        case UsageEntry():
            return {"usage": encode_usage(entry.usage), "cost": entry.cost, "currency": entry.currency}
        case CallEntry():
            parent = {"kind": entry.parent.kind, "call_id": entry.parent.call_id}
            return {"use": _encode_block(entry.use), "parent": parent}
        case AnswerEntry():
            return {"call_id": entry.call_id, "answer": _encode_answer(entry.answer)}
        case LoadedToolsEntry():
            return {"tools": entry.tools}
        case CompactionEntry():
            return {
                "cleared": entry.cleared_count,
                "summarised": entry.summarised_count,
                "summary": entry.summary,
                "words_from": entry.user_text_start,
                "head": entry.head_size,
            }
        case EndEntry():
            return {
                "status": entry.status,
                "error": entry.error,
                "output": entry.output,
                "seconds": entry.seconds,
                "cause": entry.cause,
                "http_status": entry.http_status,
            }
        case _:
            assert_never(entry)


def decode_entry(data: Any) -> Entry:
    """Raise ValueError unless `data` is a valid entry of a known type. Unknown keys are ignored."""
    try:
        return _decode_entry(data)
    except (KeyError, TypeError) as error:
        raise ValueError(f"The entry lacks a required key, or has a value of the wrong type: {error}") from error


def _decode_entry(data: JSONObject) -> Entry:
    entry_type = data["type"]
    time = _to_optional_float(data.get("time"))
    match entry_type:
        case "replied":
            return ReplyEntry(
                message=_decode_message(data["message"]),
                stop=_to_stop_reason(data["stop"]),
                usage=_decode_usage(_to_object(data["usage"])),
                cost=_to_optional_float(data["cost"]),
                currency=_to_str(data.get("currency", "USD")),
                is_constrained=_to_bool(data.get("constrained", False)),
                time=time,
            )
        case "decided":
            return DecisionEntry(
                call_id=_to_str(data["call_id"]),
                server=_to_str(data["server"]),
                tool=_to_str(data["tool"]),
                verdict=_to_verdict(data["verdict"]),
                reason_code=_to_reason_code(data["ground"]),
                reason=_to_str(data["reason"]),
                has_side_effects=_to_bool(data.get("side_effects", False)),
                binding=_to_str(data.get("binding", "")),
                launch=_to_str(data.get("launch", "")),
                instance_id=_to_str(data.get("instance", "")),
                definition=_to_optional_object(data.get("definition")),
                removed_lines_digest=_to_str(data.get("losses", "")),
                targets=_to_optional_str_map(data.get("targets")),
                time=time,
            )
        case "finished":
            return ResultEntry(
                result=_decode_tool_result(data["result"]),
                outcome=_to_outcome(data["outcome"]),
                seconds=_to_float(data.get("seconds", 0)),
                is_stored=_to_bool(data.get("kept", False)),
                time=time,
            )
        case "setup":
            return SetupEntry(
                cwd=_to_str(data["cwd"]),
                config=_to_optional_str(data.get("config")),
                overrides=_to_object(data.get("choices", {})),
                schema=_to_optional_object(data.get("schema")),
                allow=tuple(map(_to_str, _to_list(data.get("allow", [])))),
                on_ask=_to_on_ask(data.get("on_ask", "pause")),
                overrides_time=_to_float(data["chosen_at"]) if "chosen_at" in data else 0,
                has_context=_to_bool(data.get("has_context", False)),
                policies=_to_object(data.get("policies", {})),
                time=time,
            )
        case "tasked":
            return TaskEntry(blocks=tuple(map(_decode_task_block, _to_list(data["blocks"]))), time=time)
        case "noted":
            return NoteEntry(
                text=_to_str(data["text"]), restarted_instances=_to_str_map(data.get("restarted", {})), time=time
            )
        case "spent":
            return UsageEntry(
                usage=_decode_usage(_to_object(data["usage"])),
                cost=_to_optional_float(data["cost"]),
                currency=_to_str(data.get("currency", "USD")),
                time=time,
            )
        case "call":
            return CallEntry(use=_decode_tool_use(data["use"]), parent=_decode_parent(data["parent"]), time=time)
        case "answered":
            return AnswerEntry(call_id=_to_str(data["call_id"]), answer=_decode_answer(data["answer"]), time=time)
        case "loaded":
            return LoadedToolsEntry(tools=tuple(map(_to_str_pair, _to_list(data["tools"]))), time=time)
        case "compacted":
            return CompactionEntry(
                cleared_count=_to_int(data["cleared"]),
                summarised_count=_to_int(data["summarised"]),
                summary=_to_str(data.get("summary", "")),
                user_text_start=_to_int(data.get("words_from", 0)),
                head_size=_to_int(data.get("head", 0)),
                time=time,
            )
        case "ended":
            return EndEntry(
                status=_to_status(data["status"]),
                error=_to_optional_str(data.get("error")),
                output=data.get("output"),
                seconds=_to_float(data.get("seconds", 0)),
                cause=_to_optional_str(data.get("cause")),
                http_status=_to_optional_int(data.get("http_status")),
                time=time,
            )
    raise ValueError(f"Unknown entry type {entry_type!r}.")


def _encode_message(message: Message) -> JSONObject:
    blocks = [_encode_block(block) for block in message.blocks]
    return {"role": message.role, "blocks": blocks, "author": message.author}


def _decode_message(data: JSONObject) -> Message:
    return Message(
        role=_to_role(data["role"]),
        blocks=tuple(map(_decode_block, _to_list(data["blocks"]))),
        author=_to_str(data.get("author", "")),
    )


def _encode_block(block: Block) -> JSONObject:
    match block:
        case Text():
            return {"text": block.text, "source": block.source, "type": "text"}
        case ToolUse():
            return {
                "id": block.id,
                "name": block.name,
                "arguments": block.arguments,
                "fault": block.fault,
                "opaque": block.opaque,
                "type": "tool_use",
            }
        case ToolResult():
            return {
                "call_id": block.call_id,
                "text": block.text,
                "is_error": block.is_error,
                "images": [_encode_block(image) for image in block.images],
                "type": "tool_result",
            }
        case Thinking():
            return {"text": block.text, "opaque": block.opaque, "type": "thinking"}
        case Image():
            return {"media_type": block.media_type, "data": block.data, "type": "image"}
        case _:
            assert_never(block)


def _decode_block(data: JSONObject) -> Block:
    match data["type"]:
        case "text":
            return Text(text=_to_str(data["text"]), source=_to_source(data.get("source", "model")))
        case "tool_use":
            return _decode_tool_use(data)
        case "tool_result":
            return _decode_tool_result(data)
        case "thinking":
            return Thinking(text=_to_str(data["text"]), opaque=_to_object(data.get("opaque", {})))
        case "image":
            return _decode_image(data)
    raise ValueError(f"Unknown block type {data['type']!r}.")


def _decode_task_block(data: JSONObject) -> Text | Image:
    block = _decode_block(data)
    if not isinstance(block, Text | Image):
        raise ValueError(f"A task cannot contain a block of type {data['type']!r}.")
    return block


def _decode_tool_use(data: JSONObject) -> ToolUse:
    return ToolUse(
        id=_to_str(data["id"]),
        name=_to_str(data["name"]),
        arguments=_to_object(data["arguments"]),
        fault=_to_optional_str(data.get("fault")),
        opaque=_to_object(data.get("opaque", {})),
    )


def _decode_parent(data: JSONObject) -> CallParent:
    return CallParent(kind=_to_parent_kind(data["kind"]), call_id=_to_optional_str(data.get("call_id")))


def _decode_tool_result(data: JSONObject) -> ToolResult:
    return ToolResult(
        call_id=_to_str(data["call_id"]),
        text=_to_str(data["text"]),
        is_error=_to_bool(data.get("is_error", False)),
        images=tuple(map(_decode_image, _to_list(data.get("images", [])))),
    )


def _decode_image(data: JSONObject) -> Image:
    return Image(media_type=_to_str(data["media_type"]), data=_to_str(data["data"]))


def _decode_usage(data: JSONObject) -> Usage:
    return Usage(
        input_tokens=_to_int(data.get("input_tokens", 0)),
        output_tokens=_to_int(data.get("output_tokens", 0)),
        cache_read_tokens=_to_int(data.get("cache_read_tokens", 0)),
        cache_write_tokens=_to_int(data.get("cache_write_tokens", 0)),
        reasoning_tokens=_to_int(data.get("reasoning_tokens", 0)),
    )


def _encode_answer(answer: Answer) -> JSONObject:
    return {
        "approved": answer.approved,
        "scope": answer.scope,
        "argument": answer.argument,
        "note": answer.note,
        "stop": answer.stop,
        "by": answer.by,
    }


def _decode_answer(data: JSONObject) -> Answer:
    return Answer(
        approved=_to_bool(data["approved"]),
        scope=_to_scope(data.get("scope", "once")),
        argument=_to_optional_str(data.get("argument")),
        note=_to_str(data.get("note", "")),
        stop=_to_bool(data.get("stop", False)),
        by=_to_str(data.get("by", "approver")),
    )
