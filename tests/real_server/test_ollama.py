"""Ollama refuses no prompt: it drops the oldest messages, and counts those that it kept."""

from tests.real_server.conversation import TOO_MANY, Conversation, misinformed_host
from tests.real_server.model import Model
from tests.real_server.servers import WINDOW, ollama


async def test_a_prompt_that_was_silently_cut_is_compacted_and_sent_again(tmp_path, sqlite_path):
    chat = Conversation("chat")
    with ollama(tmp_path) as url:
        async with (
            Model(url, "openai-chat") as model,
            misinformed_host(sqlite_path, "openai-chat") as host,
        ):
            await chat.fill(host, 1)
            await chat.ask(host, model)
            for _ in range(TOO_MANY - 2):  # the count creeps up even while prompts are cut
                await chat.ask(host, model)
                again, cut, *_ = await host.store.calls.list("chat")
                if cut.error:
                    break

    assert not model.refusals
    assert cut.error and "too long" in cut.error, [answer.prompt for answer in model.answers]
    assert model.answers[-2].prompt <= WINDOW < cut.tokens
    assert again.session_id != cut.session_id and again.tokens < WINDOW and not again.error
