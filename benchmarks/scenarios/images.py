"""One conversation of screenshots: the peak of the process that holds it, and its room on disk."""

import base64
import random
from pathlib import Path

from benchmarks.bench import Bench, postgres
from benchmarks.contenders.base import WrongAnswer
from benchmarks.lines import Line
from benchmarks.measure import in_fresh_process, peak
from benchmarks.workload import Message
from engines import Host
from engines.testing import ScriptedModel
from transcript import Store

_IMAGE = 1_000_000  # bytes, as base64
_SENT = 14  # at least, of the newest: the others give way to the limit on a request's bytes
_BLOCKS = {"anthropic": "image", "openai-chat": "image_url"}  # an image's type, in each dialect
_TABLES = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"


async def many_images(bench: Bench) -> list[Line]:
    """The images are stored in Anthropic's form, one in each turn, and turns of text follow."""
    images, texts = bench.size((48, 20), quick=(4, 2))
    name, lines, sizes = f"{images * _IMAGE / 1e6:.0f} MB of images", [], []
    for dialect, how in (("anthropic", "sent as stored"), ("openai-chat", "translated")):
        async with bench.location() as location:
            held = await in_fresh_process(_converse, location, dialect, images, texts)
            sizes.append(await _on_disk(bench, location))
        lines.append(Line(f"{name}: peak, {how}", "MB", held, 450))
    return [*lines, Line(f"{name}: disk over their base64", "x", max(sizes) / images / _IMAGE, 1.3)]


async def _converse(location: str, dialect: str, images: int, texts: int) -> float:
    async def say(number: int) -> int:
        """Returns how many images the model was sent."""
        said, model = _screenshot(number) if number < images else "Go on.", ScriptedModel("I see.")
        async with host.turn("chat", said, advancement_key=str(number)) as turn:
            await turn.call_model(model)
        contents = [message["content"] for message in model.contexts[-1].messages]
        types = [block["type"] for each in contents if isinstance(each, list) for block in each]
        return types.count(_BLOCKS[dialect])

    async with Store.open(location) as store, Host(store, dialect=dialect) as host:
        *_, sent = [await say(number) for number in range(images + texts)]
        await host.idle()
    if sent < min(images, _SENT):
        raise WrongAnswer(f"The last call had {sent} of {images} images, as {dialect}.")
    return peak()


def _screenshot(seed: int) -> Message:
    """Noise, which like a real PNG cannot be compressed."""
    data = base64.b64encode(random.Random(seed).randbytes(_IMAGE * 3 // 4)).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    return {"role": "user", "content": [image, {"type": "text", "text": "What is on the screen?"}]}


async def _on_disk(bench: Bench, location: str) -> int:
    """Of the closed store, with its free space, and without PostgreSQL's WAL."""
    if bench.server:
        await postgres.execute(location, "VACUUM")  # of the drafts' dead rows
        [[size]] = await postgres.execute(location, _TABLES)
        return int(size)
    return sum(file.stat().st_size for file in Path(location).parent.iterdir())
