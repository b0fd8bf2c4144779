"""From a path or a URL to its backend."""

import os
import re

from transcript.db.backend import Backend
from transcript.db.encryption import NO_KEYS, Keys
from transcript.errors import InvalidInput, needs_extra

Location = str | os.PathLike[str]

_URL = re.compile(r"(?P<scheme>[a-zA-Z][\w.-]*)(\+\w+)?://(?P<rest>.*)", re.DOTALL)
# As dashboards hand them out: `psql '...'`, `DATABASE_URL=...`, `jdbc:...` or `host=... user=...`.
_WRAPPED = re.compile(r"postgres(ql)?(\+\w+)?://|(^| )(host|dbname|password)=\S+ \w+=")


def backend_for(
    location: Location,
    *,
    read_only: bool = False,
    timeout: float = 30,
    pool_size: int = 10,
    keys: Keys = NO_KEYS,
) -> Backend:
    """A backend that is not connected yet. A driver named in the URL is ignored."""
    url, path = _parse(location)
    if url:
        with needs_extra("postgres"):
            from transcript.db.postgres.backend import Postgres
        return Postgres(url, read_only=read_only, timeout=timeout, pool_size=pool_size, keys=keys)
    from transcript.db.sqlite.backend import SQLite

    return SQLite(path, read_only=read_only, timeout=timeout, keys=keys)


def absolute_location(location: Location) -> str:
    """The same store, named so that a process in any folder finds it. A URL keeps its password."""
    url, path = _parse(location)
    return url or os.path.realpath(os.path.expanduser(path))  # noqa: PTH111


def _parse(location: Location) -> tuple[str, str]:
    """A server's URL and a file's path, one of them empty."""
    if not isinstance(location, str | os.PathLike):
        raise InvalidInput(f"A store's location is a path or a URL, not {type(location).__name__}.")
    path = os.fspath(location)
    url = _URL.fullmatch(path)
    if url and url["scheme"] in ("postgresql", "postgres"):
        return f"postgresql://{url['rest']}", ""
    if url and url["scheme"] != "sqlite":
        raise InvalidInput(
            f"{url['scheme']}:// is not supported. Give a file's path or a postgresql:// URL."
        )
    if not url and _WRAPPED.search(path):  # it is not quoted, since it may hold a password
        raise InvalidInput(
            "The location has more than a URL in it, or is PostgreSQL's keyword form. "
            "Give the URL alone, from postgresql:// on, without quotes."
        )
    if url:
        path = url["rest"].removeprefix("/")
    if path in ("", ":memory:") or "\0" in path:
        raise InvalidInput(f"{path!r} is not a file's path, and a store is durable. Name a file.")
    return "", path
