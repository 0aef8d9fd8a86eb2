"""Keeps a run and its session within their limits, by checking before each request."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from doorkeep.agent.active_model import ActiveModel, RequestSize
from doorkeep.config.schema import Config, Limits
from doorkeep.errors import DoorkeepError, UsageError
from doorkeep.journal.entries import UsageEntry
from doorkeep.journal.session import Session
from doorkeep.journal.state import UsageTotals
from doorkeep.messages import CHARACTERS_PER_TOKEN, Usage
from doorkeep.models import prices
from doorkeep.runtime.model_pool import ModelPool
from doorkeep.runtime.run_config import RunConfig

_CONSERVATIVE_CHARACTERS_PER_TOKEN = 3
_MAX_REPLY_TOKENS = 128_000  # No reply is longer, so a larger allowance needs no cap.
_SAFE_OUTPUT_CAP = 16_384  # Providers refuse a cap above the model's own, which is often unknown.
_MIN_USEFUL_REPLY_TOKENS = 16
_LIMITS_WITH_FLAGS = ("max_steps", "max_tokens", "max_cost")


class LimitReached(DoorkeepError):
    def __init__(self, run_config: RunConfig, limit_name: str, value: float, detail: str = "") -> None:
        self.kind = limit_name
        hint = _build_limit_hint(limit_name, is_overridden=limit_name in run_config.setup.overrides)
        super().__init__(f"Stopped by the limit {limit_name} ({value:,.10g}){detail}. {hint} to continue.")


def _build_limit_hint(limit_name: str, *, is_overridden: bool) -> str:
    if not is_overridden:
        return "Raise it in the model's entry" if limit_name == "max_output_tokens" else "Raise it in `limits`"
    has_flag = limit_name in _LIMITS_WITH_FLAGS
    option = f"--{limit_name.replace('_', '-')}" if has_flag else f"`limits={{{limit_name!r}: ...}}`"
    return f"It was set for this session: resume with a higher {option}"


@dataclass(frozen=True, slots=True)
class _Allowance:
    """The output tokens that one limit leaves for the next reply."""

    output_tokens: float
    limit_name: str
    limit_value: float


@dataclass(frozen=True)
class Budget:
    session: Session
    run_config: RunConfig
    active_model: ActiveModel
    models: ModelPool

    def check_step_limits(self) -> None:
        state, limits = self.session.run, self.run_config.limits
        if state.step_count >= limits.max_steps:
            raise LimitReached(self.run_config, "max_steps", limits.max_steps)
        if state.reply and state.reply.stop == "max_tokens" and state.repeat_count > 1 and not state.is_reply_rejected:
            output_tokens = state.reply.usage.output_tokens
            raise LimitReached(self.run_config, "max_output_tokens", output_tokens, ": a call was truncated twice")
        if state.repeat_count >= limits.max_repeats:
            detail = ": the model repeated the same calls with the same results"
            raise LimitReached(self.run_config, "max_repeats", limits.max_repeats, detail)

    def check_prices(self, config: Config) -> None:
        """Raise `UsageError` if `config` has a cost limit that cannot be measured, or names an unusable model."""
        model_names = self.models.get_fallback_chain(config.model or "")
        for limit_name, _, totals in self._get_cost_limits(config.limits):
            currencies = {totals.currency} - {None}
            for name in model_names:
                model_settings = self.models.resolve_settings(name)
                sample_cost = prices.compute_cost(model_settings, Usage(1000, 1000))
                if sample_cost is None:
                    raise UsageError(
                        f"{limit_name} is set, but no price is known for the model {name}. "
                        "Set its `price`, or remove the limit."
                    )
                if sample_cost:
                    currencies.add(model_settings.currency)
            if not totals.is_priced or len(currencies) > 1:
                raise UsageError(
                    f"{limit_name} cannot be enforced: part of the cost is unknown, or is in another currency."
                )

    def get_output_cap(self, request_size: int, *, extends_history: bool = True) -> int | None:
        """The `max_output_tokens` for a request of `request_size` characters. Raise if no useful reply fits."""
        input_tokens = self._estimate_input_tokens(request_size, extends_history)
        allowance = min(self._get_allowances(input_tokens), key=lambda allowance: allowance.output_tokens)
        if allowance.output_tokens < _MIN_USEFUL_REPLY_TOKENS:
            detail = ": the next request would exceed it"
            raise LimitReached(self.run_config, allowance.limit_name, allowance.limit_value, detail)

        configured_cap = self.active_model.get_model().settings.max_output_tokens
        free_tokens = (self.active_model.context_window or math.inf) - input_tokens
        max_reply_tokens = configured_cap or min(_MAX_REPLY_TOKENS, free_tokens)
        if allowance.output_tokens >= max_reply_tokens:
            return configured_cap
        return int(min(allowance.output_tokens, configured_cap or _SAFE_OUTPUT_CAP))

    def get_characters_per_token(self) -> float:
        """As the provider last counted this conversation, clamped to a plausible range."""
        last_request = self.active_model.measurements.last_request
        if not last_request or not last_request.token_count:
            return _CONSERVATIVE_CHARACTERS_PER_TOKEN
        ratio = last_request.character_count / last_request.token_count
        return max(1, min(ratio, CHARACTERS_PER_TOKEN))

    def compute_cost(self, usage: Usage, reported_cost: float | None) -> float | None:
        model = self.active_model.get_model()
        if reported_cost is not None and model.settings.currency == "USD":
            return reported_cost
        return model.compute_cost(usage)

    async def record_usage(self, usage: Usage, reported_cost: float | None = None) -> None:
        """For a request that adds no reply to the history."""
        currency = self.active_model.get_model().settings.currency
        await self.session.append_entries(UsageEntry(usage, self.compute_cost(usage, reported_cost), currency))

    def _estimate_input_tokens(self, request_size: int, extends_history: bool) -> int:
        """Start from the provider's last count, unless the request is unrelated or the history has shrunk."""
        baseline = self.active_model.measurements.last_request
        if not baseline or not extends_history or baseline.character_count > request_size:
            baseline = RequestSize(0, 0)
        new_tokens = (request_size - baseline.character_count) // _CONSERVATIVE_CHARACTERS_PER_TOKEN
        return max(0, baseline.token_count + new_tokens)

    def _get_allowances(self, input_tokens: int) -> Iterator[_Allowance]:
        limits = self.run_config.limits
        token_limits = (
            ("max_tokens", limits.max_tokens, self.session.run.usage_totals),
            ("max_session_tokens", limits.max_session_tokens, self.session.usage_totals),
        )
        for limit_name, max_tokens, totals in token_limits:
            if max_tokens:
                yield _Allowance(max_tokens - totals.usage.total - input_tokens, limit_name, max_tokens)
        for limit_name, max_cost, totals in self._get_cost_limits(limits):
            affordable_tokens = self._count_affordable_tokens(input_tokens, max_cost - totals.cost)
            yield _Allowance(affordable_tokens, limit_name, max_cost)

    def _count_affordable_tokens(self, input_tokens: int, remaining_cost: float) -> float:
        model = self.active_model.get_model()
        input_cost = model.compute_cost(Usage(input_tokens)) or 0
        # The input is most expensive if all of it is written to the cache.
        cache_write_cost = model.compute_cost(Usage(input_tokens, cache_write_tokens=input_tokens)) or 0
        output_budget = remaining_cost - max(input_cost, cache_write_cost)
        cost_per_token = ((model.compute_cost(Usage(input_tokens, 1000)) or 0) - input_cost) / 1000
        if cost_per_token > 0:
            return output_budget / cost_per_token
        return math.inf if output_budget > 0 else 0

    def _get_cost_limits(self, limits: Limits) -> list[tuple[str, float, UsageTotals]]:
        cost_limits = (
            ("max_cost", limits.max_cost, self.session.run.usage_totals),
            ("max_session_cost", limits.max_session_cost, self.session.usage_totals),
        )
        return [(limit_name, max_cost, totals) for limit_name, max_cost, totals in cost_limits if max_cost]


def estimate_usage(sent_characters: int, received_characters: int) -> Usage:
    """For a provider that reports no usage."""
    input_tokens = math.ceil(sent_characters / CHARACTERS_PER_TOKEN)
    return Usage(input_tokens, math.ceil(received_characters / CHARACTERS_PER_TOKEN))
