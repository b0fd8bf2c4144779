"""The URLs that providers hand out, against a server with TLS and a password."""

import asyncio
import shutil
import struct
import subprocess
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
from sqlalchemy import Connection, text

from tests.conftest import unavailable
from tests.support import postgres
from tests.support.pgbouncer import PgBouncer
from tests.support.relay import carry
from tests.support.stores import fill
from transcript import InvalidInput, Store, StoreError

NEON = "sslmode=require&channel_binding=require"
VERIFYING = [
    NEON,
    "channel_binding=require",
    "sslmode=require&channelBinding=require",
    "sslmode=require&sslaccept=strict",
    "sslrootcert=system",
    "sslmode=require&sslrootcert=system",
    "sslmode=verify-ca&sslrootcert=system",
    "sslmode=verify-full&sslrootcert=system",
]


@pytest.fixture(scope="module")
def server():
    """Its certificate is for localhost, and signed by `ours.crt`."""
    binaries = postgres.find_binaries() or unavailable("no PostgreSQL binaries: install them")
    if not shutil.which("openssl"):
        unavailable("no openssl: install it")
    with postgres.Server(binaries) as server:

        def certify(name, more=""):
            command = (
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes "
                f"-subj /CN={name} -keyout {name}.key -out {name}.crt {more}"
            ).split()
            subprocess.run(
                command, cwd=server.folder, check=True, capture_output=True, **server.owner
            )
            return server.folder / f"{name}.crt"

        server.ours, server.theirs = certify("ours"), certify("theirs")
        own = certify("own", "-CA ours.crt -CAkey ours.key -addext subjectAltName=DNS:localhost")
        asyncio.run(postgres.execute(server.url, "ALTER ROLE postgres PASSWORD 'secret'"))
        server.stop()
        (server.folder / "data/pg_hba.conf").write_text(
            "hostssl all postgres 127.0.0.1/32 scram-sha-256\nhostssl all all 127.0.0.1/32 trust\n"
        )
        key = own.with_suffix(".key")
        server.settings |= {"ssl": "on", "ssl_cert_file": own, "ssl_key_file": key}
        server.start()
        yield server


