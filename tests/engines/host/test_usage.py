"""What each real SDK reports of a call, through a host, to its cost."""

import pytest

from engines import Host
from tests.support.agents import run
from tests.support.providers import Provider

pytestmark = pytest.mark.slow

# Each has 1,000 tokens of prompt, of which 600 were cached. Then the list prices, by the million.
REPORTS = {
    "openai-chat": (
        "gpt-4o-2024-08-06",
        {"prompt_tokens": 1000, "completion_tokens": 50}
        | {"prompt_tokens_details": {"cached_tokens": 600}},
        400 * 2.5 + 600 * 1.25 + 50 * 10,
    ),
    "openai-responses": (
        "gpt-5-2025-08-07",
        {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 600}}
        | {"output_tokens": 50, "output_tokens_details": {"reasoning_tokens": 30}},
        400 * 1.25 + 600 * 0.125 + 50 * 10,
    ),
    "anthropic": (
        "claude-haiku-4-5-20251001",
        {"input_tokens": 100, "output_tokens": 50, "cache_read_input_tokens": 600}
        | {"cache_creation_input_tokens": 300}
        | {"cache_creation": {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200}},
        100 * 1 + 600 * 0.1 + 100 * 1.25 + 200 * 2 + 50 * 5,
    ),
}


class Reporting(Provider):
    def _reply(self, say, request, *head):
        whole, events = super()._reply(say, request, *head)
        whole["usage"].update(REPORTS[request.dialect][1])  # which its events share
        return whole, events


@pytest.mark.parametrize("dialect", REPORTS)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_is_counted_and_priced_with_its_cache(local, dialect, stream):
    name, _, cost = REPORTS[dialect]
    async with Reporting() as provider, Host(local, dialect=dialect) as host:

        def model(context):
            return provider.send(dialect, stream=stream, model=name, **context.request())

        await run(host, "t", "Hello", model)

    [row] = (await local.calls.usage()).by_model
    assert (row.name, row.input_tokens, row.cache_read_tokens) == (name, 1000, 600)
    assert row.cost == pytest.approx(cost / 1e6)
