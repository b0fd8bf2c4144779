"""What tokens cost, in US dollars, by the table that ships inside `genai-prices`.

Loading the table takes longer than opening a store, so this module is imported only to price calls.
"""

import re
from datetime import datetime

from genai_prices import Usage, __version__, calc_price
from genai_prices.data import providers
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices

from transcript import messages

SOURCE = f"genai-prices {__version__}"
# The sizes of prompt above which some model's prices change.
TIERS = sorted(
    {
        tier.start
        for provider in providers
        for model in provider.models
        for prices in (
            [model.prices]
            if isinstance(model.prices, ModelPrice)
            else [each.prices for each in model.prices]
        )
        for price in vars(prices).values()
        if isinstance(price, TieredPrices)
        for tier in price.tiers
    }
)
# A call records no provider. These forms of name show one, and any other is priced at its maker's.
_SELLERS = {
    r"[a-z\d-]+/[a-z\d.:-]+": "openrouter",
    r"([a-z-]+\.)+[a-z].*": "aws",
    r"[^:]+:[^:]+": "ollama",  # which has no prices, even for a model that its maker sells
}
# One token of each kind. Each count is a part of the one before it.
_TOKENS = (
    Usage(input_tokens=1),
    Usage(input_tokens=1, cache_read_tokens=1),
    Usage(input_tokens=1, cache_write_tokens=1),
    Usage(input_tokens=1, cache_write_tokens=1, cache_write_1h_tokens=1),
    Usage(output_tokens=1),
)


class Prices:
    """Within one tier and one set of prices, cost is linear, so calls can be priced as a sum."""

    def __init__(self) -> None:
        self._models: dict[str, ModelInfo | None] = {}
        self._rates: dict[tuple[int, int], list[float]] = {}

    def cost(
        self, model: str, at: datetime, tier: int, calls: int, used: messages.Usage
    ) -> float | None:
        """Of calls whose prompts each passed `tier` of `TIERS`. None for an unknown model."""
        if model not in self._models:
            self._models[model] = _find(model)
        if (known := self._models[model]) is None:
            return None
        prices = known.get_prices(at)
        if (key := (id(prices), tier)) not in self._rates:
            self._rates[key] = _rates(prices, TIERS[tier - 1] if tier else -1)
        read, written, hour = (
            used.cache_read_tokens,
            used.cache_write_tokens,
            used.cache_write_1h_tokens,
        )
        counts = calls, used.input_tokens - read - written, read, written - hour, hour
        priced = zip(self._rates[key], (*counts, used.output_tokens), strict=True)
        return sum(rate * max(0, count) for rate, count in priced)


def _find(model: str) -> ModelInfo | None:
    seller = next((name for form, name in _SELLERS.items() if re.fullmatch(form, model)), None)
    try:
        return calc_price(Usage(), model, provider_id=seller).model
    except LookupError:
        return None


def _rates(prices: ModelPrice, passed: int) -> list[float]:
    """The fee for a request, then the price of each of `_TOKENS`."""
    flat = dict(vars(prices))
    for name, price in flat.items():
        if isinstance(price, TieredPrices):
            flat[name] = [price.base, *(t.price for t in price.tiers if t.start <= passed)][-1]
    fee, *each = (ModelPrice(**flat).calc_price(one)["total_price"] for one in (Usage(), *_TOKENS))
    return [float(fee), *(float(price - fee) for price in each)]
