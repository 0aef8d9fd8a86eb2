"""Decides whether the latest reply ends the run and, if not, which correction to send to the model."""

import re
from dataclasses import dataclass

from doorkeep.agent.budget import Budget, LimitReached
from doorkeep.agent.output_schema import OutputSchema
from doorkeep.config.schema import HOST_SERVER, SUBMIT_RESULT
from doorkeep.journal.entries import EndEntry, ReplyEntry
from doorkeep.journal.session import Session
from doorkeep.runtime.run_config import RunConfig
from doorkeep.runtime.tool_registry import ToolRegistry
from doorkeep.text import to_json

_REPEAT_WARNING_THRESHOLD = 3
_CALL_AS_TEXT = re.compile(r'\s*(?:<tool_call>\s*)?\{\s*"name":\s*"([\w-]+)",\s*"(?:arguments|parameters)":')


@dataclass(frozen=True)
class Termination:
    session: Session
    run_config: RunConfig
    output_schema: OutputSchema | None
    registry: ToolRegistry
    budget: Budget

    def find_end(self) -> EndEntry | None:
        state = self.session.run
        if submitted_end := self._find_submitted_result():
            return submitted_end
        reply = state.reply
        if reply is None or state.reply_calls or reply.stop == "pause" or state.is_reply_rejected:
            return None

        text = reply.message.text
        if reply.stop == "refusal":
            return EndEntry("failed", f"The model, or its provider's filter, refused to answer. {text}".strip())
        if reply.stop == "max_tokens":
            raise self._explain_truncation(reply)
        if self.output_schema:
            return self._find_json_answer(reply, self.output_schema)

        is_repeated = state.repeat_count > 1
        if self._is_call_as_text(text):
            return EndEntry("failed", "The model repeatedly wrote a tool call as text.") if is_repeated else None
        if not text.strip():
            return EndEntry("failed", "The model returned an empty reply twice.") if is_repeated else None
        return EndEntry("done", output=text)

    def find_correction(self) -> str | None:
        """A note to the model about a reply that did not end the run."""
        state = self.session.run
        if state.reply is None or state.reply.stop == "pause":
            return None
        if state.reply_calls:
            if state.repeat_count < _REPEAT_WARNING_THRESHOLD:
                return None
            return "You keep making the same call and getting the same result. Do something else, or answer."

        text = state.reply.message.text
        if not self.output_schema:
            if self._is_call_as_text(text):
                return "That was text, so no tool ran. Make a real call, or answer the question in words."
            return "Your last reply was empty or truncated. Give your whole answer."
        if self.run_config.config.structured_output == "tool":
            return f"Call {SUBMIT_RESULT} with the answer."
        if state.reply.is_constrained:
            _, errors = self.output_schema.parse_text(text)
            return f"Correct this, and reply with the JSON alone:\n{errors}"
        schema = to_json(self.output_schema.provider_schema)
        return f"Now give the final answer as JSON alone, matching this schema: {schema}"

    def _find_submitted_result(self) -> EndEntry | None:
        if not self.output_schema:
            return None
        for state in self.session.run.reply_calls.values():
            if (state.call.server, state.call.tool, state.outcome) == (HOST_SERVER, SUBMIT_RESULT, "ok"):
                return EndEntry("done", output=self.output_schema.unwrap_value(state.use.arguments))
        return None

    def _find_json_answer(self, reply: ReplyEntry, output_schema: OutputSchema) -> EndEntry | None:
        """Small models often write the JSON in place of calling the tool. It is accepted if it is valid."""
        value, errors = output_schema.parse_text(reply.message.text)
        was_requested = reply.is_constrained or self.run_config.config.structured_output == "tool"
        return EndEntry("done", output=value) if was_requested and not errors else None

    def _explain_truncation(self, reply: ReplyEntry) -> LimitReached:
        if last_request := self.budget.active_model.measurements.last_request:
            # If a budget set the output cap, this raises with that budget's name.
            self.budget.get_output_cap(last_request.character_count + len(reply.message.text))
        return LimitReached(
            self.run_config, "max_output_tokens", reply.usage.output_tokens, ": the answer was truncated"
        )

    def _is_call_as_text(self, text: str) -> bool:
        """Small models write calls as text. Such a reply is not an answer, and it is never executed."""
        match = _CALL_AS_TEXT.match(text)
        return bool(match and self.registry.catalog.resolve_name(match[1]))
