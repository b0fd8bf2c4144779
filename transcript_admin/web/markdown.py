"""Markdown from a stranger, as HTML that runs nothing and fetches nothing."""

import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block.table import escapedSplit
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from markupsafe import Markup

from transcript_admin.text import safe

_LONGEST = 20_000  # characters
_DEEPEST = 16
_GROWTH = 12  # times the source
_PLAIN = {"paragraph_open", "paragraph_close", "inline", "text", "softbreak"}
_IN_A_NAME = re.compile(r"[A-Za-z0-9/.]")


class _Renderer(RendererHTML):
    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        image = tokens[idx]
        note = Markup('<span class="remote">image not fetched: {} <code>{}</code></span>')
        return str(note.format(image.content, image.attrs["src"]))

    def link_open(
        self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType
    ) -> str:
        opening = Markup('<a href="{0}" title="{0}" rel="noreferrer nofollow" target="_blank">')
        return str(opening.format(tokens[idx].attrs["href"]))

    def th_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """The content policy allows no `style` attribute."""
        cell = tokens[idx]
        side = str(cell.attrs.get("style", "")).removeprefix("text-align:")
        return f'<{cell.tag} class="{side}">' if side else f"<{cell.tag}>"

    td_open = th_open


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("https://", "http://", "mailto:"))


# Without references, whose definitions would be text that the model saw and the reader does not.
_PARSER = _Parser("js-default", {"breaks": True, "maxNesting": _DEEPEST}, renderer_cls=_Renderer)
_PARSER.disable("reference")


def markdown(source: str) -> Markup | None:
    """None where it would add nothing, be slow, swell the page or lose text."""
    text = safe(source)
    lines = text.split("\n")
    cells = len(lines) * max(line.count("|") for line in lines)  # a table pads its short rows
    if len(text) > _LONGEST or cells > len(text) + 1000:
        return None
    tokens = _PARSER.parse(text)
    if any(token.level >= _DEEPEST - 1 for token in tokens):  # the parser drops what lies deeper
        return None
    for token in tokens:
        _spare_names(token.children or [])
    kinds = {each.type for token in tokens for each in (token, *(token.children or ()))}
    if kinds <= _PLAIN or _drops_a_cell(tokens, lines):
        return None
    html = safe(_PARSER.renderer.render(tokens, _PARSER.options, {}))  # for what entities spelled
    return Markup(html) if len(html) <= _GROWTH * len(text) + 1000 else None


def _spare_names(inline: list[Token]) -> None:
    """The marks in `__init__.py`, `2*3*4` and `a/*/b/*` are no emphasis, so they stay as text."""
    spared: list[bool] = []
    before = ""
    for token in inline:
        last, before = before, token.content[-1:] if token.type == "text" else ""
        if token.tag in ("em", "strong"):
            if token.nesting > 0:
                spared.append(token.markup == "__" or bool(_IN_A_NAME.match(last)))
            if spared[-1] if token.nesting > 0 else spared.pop():
                token.type, token.content = "text", token.markup


def _drops_a_cell(tokens: list[Token], lines: list[str]) -> bool:
    """The parser cuts each row of a table to the width of its heading."""
    width = 0
    for token in tokens:
        width = 0 if token.type == "table_open" else width + (token.type == "th_open")
        if token.type == "tr_open" and token.map and width:
            row = lines[token.map[0]].lstrip("> \t").removeprefix("|")
            if any(cell.strip() for cell in escapedSplit(row)[width:]):
                return True
    return False
