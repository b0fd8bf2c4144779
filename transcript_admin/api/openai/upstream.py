"""The operator's server of models. Nothing that a client sends chooses its address or its key."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Self

import httpx2

from transcript import InvalidInput, Json, limits
from transcript.messages import clip, encode
from transcript_admin.api.errors import UpstreamError, log
from transcript_admin.api.openai.mending import Mender, with_ids

SILENCE = 600  # seconds without a byte, as OpenAI's SDKs wait


class Upstream:
    """`url` is what an SDK would take as `base_url`."""

    def __init__(self, url: str, key: str | None = None) -> None:
        base = httpx2.URL()
        with suppress(httpx2.InvalidURL):
            base = httpx2.URL(url)
        if base.scheme not in ("http", "https") or not base.host:
            raise InvalidInput("The upstream is no URL. Give one such as http://localhost:8080/v1.")
        self._url = base.copy_with(path=f"{base.path.rstrip('/') or '/v1'}/responses")
        self._key = key = (key or "").strip()
        self._client = httpx2.AsyncClient(
            headers={"content-type": "application/json"}
            | ({"authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx2.Timeout(SILENCE, connect=10),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    async def whole(self, request: Json) -> Json:
        async with self._post(request) as response:
            text = await response.aread()
        with _as_responses():
            return with_ids(self._checked(text))

    async def events(self, request: Json) -> AsyncGenerator[Json, None]:
        mend = Mender()
        async with self._post(request | {"stream": True}) as response:
            async for event in httpx2.EventSource(response, limits.MESSAGE_BYTES):
                if event.data not in ("", "[DONE]"):
                    with _as_responses():
                        mended = [*mend(self._checked(event.data))]
                    for each in mended:
                        yield each

    @asynccontextmanager
    async def _post(self, request: Json) -> AsyncIterator[httpx2.Response]:
        body, _ = encode(request)
        try:
            async with self._client.stream("POST", self._url, content=body) as got:
                if not got.is_success:
                    await got.aread()
                    raise self._refusal(got)
                yield got
        except httpx2.HTTPError as error:
            log.error("The upstream failed: %s", self._without_key(repr(error)))
            raise UpstreamError("The model's server cannot be reached, or broke off.") from None

    def _refusal(self, response: httpx2.Response) -> UpstreamError:
        status, said = response.status_code, clip(response.text, 4_000)
        if status in (401, 403) or status < 400:  # which is the operator's to mend
            log.error("The upstream answered %s. Check --upstream, and its key.", status)
            return UpstreamError(f"The model's server answered this service with {status}.")
        error: object = said
        with suppress(ValueError, AttributeError):
            error = response.json().get("error") or said
        return self._error(error, status, response.headers.get("retry-after"))

    def _checked(self, text: str | bytes) -> Json:
        """A response or an event, unless it reports a failure."""
        value: Json = json.loads(text)
        error = value.get("response", value).get("error")
        if error := error or (value.get("type") == "error" and value):
            is_refusal = "invalid_request_error" in str(error)
            raise self._error(error, 400 if is_refusal else 502)
        return value

    def _error(self, error: object, status: int, wait: str | None = None) -> UpstreamError:
        fields = error if isinstance(error, dict) else {}
        message = self._without_key(str(fields.get("message") or error))
        return UpstreamError(message, status, fields.get("code") or fields.get("type"), wait)

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


@contextmanager
def _as_responses() -> Iterator[None]:
    try:
        yield
    except (ValueError, AttributeError, LookupError, TypeError):
        raise UpstreamError("The model's server does not answer as Responses does.") from None
