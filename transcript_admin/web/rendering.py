"""Templates. Every value that they print is escaped, and its invisible characters spelled out."""

import json
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.responses import HTMLResponse

from transcript.messages import as_text
from transcript_admin.text import counted, cut, safe
from transcript_admin.web.markdown import markdown
from transcript_admin.web.query import entry_link, link

_UNITS = {"day": 86_400, "hour": 3_600, "minute": 60}


def render(template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    return HTMLResponse(_TEMPLATES.get_template(f"{template}.html").render(values), status)


def problem(status: int, text: str) -> HTMLResponse:
    return render("problem", status, title=HTTPStatus(status).phrase, text=text)


def pretty(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)


def clip(value: object, most: int = 200) -> str:
    return cut(as_text(value), most)


def _ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for unit, length in _UNITS.items():
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "just now"


def _number(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else "–"


def _printable(value: object) -> object:
    return safe(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_printable,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(link=link, entry_link=entry_link)
_TEMPLATES.filters.update(
    ago=_ago,
    clip=clip,
    counted=counted,
    markdown=markdown,
    number=_number,
    pretty=pretty,
    quote=quote,
)
