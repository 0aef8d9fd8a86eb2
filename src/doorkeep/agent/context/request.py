"""Builds the request for one step."""

from collections.abc import Sequence
from dataclasses import dataclass

from doorkeep.agent.active_model import ActiveModel
from doorkeep.agent.budget import Budget
from doorkeep.agent.context.system_prompt import build_system_prompt
from doorkeep.agent.context.toolset import Toolset
from doorkeep.agent.output_schema import OutputSchema
from doorkeep.config.secrets import Secrets
from doorkeep.journal.session import Session
from doorkeep.messages import JSONObject
from doorkeep.models.client import Request
from doorkeep.runtime.run_config import RunConfig
from doorkeep.runtime.tool_registry import ToolRegistry
from doorkeep.tools.catalog import RegisteredTool


@dataclass(frozen=True, slots=True)
class SizedRequest:
    request: Request
    size: int  # In characters.


@dataclass
class RequestBuilder:
    session: Session
    run_config: RunConfig
    active_model: ActiveModel
    budget: Budget
    toolset: Toolset
    registry: ToolRegistry
    output_schema: OutputSchema | None
    secrets: Secrets
    _masked_prompt: tuple[str, str] = ("", "")  # The last system prompt, before and after masking.

    def build_request(self) -> SizedRequest:
        config, history = self.run_config.config, self.session.history
        model_settings = self.active_model.get_model().settings
        # A reload may have changed the entry's thinking budget since the model was opened.
        model_entry = config.models.get(self.active_model.name, model_settings)
        tools = self.toolset.get_visible_tools()
        system_prompt = self.get_system_prompt(tools)
        size = _measure_overhead(system_prompt, tools) + history.size
        response_schema = self._get_response_schema()
        summarised_messages = history.messages[: history.compaction.summarised_count]
        request = Request(
            model=model_settings.id,
            messages=tuple(history.visible_messages),
            max_output_tokens=self.budget.get_output_cap(size),
            system=system_prompt,
            tools=() if response_schema else [registered_tool.spec for registered_tool in tools],
            effort=config.effort.later if self.session.run.step_count else config.effort.first,
            thinking_budget=config.thinking_budget or model_entry.thinking_budget,
            temperature=model_settings.temperature,
            seed=model_settings.seed,
            summarised=sum(message.role == "assistant" for message in summarised_messages),
            response_schema=response_schema,
        )
        return SizedRequest(request, size)

    def measure_overhead(self) -> int:
        """The characters that the next request takes beside its messages."""
        tools = self.toolset.get_visible_tools()
        return _measure_overhead(self.get_system_prompt(tools), tools)

    def get_system_prompt(self, tools: Sequence[RegisteredTool]) -> str:
        config = self.run_config.config
        prompt = build_system_prompt(
            config.system,
            self.registry.get_instructions(),
            has_tools=bool(tools),
            is_embedded_model=self.active_model.get_model().settings.provider == "local",
            submits_result=self.output_schema is not None and config.structured_output == "tool",
        )
        if prompt != self._masked_prompt[0]:
            self._masked_prompt = prompt, self.secrets.mask_text(prompt)
        return self._masked_prompt[1]

    def _get_response_schema(self) -> JSONObject | None:
        """With `structured_output: response_format`, the request after a reply without calls asks for the answer."""
        if not self.output_schema or self.run_config.config.structured_output != "response_format":
            return None
        state = self.session.run
        return self.output_schema.provider_schema if state.reply and not state.reply_calls else None


def _measure_overhead(system_prompt: str, tools: Sequence[RegisteredTool]) -> int:
    return len(system_prompt) + sum(registered_tool.size for registered_tool in tools)
