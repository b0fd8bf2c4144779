"""A URL as libpq writes it, split into what the driver is told and what the server is.

The driver would send every option that it does not know in its startup packet. A pooler refuses
those or, worse, drops them: two stores with different `search_path`s would then share one log.
"""

import os
import re
import ssl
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
# The store sees to what these are for, or they are notes to other clients. They are listed, since
# to ignore whatever is unknown would be to ignore a misspelt sslmode.
_NEEDLESS = re.compile(
    r"keepalives\w*|tcp_user_timeout|client_encoding|fallback_application_name|pgbouncer"
    "|(prepared_)?statement_cache_size|prepareThreshold|connection_limit|(pool|socket)_timeout"
    "|max_(idle_)?connection_lifetime|pool_mode|supa|workaround|uselibpqcompat"
)
# Words of `options` by which a provider's proxy finds the database.
_ROUTE = re.compile(r"(endpoint|project|reference)=|neon_\w+:")
# Safeguards that the driver lacks: the value that demands each, and those that do not.
_SAFEGUARDS = {
    "channel_binding": ("require", "prefer", "disable"),
    "channelBinding": ("require", "prefer", "disable"),
    "gssencmode": ("require", "prefer", "disable"),
    "sslaccept": ("strict", "accept_invalid_certs"),
}


def without_secrets(url: str) -> str:
    # A password is before an @ or after a ?. Where a ? comes first, it could be anywhere.
    return re.sub(r"(?<=://)(.*\?.*@.*|.*@)|\?.*", "", url, flags=re.DOTALL)


class Url:
    def __init__(self, url: str, *, writing: bool = False) -> None:
        self.options: dict[str, str] = {}  # the client's
        self.settings: dict[str, str] = {}  # the server's
        self.connect_timeout: float | None = None
        self.binds_channel = False
        self._demand = ""  # the option for whose sake the server must prove who it is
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
        self._secure()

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
            if value != "true" or not self.options.get("sslmode", "").startswith("verify"):
                self.options["sslmode"] = {"true": "require", "false": "disable"}.get(value, value)
        elif name == "schema":  # as Prisma does
            self.settings.setdefault("search_path", '"' + value.replace('"', '""') + '"')
        elif name == "connect_timeout":
            self.connect_timeout = max(0, int(value)) or None
        elif name == "options":
            for word in re.findall(r"(?:\\.|\S)+", value):
                if _ROUTE.match(word):
                    self.options[name] = f"{self.options.get(name, '')} {word}".lstrip()
                elif word != "-c":
                    setting, value = re.sub(r"^-[c-]|\\(.)", r"\1", word).split("=", 1)
                    self._sort(setting.replace("-", "_"), value)
        elif name == "require_auth" or (name, value) == ("gssencmode", "require"):
            raise InvalidInput(
                f"The PostgreSQL driver cannot meet {name}={value}. To be sure of the server by "
                "its certificate, put channel_binding=require in its place."
            )
        elif values := _SAFEGUARDS.get(name):
            if value not in values:
                raise InvalidInput(f"The URL's {name} must be one of: {', '.join(values)}.")
            if value == values[0]:
                self._demand = f"{name}={value}"
                self.binds_channel |= name != "sslaccept"
        elif not _NEEDLESS.fullmatch(name):
            self.settings[name] = value

    def _secure(self) -> None:
        """The driver cannot bind a channel, so a verified certificate keeps a middleman out."""
        options = self.options
        root = options.get("sslrootcert")
        # A service may name its own authority, which ours must not displace.
        if not root and "service" not in options:
            root = os.environ.get("PGSSLROOTCERT")
            if not root and self._demand:
                usual = os.path.expanduser("~/.postgresql/root.crt")  # noqa: PTH111
                root = usual if os.path.lexists(usual) else "system"
        if demand := self._demand or (root == "system" and "sslrootcert=system"):
            if options.get("sslmode") == "disable":
                raise InvalidInput(f"{demand} needs TLS. Take sslmode=disable out of the URL.")
            if self._demand and not self._over_tcp():
                raise InvalidInput(
                    f"{demand} needs TLS, which a Unix socket lacks. Name a TCP host in the URL, "
                    "or take that option out."
                )
            options["sslmode"] = "verify-full"
            if root:
                options["sslrootcert"] = _system_authorities() if root == "system" else root
        if options.get("sslmode", "").startswith(("require", "verify")):
            for name in ("sslrootcert", "sslcert", "sslkey", "sslcrl"):
                if options.get(name) and not os.access(options[name], os.R_OK):
                    raise InvalidInput(f"Cannot read {options[name]}. Give {name} a file's path.")

    def _over_tcp(self) -> bool:
        hosts = ",".join(self.hosts) or self.options.get("host") or os.environ.get("PGHOST", "")
        return all(host[:1] not in ("", "/") for host in unquote(hosts).split(","))


def _system_authorities() -> str:
    """As a file, which is all that the driver, and libpq before version 16, can be given."""
    if path := ssl.get_default_verify_paths().cafile:
        return path
    raise InvalidInput(
        "Found no file of the system's certificate authorities to check the PostgreSQL server "
        "with. Set SSL_CERT_FILE to one, such as the one that `python -m certifi` names."
    )
