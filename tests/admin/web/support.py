import html
import re
from urllib.parse import urldefrag

from engines.testing import ScriptedModel

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
    "AAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
KEYS = ["a/../b", "..", " spaced  out ", "100%25 & x=y#z+?", "会話/محادثة", "two\nlines", '"><b>']


def user(content):
    return {"role": "user", "content": content}


def reply(content):
    return {"role": "assistant", "content": content}


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


def words(response, within=None):
    """The text of a page, or of the list or section that has an id."""
    assert response.status_code == 200, response.text
    markup = response.text
    if within:
        markup = re.search(rf'<(ul|section) id="{within}".*?</\1>', markup, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<li>", " "))).split())


def links(response):
    found = re.findall(r'(?:href|src)="(/[^"]*)"', response.text)
    return list(dict.fromkeys(urldefrag(html.unescape(each)).url for each in found))


def seqs(response):
    return [int(seq) for seq in re.findall(r'<article [^>]*id="e(\d+)"', response.text)]


async def converse(host, turn_key, ask, *script, key="chat", result="done"):
    model = ScriptedModel(*script)
    async with host.turn(key, ask, advancement_key=turn_key) as turn:
        while not turn.done:
            for call in turn.pending_calls:
                await turn.add_result(call, result)
            await turn.call_model(model)
