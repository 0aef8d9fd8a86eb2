"""Prices and context windows. The model's settings take precedence over the offline genai-prices table."""

# The import is slow, so it is triggered only for a provider that the table lists.
lazy import genai_prices
lazy from genai_prices.types import PriceCalculation

from doorkeep.config.models import ModelSettings, Price
from doorkeep.messages import Usage
from doorkeep.models.providers import PROVIDERS


def compute_cost(settings: ModelSettings, usage: Usage) -> float | None:
    """Return the cost of `usage` in `settings.currency`, or None if no price is known."""
    if settings.price:
        return _apply_price(settings.price, usage)
    if settings.provider in ("local", "script"):
        return 0.0
    if settings.currency != "USD":
        return None
    calculation = _query_price_table(settings, usage)
    return float(calculation.total_price) if calculation else None


def find_context_window(settings: ModelSettings) -> int | None:
    if settings.context_window:
        return settings.context_window
    calculation = _query_price_table(settings, Usage())
    return calculation.model.context_window if calculation else None


def _apply_price(price: Price, usage: Usage) -> float:
    uncached_tokens = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
    cache_read_price = price.input if price.cache_read is None else price.cache_read
    cache_write_price = price.input if price.cache_write is None else price.cache_write
    return (
        uncached_tokens * price.input
        + usage.cache_read_tokens * cache_read_price
        + usage.cache_write_tokens * cache_write_price
        + usage.output_tokens * price.output
    ) / 1_000_000


def _query_price_table(settings: ModelSettings, usage: Usage) -> PriceCalculation | None:
    provider = PROVIDERS.get(settings.provider or "")
    if not provider or not provider.price_provider_id:
        return None
    token_counts = genai_prices.Usage(
        input_tokens=max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens),
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        output_tokens=usage.output_tokens,
    )
    try:
        return genai_prices.calc_price(token_counts, settings.id, provider_id=provider.price_provider_id)
    except LookupError:
        return None
