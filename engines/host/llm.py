"""The host's summariser, in the two forms that engines are lent it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from engines.compaction.compactor import Compactor
from engines.compaction.summarise import answer
from engines.contract import Completion, Extractive
from transcript import Message
from transcript.messages import role_of, text_of


@dataclass(frozen=True, slots=True)
class Models:
    """It is the contract's `Llm`, and its `summarise` the contract's `Summarise`."""

    compactor: Compactor

    async def summarise(
        self,
        messages: Sequence[Message],
        *,
        max_tokens: int,
        earlier: Sequence[str] = (),
        instructions: str | None = None,
    ) -> str:
        summary = await self.compactor.summarise(
            list(messages), max_tokens, list(earlier), instructions
        )
        return summary.text if summary.method == "model" else Extractive(summary.text)

    async def complete(
        self, messages: Sequence[Message], *, system_prompt: str = "", max_tokens: int = 1024
    ) -> Completion:
        summariser = self.compactor.summariser
        if summariser is None:
            return Completion(text=await self.summarise(messages, max_tokens=max_tokens))
        lines = [f"{role_of(message)}: {text_of(message)}" for message in messages]
        prompt = text_of(messages[0]) if len(messages) == 1 else "\n\n".join(lines)
        ask = await self.compactor.asking()
        request = await asyncio.to_thread(ask, system_prompt, prompt, max_tokens)
        return Completion(text=await answer(summariser, request))
