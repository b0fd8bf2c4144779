"""More images and files than a provider takes, gathered over the turns of a conversation."""

import pytest

from engines import Host
from tests.support import providers_media as media
from tests.support.providers import Say
from tests.support.providers_strict import CLAUDE, RESPONSES, StrictProviders
from tests.support.replay import Round, play
from transcript import Store

DOT = media.png(8, 8)
WINDOW = 200_000


async def show(path, family, batches, before=()):
    """A turn for each batch of files, all of which the model must see."""
    async with (
        Store.open(path) as store,
        StrictProviders(limit=WINDOW) as providers,
        Host(store, context_window=WINDOW, strict=True) as host,
    ):
        if before:
            await store.commit_turn("chat", before, advancement_key="before")
        for n, files in enumerate(batches):
            opening = media.showing(family.dialect, f"Batch {n}.", *files)
            rounds = [Round(Say("Seen.", thinking=f"Batch {n}."))]
            options = {"model": family.models[0], "advancement_key": str(n)}
            await play(host, providers, "chat", opening, rounds, **options)
            sent = providers.requests[-1].messages
            assert len(media.found(sent[-1], media.IMAGES + media.DOCUMENTS)) == len(files)
            assert "Batch 0." in str(sent[0]) or before
    assert [request.refusal for request in providers.refused] == []


@pytest.mark.parametrize("family", [CLAUDE, RESPONSES], ids=lambda family: family.name)
async def test_the_oldest_images_give_way(sqlite_path, family):
    await show(sqlite_path, family, [[DOT] * 15] * 8)


async def test_a_wide_image_lowers_the_number_that_claude_takes(sqlite_path):
    await show(sqlite_path, CLAUDE, [[DOT] * 15, [media.png(2_400, 8)], [DOT] * 15, [DOT] * 15])


async def test_claude_counts_pages_with_the_images(sqlite_path):
    await show(sqlite_path, CLAUDE, [[DOT] * 45, [DOT] * 45, [media.pdf(20)]])


async def test_an_image_too_tall_for_claude_does_not_block_later_turns(sqlite_path):
    tall = media.showing("openai-chat", "A whole page.", media.png(8, 8_570))
    await show(sqlite_path, CLAUDE, [[DOT]], [tall, {"role": "assistant", "content": "Seen."}])


@pytest.mark.slow
async def test_an_image_too_heavy_for_claude_does_not_block_later_turns(sqlite_path):
    heavy = media.showing("openai-chat", "A photograph.", media.png(3_000, 2_700, noise=0))
    await show(sqlite_path, CLAUDE, [[DOT]], [heavy, {"role": "assistant", "content": "Seen."}])


@pytest.mark.slow
async def test_the_oldest_images_give_way_to_the_limit_on_bytes(sqlite_path):
    await show(sqlite_path, CLAUDE, [[media.png(1_900, 1_900, noise=n)] for n in range(7)])
