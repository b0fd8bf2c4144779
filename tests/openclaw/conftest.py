"""One gateway serves every test, each under a session key of its own."""

import pytest

from tests.openclaw.gateway import MODULES, Gateway
from tests.openclaw.model import Model


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    assert MODULES.is_dir(), "OpenClaw is not installed. Run `make test-openclaw`."
    with Model() as model:
        gateway = Gateway(tmp_path_factory.mktemp("home"), model)
        try:
            gateway.install()
            gateway.start()
            yield gateway
        finally:
            gateway.stop()
            model.shutdown()


@pytest.fixture
def gateway(running):
    """pytest shows the gateway's log of a test that fails."""
    if running.process is None:
        running.start()
    log = running.home / "log"
    start = log.stat().st_size
    yield running
    print(log.read_bytes()[start:].decode(errors="replace"))
