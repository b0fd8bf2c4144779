"""Markdown from a stranger, as HTML that runs nothing and fetches nothing."""

from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from markupsafe import Markup

from transcript_admin.cli.plumbing import safe

_GROWTH = 12  # a sparse table can grow a thousandfold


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
_PARSER = _Parser("js-default", {"breaks": True}, renderer_cls=_Renderer).disable("reference")


def markdown(text: str) -> Markup:
    shown = safe(text)
    html = safe(_PARSER.render(shown))  # again, for what entities spelled
    if len(html) > _GROWTH * len(shown) + 1000:
        return Markup("<pre>{}</pre>").format(shown)
    return Markup(html)
