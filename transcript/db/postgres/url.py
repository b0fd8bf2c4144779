"""A URL as libpq writes it, split into what the driver is told and what the server is.

The driver would send every option that it does not know in its startup packet. A pooler refuses
those or, worse, drops them: two stores with different `search_path`s would then share one log.
"""

import re
from collections.abc import Container
from urllib.parse import quote, unquote, unquote_plus, urlencode, urlsplit

from transcript.errors import InvalidInput

UNREADABLE = (
    "The PostgreSQL URL cannot be read. Write it as postgresql://user:password@host:"
    "port/database?option=value, with special characters in the password percent-encoded."
)

_FOR_THE_DRIVER = re.compile(
    "host|port|dbname|database|user|password|passfile|service|target_session_attrs|krbsrvname"
    "|gsslib|application_name|ssl(mode|cert|key|rootcert|crl|password|negotiation)"
    "|ssl_m(in|ax)_protocol_version"
)
# The store sees to what these are for.
_NEEDLESS = re.compile(
    r"keepalives\w*|tcp_user_timeout|client_encoding|fallback_application_name|pgbouncer"
    "|(prepared_)?statement_cache_size"
)
_NOT_OFFERED = ("channel_binding", "gssencmode")


def without_secrets(url: str) -> str:
    # A password is before an @ or after a ?. Where a ? comes first, it could be anywhere.
    return re.sub(r"(?<=://)(.*\?.*@.*|.*@)|\?.*", "", url, flags=re.DOTALL)


class Url:
    def __init__(self, url: str, *, writing: bool = False) -> None:
        self.options: dict[str, str] = {}  # the client's
        self.settings: dict[str, str] = {}  # the server's
        self.connect_timeout: float | None = None
        try:
            parts = urlsplit(url)
            for pair in filter(None, parts.query.split("&")):
                name, value = pair.split("=", 1)
                self._sort(name, (unquote_plus if name == "options" else unquote)(value))
        except InvalidInput:
            raise
        except ValueError:
            raise InvalidInput(UNREADABLE) from None  # its message may quote the password
        login, _, hosts = parts.netloc.rpartition("@")
        user, _, password = login.partition(":")
        given = self.options.pop("password", None)
        self.password = unquote(password) or given
        self.hosts = hosts.split(",")
        self._user, self._path = user and f"{user}@", parts.path
        if writing and (len(self.hosts) > 1 or "," in self.options.get("host", "")):
            self.options.setdefault("target_session_attrs", "read-write")

    def dsn(self, first_host: int = 0, *, without: Container[str] = ()) -> str:
        """With neither the password nor the settings."""
        hosts = ",".join(self.hosts[first_host:] + self.hosts[:first_host])
        options = [each for each in self.options.items() if each[0] not in without]
        query = urlencode(options, quote_via=quote)
        return f"postgresql://{self._user}{hosts}{self._path}{query and '?'}{query}"

    def _sort(self, name: str, value: str) -> None:
        if "\0" in name + value:
            raise ValueError
        if _FOR_THE_DRIVER.fullmatch(name):
            self.options[name] = value
        elif name == "ssl":  # as SQLAlchemy and JDBC spell it
            self.options["sslmode"] = {"true": "require", "false": "disable"}.get(value, value)
        elif name == "connect_timeout":
            self.connect_timeout = max(0, int(value)) or None
        elif name == "options":
            for word in re.findall(r"(?:\\.|\S)+", value):
                if word != "-c":
                    setting, value = re.sub(r"^-[c-]|\\(.)", r"\1", word).split("=", 1)
                    self._sort(setting.replace("-", "_"), value)
        elif name in _NOT_OFFERED:
            if value == "require":
                raise InvalidInput(
                    f"The PostgreSQL driver cannot meet {name}=require. Take it out of the URL, "
                    "and use sslmode=verify-full to be sure of the server."
                )
        elif not _NEEDLESS.fullmatch(name):
            self.settings[name] = value