@pytest.fixture
def url(server, tmp_path, monkeypatch):
    """On a machine that trusts the server's authority, and has no files of PostgreSQL's."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(server.ours))
    monkeypatch.delenv("PGSSLROOTCERT", raising=False)
    return f"postgresql://postgres:secret@localhost:{server.port}/postgres"


async def opens(url):
    async with Store.open(url) as store:
        await store.conversations()


async def refused(url, saying):
    with pytest.raises((InvalidInput, StoreError), match=saying) as raised:
        await opens(url)
    assert not raised.value.retryable
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "options",
    [
        *VERIFYING,
        f"{NEON}&connect_timeout=15&pool_timeout=15",
        "sslmode=require&supa=base-pooler.x",
        "workaround=supabase-pooler.vercel",
        "pgbouncer=true&connection_limit=1&schema=public&socket_timeout=5",
        "sslmode=require&sslaccept=accept_invalid_certs",
    ],
)
async def test_a_url_opens_and_backs_up_as_pasted(url, options, tmp_path):
    async with Store.open(f"{url}?{options}") as store:
        assert await fill(store, 1, key=options)
        assert await store.backup(tmp_path / "copy")


@pytest.mark.parametrize("options", VERIFYING)
async def test_a_certificate_for_another_host_is_refused(url, options):
    await refused(f"{url.replace('localhost', '127.0.0.1')}?{options}", "the host name that")


@pytest.mark.parametrize("options", VERIFYING)
async def test_an_unknown_authority_is_refused_until_it_is_named(url, options, server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(server.theirs))
    await refused(f"{url}?{options}", "set sslrootcert to the file")
    await opens(f"{url}?{options}&sslrootcert={server.ours}")


@pytest.mark.parametrize("named_in", ["variable", "home", "service"])
async def test_an_authority_that_the_user_chose_is_not_displaced_by_the_systems(
    url, named_in, server, tmp_path, monkeypatch
):
    url += f"?{NEON}"
    if named_in == "variable":
        monkeypatch.setenv("PGSSLROOTCERT", str(server.theirs))
    elif named_in == "home":
        (tmp_path / ".postgresql").mkdir()
        shutil.copy(server.theirs, tmp_path / ".postgresql/root.crt")
    else:
        (tmp_path / "services").write_text(f"[mine]\nsslrootcert={server.theirs}\n")
        monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
        url += "&service=mine"
    await refused(url, "Set sslrootcert=system")
    await opens(f"{url}&sslrootcert=system")


async def test_the_environment_may_name_the_systems_authorities(url, monkeypatch):
    monkeypatch.setenv("PGSSLROOTCERT", "system")
    await opens(url)
    await refused(url.replace("localhost", "127.0.0.1"), "the host name that")


@pytest.mark.parametrize(
    ("options", "advice", "followed"),
    [
        ("sslmode=verify-full", "sslrootcert=system", "sslmode=verify-full&sslrootcert=system"),
        ("sslmode=verify-ca", "sslrootcert=system", "sslmode=verify-ca&sslrootcert=system"),
        ("gssencmode=require", "put channel_binding=require", "channel_binding=require"),
        ("require_auth=scram-sha-256", "put channel_binding=require", "channel_binding=require"),
        ("channel_binding=required", "one of: require", "channel_binding=require"),
        ("sslmode=disable&sslrootcert=system", "Take sslmode=disable out", "sslrootcert=system"),
        (f"{NEON}&sslrootcert=absent", "Give sslrootcert a file", NEON + "&sslrootcert={ca}"),
        ("sslaccept=strict&sslcert={ca}", "as sslrootcert", "sslaccept=strict&sslrootcert={ca}"),
        (f"{NEON}&colour=red", "colour.*take it out", NEON),
    ],
)
async def test_the_advice_of_a_refusal_connects(url, server, options, advice, followed):
    await refused(f"{url}?{options.format(ca=server.ours)}", advice)
    await opens(f"{url}?{followed.format(ca=server.ours)}")


async def test_a_system_with_no_file_of_authorities_is_told_to_name_one(url, server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(server.folder / "absent"))
    await refused(f"{url}?{NEON}", "Set SSL_CERT_FILE")
    monkeypatch.setenv("SSL_CERT_FILE", str(server.ours))
    await opens(f"{url}?{NEON}")


async def test_ssl_true_does_not_lower_the_mode(url, server):
    options = f"sslmode=verify-full&ssl=true&sslrootcert={server.ours}"
    await refused(f"{url.replace('localhost', '127.0.0.1')}?{options}", "the host name that")


async def test_channel_binding_never_goes_without_tls(url, own_server, tmp_path):
    await refused(f"postgresql:///postgres?host={tmp_path}&{NEON}", "Name a TCP host")
    with pytest.raises(StoreError, match="turn ssl on"):
        await opens(f"{own_server.url}?channel_binding=require")


async def test_a_backup_checks_the_certificate_and_binds_the_channel(url, server, tmp_path):
    await postgres.execute(url, "CREATE ROLE trusted LOGIN SUPERUSER")
    async with Store.open(f"{url.replace('postgres:secret', 'trusted')}?{NEON}") as store:
        with pytest.raises(StoreError, match="channel binding"):
            await store.backup(tmp_path / "copy")

    authority = shutil.copy(server.ours, tmp_path)
    async with Store.open(f"{url}?{NEON}&sslrootcert={authority}") as store:
        shutil.copy(server.theirs, authority)
        with pytest.raises(StoreError, match=r"No backup.*certificate"):
            await store.backup(tmp_path / "copy")


async def test_a_backup_does_without_an_option_that_pg_dump_may_not_know(url, tmp_path):
    async with Store.open(f"{url}?{NEON}&sslnegotiation=postgres") as store:
        assert await store.backup(tmp_path / "copy")


async def test_prismas_schema_holds_the_tables(url):
    await postgres.execute(url, 'CREATE SCHEMA "My App"')
    async with Store.open(f"{url}?schema=My%20App") as store:
        await fill(store, 1)
    assert await postgres.execute(url, 'SELECT FROM "My App".transcript_entries')


async def test_a_pooled_url_is_sorted_alike(postgres_url):
    with PgBouncer(postgres_url) as pooler:
        await opens(f"{pooler.url}&supa=base-pooler.x&pgbouncer=true&connection_limit=1")
        await refused(f"{pooler.url}&colour=red", "colour.*take it out")


@asynccontextmanager
async def proxy(url):
    """Takes `options` out of each startup packet, and lists them."""
    routes, server = [], urlsplit(url)

    async def serve(reader, writer):
        length, version = struct.unpack("!ii", await reader.readexactly(8))
        words = (await reader.readexactly(length - 8)).split(b"\0")[:-2]
        told = dict(zip(words[::2], words[1::2], strict=True))
        routes.append(told.pop(b"options", b"").decode())
        rest = b"".join(b"%s\0%s\0" % each for each in told.items()) + b"\0"
        answers, onward = await asyncio.open_connection(server.hostname, server.port)
        onward.write(struct.pack("!ii", len(rest) + 8, version) + rest)
        await asyncio.gather(carry(reader, onward), carry(answers, writer))

    async with asyncio.TaskGroup() as group:
        listener = await asyncio.start_server(
            lambda *ends: group.create_task(serve(*ends)), "127.0.0.1", 0
        )
        async with listener:
            yield postgres.at_port(url, listener.sockets[0].getsockname()[1]), routes


@pytest.mark.parametrize(
    "route", ["endpoint=ep-1", "project=ep-1", "reference=abc", "endpoint=ep-1 neon_lsn:0/1F"]
)
async def test_a_route_reaches_the_startup_packet_and_no_setting_does(
    postgres_url, route, tmp_path
):
    options = f"{route} -c work_mem=9MB".replace("=", "%3D").replace(" ", "%20")
    async with (
        proxy(postgres_url) as (url, routes),
        Store.open(f"{url}&sslmode=disable&options={options}") as store,
    ):
        assert await store.backend.read(Connection.scalar, text("SHOW work_mem")) == "9MB"
        assert await store.backup(tmp_path / "copy")
    assert set(routes) == {route}
