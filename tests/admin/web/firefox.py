"""Debian's Firefox, headless and kept off the network, driven over its Marionette protocol."""

import asyncio
import json
import os
import shutil
from contextlib import asynccontextmanager

from tests.conftest import unavailable

PREFERENCES = {
    "marionette.port": 0,  # any, which it then writes down
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "extensions.update.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "toolkit.telemetry.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "browser.region.network.url": "",
    "dom.push.connection.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
}


@asynccontextmanager
async def firefox(profile):
    """Gives a function that sends one of Marionette's WebDriver commands, and returns its value."""
    path = shutil.which("firefox-esr") or unavailable("no firefox-esr on PATH: install it")
    lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    offline = {"MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1", "MOZ_CRASHREPORTER_DISABLE": "1"}
    process = await asyncio.create_subprocess_exec(
        *(path, "--headless", "--marionette", "--no-remote", "--profile", profile),
        env=os.environ | offline | {"HOME": str(profile)},
    )

    async def receive():
        return json.loads(await reader.readexactly(int((await reader.readuntil(b":"))[:-1])))

    async def command(name, **parameters):
        packet = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        writer.write(b"%d:%s" % (len(packet), packet))
        *_, error, result = await receive()
        assert error is None, error
        return result.get("value")

    try:
        async with asyncio.timeout(120):
            port = profile / "MarionetteActivePort"
            while not (port.exists() and port.read_text()):
                await asyncio.sleep(0.1)
            reader, writer = await asyncio.open_connection("127.0.0.1", int(port.read_text()))
            await receive()
            await command("NewSession")
            try:
                yield command
            finally:
                writer.close()
    finally:
        process.terminate()
        await process.wait()
