import shutil
import socket
import subprocess

import pytest
from sqlalchemy import Connection, text

from tests.conftest import unavailable
from tests.support import postgres
from tests.support.stores import fill
from transcript import InvalidInput, Store, StoreError
from transcript.db.postgres.url import Url


@pytest.mark.parametrize(
    "options",
    [
        "connect_timeout=20",
        "ssl=prefer",
        "keepalives=1&keepalives_idle=30",
        "channel_binding=prefer&gssencmode=disable",
        "client_encoding=latin1",
        "pgbouncer=true&prepared_statement_cache_size=0",
    ],
)
async def test_options_that_other_clients_take_are_taken(postgres_url, options):
    async with Store.open(f"{postgres_url}&{options}") as store:
        await fill(store, 1, key="中文")
        assert (await store.conversations()).items[0].session_key == "中文"


@pytest.mark.parametrize(
    "options", ["my.note=it's%20%5C", "options=-c+work_mem%3D9MB%20--my.note%3Dit's%5C%20%5C%5C"]
)
async def test_other_options_are_settings_of_the_server(postgres_url, options):
    async with Store.open(f"{postgres_url}&{options}") as store:
        assert await store.backend.read(Connection.scalar, text("SHOW my.note")) == "it's \\"


@pytest.mark.parametrize(
    ("options", "kind", "named"),
    [
        ("sslmod=require", StoreError, "sslmod"),
        ("sslmode=yes", InvalidInput, "sslmode"),
        ("gssencmode=require", InvalidInput, "gssencmode"),
        ("connect_timeout=soon", InvalidInput, "cannot be read"),
        ("sslmode", InvalidInput, "cannot be read"),
    ],
)
async def test_an_option_that_cannot_be_met_is_refused(postgres_url, options, kind, named):
    with pytest.raises(kind, match=named) as refused:
        await Store.open(f"{postgres_url}&{options}")
    assert not refused.value.retryable


async def test_a_host_that_is_silent_is_passed_over(postgres_url):
    login, _, rest = postgres_url.rpartition("@")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{login}@127.0.0.1:{silent.getsockname()[1]},{rest}&connect_timeout=2"
        async with Store.open(url) as store:
            assert await fill(store, 1)


async def test_a_certificate_is_checked_and_its_refusal_is_named(own_server):
    if not shutil.which("openssl"):
        unavailable("no openssl: install it")

    def certificate(name):
        key, public = own_server.folder / f"{name}.key", own_server.folder / f"{name}.crt"
        subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        new = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        command = ["openssl", "req", "-x509", *subject, *new, "-keyout", key, "-out", public]
        subprocess.run(command, check=True, capture_output=True, **own_server.owner)
        return key, public

    (key, ours), (_, theirs) = certificate("ours"), certificate("theirs")
    own_server.stop()
    own_server.settings |= {"ssl": "on", "ssl_key_file": key, "ssl_cert_file": ours}
    own_server.start()
    url = postgres.with_options(own_server.url, "sslmode=verify-full")

    async with Store.open(f"{url}&sslrootcert={ours}") as store:
        assert await fill(store, 1)
    with pytest.raises(StoreError, match="certificate") as refused:
        await Store.open(f"{url}&sslrootcert={theirs}")
    assert not refused.value.retryable


@pytest.mark.parametrize(
    "url",
    ["u:p%40ss@h:1/d?sslmode=require", "u@h:1/d?password=p%40ss&search_path=s&sslmode=require"],
)
def test_a_password_stays_off_the_command_line_of_pg_dump(url):
    parsed = Url(f"postgresql://{url}")
    assert (parsed.dsn(), parsed.password) == ("postgresql://u@h:1/d?sslmode=require", "p@ss")
