"""A model function over a provider's SDK, which keeps what the server said to each call."""

from dataclasses import dataclass
from typing import Any

import anthropic
import openai

from tests.real_server.servers import MODEL

DIALECTS = ["openai-chat", "openai-responses", "anthropic"]
REFUSALS = (openai.APIStatusError, anthropic.APIStatusError)
REPLY_TOKENS = 8


@dataclass
class Answer:
    """`prompt` and `cached` are the server's counts, and the first includes the second."""

    request: dict[str, Any]
    prompt: int
    cached: int


class Model:
    def __init__(self, url, dialect):
        self.dialect = dialect
        self.answers, self.refusals = [], []
        sdk, client, path = (
            (anthropic, anthropic.AsyncAnthropic, "")
            if dialect == "anthropic"
            else (openai, openai.AsyncOpenAI, "/v1")
        )
        self.client = client(
            base_url=url + path,
            api_key="none",
            max_retries=0,
            http_client=sdk.DefaultAsyncHttpxClient(trust_env=False),
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.client.close()

    async def __call__(self, context):
        return await self.send(context.request())

    async def send(self, request):
        try:
            response = await self._create(model=MODEL, **request)
        except REFUSALS as error:
            self.refusals.append(str(error))
            raise
        self.answers.append(Answer(request, *self._counts(response.usage)))
        return response

    def _create(self, **request):
        if self.dialect == "anthropic":
            return self.client.messages.create(max_tokens=REPLY_TOKENS, **request)
        if self.dialect == "openai-responses":
            return self.client.responses.create(max_output_tokens=REPLY_TOKENS, **request)
        return self.client.chat.completions.create(max_tokens=REPLY_TOKENS, **request)

    def _counts(self, usage):
        if self.dialect == "anthropic":
            cached = usage.cache_read_input_tokens or 0
            return usage.input_tokens + cached, cached
        if self.dialect == "openai-responses":
            return usage.input_tokens, usage.input_tokens_details.cached_tokens
        details = usage.prompt_tokens_details
        return usage.prompt_tokens, details.cached_tokens if details else 0
