"""Maps an effort level and a thinking budget to the parameters that a Claude version accepts."""

import re
from typing import NamedTuple

from doorkeep.messages import JSONObject

_MODEL_ID_PATTERN = re.compile(r"claude-(?:([a-z]+)-)?(\d\d?)(?:[-.](\d)(?!\d))?")
_MIN_BUDGET = 1024
_HIGH_EFFORT_BUDGET = 16_000
_BUDGET_BY_EFFORT = {"minimal": _MIN_BUDGET, "low": 2048, "medium": 8192}  # For models without effort levels.


class ClaudeModel(NamedTuple):
    family: str
    version: float

    @property
    def requires_thinking(self) -> bool:
        if self.family in ("fable", "mythos"):
            return True
        return self.family != "haiku" and self.version >= 5.5


def parse_model_id(model_id: str) -> ClaudeModel:
    """Another vendor's model is treated as version 4.6, which accepts every `thinking` type."""
    id_match = _MODEL_ID_PATTERN.search(model_id)
    if not id_match:
        return ClaudeModel("", 4.6)
    family, major, minor = id_match.groups()
    return ClaudeModel(family or "", float(f"{major}.{minor or 0}"))


def resolve_thinking(
    model: ClaudeModel, effort: str | None, budget: int | None, max_output_tokens: int | None
) -> tuple[JSONObject, str | None]:
    """Return the closest `thinking` object and effort level that `model` accepts."""
    if effort == "none":
        if model == ClaudeModel("sonnet", 5.5):
            return {"type": "between_tools"}, None
        if model.requires_thinking:
            return {}, "low"
        return {"type": "disabled"}, None
    if not effort and not budget:
        return {}, None
    if model.version < 4.6 or (budget and model.version < 4.7):
        return _build_budget_thinking(effort, budget, max_output_tokens), None
    if effort == "minimal":
        effort = "low"
    elif effort == "xhigh" and model.version < 4.7:
        effort = "high"
    return {"type": "adaptive", "display": "summarized"}, effort


def _build_budget_thinking(effort: str | None, budget: int | None, max_output_tokens: int | None) -> JSONObject:
    if not budget:
        budget = _BUDGET_BY_EFFORT.get(effort or "", _HIGH_EFFORT_BUDGET)
    budget = max(budget, _MIN_BUDGET)
    if max_output_tokens and budget >= max_output_tokens:
        budget = max_output_tokens // 2  # The limit includes thinking, so half is reserved for the answer.
    if budget < _MIN_BUDGET:
        return {}
    return {"type": "enabled", "budget_tokens": budget}
