"""Type-checks a TypeScript program and runs it, with the packages that node.txt pins."""

import asyncio
import os
import shutil

from tests.real_server.servers import INSTALLED

PACKAGES = INSTALLED / "node/node_modules"
STRICTLY = "--strict --skipLibCheck --erasableSyntaxOnly --module nodenext --types node"


async def typescript(source, folder, *arguments, **environment):
    """Returns what it printed."""
    assert PACKAGES.exists(), "Node's packages are not installed. Run `make test-real-server`."
    (folder / "node_modules").symlink_to(PACKAGES)
    shutil.copy(source, folder / "program.mts")
    await _run(folder, PACKAGES / ".bin/tsc", *STRICTLY.split(), "program.mts")
    return await _run(folder, "node", "program.mjs", *arguments, **environment)


async def _run(folder, *command, **environment):
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=folder,
        env={"PATH": os.environ["PATH"], **environment},
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        printed = (await process.communicate())[0].decode()
    except BaseException:
        process.kill()
        await process.wait()
        raise
    assert process.returncode == 0, printed
    return printed
