"""Markdown from a stranger, as HTML that runs nothing and fetches nothing."""

from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from markupsafe import Markup

from transcript_admin.text import safe

_LONGEST = 20_000  # characters
_DEEPEST = 16
_GROWTH = 12  # times the source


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


def markdown(text: str) -> Markup:
    shown = safe(text)
    html = _rendered(shown)
    return Markup("<pre>{}</pre>").format(shown) if html is None else Markup(html)


def _rendered(text: str) -> str | None:
    """None where Markdown would be slow, swell the page or lose text."""
    lines = text.split("\n")
    cells = len(lines) * max(line.count("|") for line in lines)  # a table pads its short rows
    if len(text) > _LONGEST or cells > len(text) + 1000:
        return None
    tokens = _PARSER.parse(text)
    if any(token.level >= _DEEPEST - 1 for token in tokens):  # the parser drops what lies deeper
        return None
    html = safe(_PARSER.renderer.render(tokens, _PARSER.options, {}))  # for what entities spelled
    return html if len(html) <= _GROWTH * len(text) + 1000 else None
