"""From what PostgreSQL and its driver raise to our errors, which say whether a retry can help."""

import re
import ssl

import asyncpg
from sqlalchemy.exc import DBAPIError

from transcript.errors import Busy, LimitExceeded, ReadOnly, StoreError, Unavailable

NAME_AN_AUTHORITY = (
    "Set sslrootcert=system in the URL if a public authority signed the server's certificate, as "
    "at Neon. Otherwise, as at Supabase, set sslrootcert to the file of the authority that did."
)

_OTHER_HOST = (62, 64)  # OpenSSL's codes for a certificate of another name, or address
_NO_AUTHORITY = (2, 7, 18, 19, 20, 21)  # and for one that no trusted authority signed
_LOCKED = ("55P03", "40001", "40P01")
# A lost connection, a transaction that the server ended or may have committed, a want of
# resources, a shutdown, an I/O error.
_OUTAGES = ("08", "25P03", "25P04", "40003", "53", "57", "58")
# A login, a database or a schema that is not there, a right, a setting or its value.
_MISCONFIGURED = ("28", "3D", "3F", "42501", "42602", "42704", "22023", "55P02")
_ASTRAY = ("23", "42P01", "42703")  # a constraint, a table, a column
_CORRUPT = ("XX001", "XX002")
_DRIVERS_OUTAGES = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.InvalidCachedStatementError,
)


def translate(error: Exception, location: str, *, was_writable: bool) -> BaseException:
    """An error that is not the database's comes back as it is."""
    cause = cause_of(error)
    state = getattr(cause, "sqlstate", None) or ""
    kind: type[StoreError | LimitExceeded]
    if state in _LOCKED:
        kind, advice = Busy, "Another transaction is in the way; try again."
    elif state == "25006" and was_writable:
        kind, advice = Unavailable, "It took writes earlier, so retry once a failover has ended."
    elif state == "25006":
        kind, advice = ReadOnly, "Connect to the primary, as a role that may write."
    elif state.startswith("54"):
        kind, advice = LimitExceeded, "Nothing was written. Use a smaller value."
    elif isinstance(cause, ssl.SSLCertVerificationError):
        kind, advice = StoreError, _about_a_certificate(cause)
    elif isinstance(cause, ssl.SSLError) and re.search("PEM lib|NO_CERTIFICATE_OR", str(cause)):
        kind = StoreError
        advice = "Give the authority's PEM file as sslrootcert. A client's own goes with sslkey."
    elif isinstance(cause, ConnectionError) and "rejected SSL upgrade" in str(cause):
        kind, advice = Unavailable, "The URL asks for TLS, so turn ssl on in the server."
    elif state in ("42602", "42704") and getattr(cause, "server_source_filename", "") == "guc.c":
        kind, advice = StoreError, "Correct that option of the URL, or take it out."
    elif state.startswith(_OUTAGES) or isinstance(cause, _DRIVERS_OUTAGES):
        kind, advice = Unavailable, "Check that the server is up, then retry."
    elif state.startswith(_MISCONFIGURED):
        kind, advice = StoreError, "Check the URL, and the role's rights in that database."
    elif state.startswith(_ASTRAY):
        kind, advice = StoreError, "Run `transcript verify` to look for damage."
    elif state in _CORRUPT:
        kind, advice = StoreError, "Its files are damaged; run pg_amcheck, or restore a backup."
    elif state:
        kind, advice = StoreError, f"The server's log has more, under SQLSTATE {state}."
    else:
        return error
    reason = getattr(cause, "message", None) or str(cause) or "no answer in time"
    failure = kind(f"Cannot use {location}: {reason}. {advice}")
    failure.__cause__ = cause
    return failure


def cause_of(error: BaseException) -> BaseException:
    """The driver's own error, where SQLAlchemy has wrapped it."""
    wrapped = error.orig if isinstance(error, DBAPIError) else None
    return wrapped.__cause__ or wrapped if wrapped else error


def _about_a_certificate(error: ssl.SSLCertVerificationError) -> str:
    if error.verify_code in _OTHER_HOST:
        return "Give the URL the host name that the server's certificate is for."
    if error.verify_code in _NO_AUTHORITY:
        return NAME_AN_AUTHORITY
    return "Check the server's certificate, and this machine's clock."


def is_outage(error: BaseException) -> bool:
    """After one, a write may or may not have landed."""
    return isinstance(error, Unavailable) and not isinstance(error, Busy)
