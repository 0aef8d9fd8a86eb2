"""Gets one reply from the model, through retries and fallbacks, and records it with its cost."""

import math
import random
from dataclasses import dataclass

import anyio

from doorkeep.agent.active_model import ActiveModel, RequestSize
from doorkeep.agent.budget import Budget, LimitReached, estimate_usage
from doorkeep.agent.context.compaction import Compactor
from doorkeep.agent.context.request import RequestBuilder, SizedRequest
from doorkeep.agent.context.truncation_check import TRUNCATION_WARNING, is_history_truncated
from doorkeep.agent.reply_stream import DeltaForwarder, sanitize_reply
from doorkeep.agent.run_events import RunEvents
from doorkeep.config.models import ENVIRONMENT_MODEL_NAME
from doorkeep.config.secrets import Secrets
from doorkeep.errors import ModelError
from doorkeep.events import StepFinished, StepRetried, StepStarted
from doorkeep.journal.entries import ReplyEntry
from doorkeep.journal.history import measure_message
from doorkeep.journal.session import Session
from doorkeep.models.client import Reply
from doorkeep.models.timeout import ModelTimeoutError, complete_with_timeout
from doorkeep.runtime.run_config import RunConfig

MAX_RETRIES = 2
MAX_RETRY_AFTER_SECONDS = 120  # A longer Retry-After counts as a failure.
_MAX_OVERFLOW_RETRIES = 6
_MIN_CONTEXT_WINDOW = 4096


@dataclass(frozen=True)
class ModelCaller:
    session: Session
    run_config: RunConfig
    active_model: ActiveModel
    budget: Budget
    request_builder: RequestBuilder
    compactor: Compactor
    events: RunEvents
    secrets: Secrets

    async def open_model(self) -> None:
        self.budget.check_prices(self.run_config.config)
        await self.active_model.open_model()

    async def request_reply(self) -> None:
        """Append the next reply to the session. If a model fails, continue with its fallback."""
        while True:
            await self.open_model()
            try:
                return await self._request_with_retries()
            except ModelError as error:
                if not self.active_model.fallback_names:
                    if isinstance(error, ModelTimeoutError):
                        timeout = self.run_config.limits.model_timeout
                        raise LimitReached(self.run_config, "model_timeout", timeout) from None
                    raise
                self._fall_back(error)

    def _fall_back(self, error: ModelError) -> None:
        self.active_model.mark_failed()
        self._emit_retry(str(error), 0, error)
        fallback_name = self.active_model.fallback_names[0]
        self.events.emit_notice(
            f"The model {self.active_model.name} failed, so this run falls back to {fallback_name}."
        )

    async def _request_with_retries(self) -> None:
        retry_count = overflow_count = 0
        await self.request_builder.toolset.selection.preload_tools()
        while True:
            await self.compactor.fit_history(self.request_builder.measure_overhead())
            sized_request = self.request_builder.build_request()
            try:
                return await self._send_request(sized_request)
            except ModelError as error:
                may_shrink = error.overflow and overflow_count < _MAX_OVERFLOW_RETRIES
                if may_shrink and await self._shrink_request(sized_request):
                    overflow_count += 1
                    self._emit_retry("The request exceeded the model's context window.", 0, error)
                    continue
                delay = _get_retry_delay(error, retry_count)
                retry_count += 1
                self._emit_retry(str(error), delay, error)
                await anyio.sleep(delay)

    async def _shrink_request(self, refused: SizedRequest) -> bool:
        """React to a request that was refused as too long. Return whether the next request will differ."""
        context_window = self.active_model.context_window
        if context_window is None:
            self.events.notify_once(
                "The model's context window is unknown, so it is estimated from the error. Set `context_window`."
            )
        output_cap = refused.request.max_output_tokens
        refused_tokens = refused.size / self.budget.get_characters_per_token() + (output_cap or 0)
        inferred_window = max(_MIN_CONTEXT_WINDOW, refused_tokens * 0.9)
        self.active_model.measurements.context_window = int(min(context_window or math.inf, inferred_window))
        if self.budget.get_output_cap(refused.size) != output_cap:
            return True
        return await self.compactor.compact_history(self.session.history.size * 2 // 3)

    async def _send_request(self, sized_request: SizedRequest) -> None:
        model, name = self.active_model.get_model(), self.active_model.name
        display_name = model.settings.id if name == ENVIRONMENT_MODEL_NAME else name
        self.events.emit_event(StepStarted(self.session.run.step_count + 1, display_name))
        start_time = anyio.current_time()
        reply = await self._receive_reply(sized_request)

        usage = reply.usage or estimate_usage(sized_request.size, measure_message(reply.message))
        cost, currency = self.budget.compute_cost(usage, reply.cost), model.settings.currency
        message = sanitize_reply(reply.message, self.secrets, used_call_ids=self.session.calls)
        is_constrained = sized_request.request.response_schema is not None
        await self.session.append_entries(ReplyEntry(message, reply.stop, usage, cost, currency, is_constrained))

        seconds = anyio.current_time() - start_time
        context_window = self.active_model.context_window
        self.events.emit_event(
            StepFinished(self.session.run.step_count, usage, cost, seconds, context_window, currency)
        )
        measurements = self.active_model.measurements
        request_size = RequestSize(sized_request.size, usage.input_tokens)
        if reply.usage and is_history_truncated(request_size, measurements.last_request, self.session.history):
            self.events.notify_once(TRUNCATION_WARNING)
        measurements.last_request = request_size

    async def _receive_reply(self, sized_request: SizedRequest) -> Reply:
        """A request that fails or is cancelled after it has been billed still counts towards the budget."""
        forwarder = DeltaForwarder(self.events, self.secrets)
        try:
            reply = await complete_with_timeout(
                self.active_model.get_model(),
                sized_request.request,
                prompt_size=sized_request.size,
                timeout=self.run_config.limits.model_timeout,
                on_delta=forwarder.forward_delta,
            )
        except BaseException as error:
            reported_usage = error.usage if isinstance(error, ModelError) else None
            if reported_usage or forwarder.character_count or isinstance(error, ModelTimeoutError):
                usage = reported_usage or estimate_usage(sized_request.size, forwarder.character_count)
                await self.budget.record_usage(usage)
            raise
        forwarder.flush()
        return reply

    def _emit_retry(self, reason: str, delay: float, error: ModelError) -> None:
        self.events.emit_event(StepRetried(self.secrets.mask_text(reason), delay, error.kind))


def _get_retry_delay(error: ModelError, retry_count: int) -> float:
    """The seconds to wait before the next attempt. Raise if there should be none."""
    if not error.retryable:
        raise error
    delay = error.retry_after
    if delay is None:
        delay = 0.5 * 2**retry_count * random.uniform(0.75, 1)
    if delay > MAX_RETRY_AFTER_SECONDS:
        raise ModelError(f"{error} Its Retry-After is {delay:,.0f} s.", http_status=error.http_status) from None
    if retry_count == MAX_RETRIES:
        raise error
    return delay
