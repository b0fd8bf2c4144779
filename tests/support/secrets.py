"""Looking everywhere for a text that should be gone."""

import subprocess
import sys

from tests.support.stores import dump

SECRET = "sk-live-Zq81xT4mWv"

# In another process, since closing a descriptor of the file would drop this one's locks.
_LOOK = """
import glob, sys
print(*[name for name in glob.glob(sys.argv[1] + "*") if sys.argv[2].encode() in open(name, "rb").read()])
"""  # noqa: E501


def files_holding(path, text=SECRET):
    command = [sys.executable, "-S", "-c", _LOOK, str(path), text]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


async def holders(store, text=SECRET):
    """The tables, and on SQLite the files, that hold the text."""
    found = [name for name, rows in (await dump(store)).items() if text in str([*map(tuple, rows)])]
    is_file = store.backend.name == "sqlite"
    return found + (files_holding(store.backend.path, text) if is_file else [])
