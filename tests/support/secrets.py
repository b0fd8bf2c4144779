"""Looking everywhere for a text that should be gone."""

import random
import string
import subprocess
import sys

from tests.support.stores import dump

SECRET = "sk-live-Zq81xT4mWv"

# In another process, since closing a descriptor of the file would drop this one's locks.
_LOOK = """
import glob, sys
for name in glob.glob(sys.argv[1] + "*"):
    data = open(name, "rb").read()
    if any(text.encode() in data for text in sys.argv[2:]):
        print(name)
"""


def files_holding(path, *texts):
    command = [sys.executable, "-S", "-c", _LOOK, str(path), *(texts or [SECRET])]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


async def holders(store, text=SECRET):
    """The tables, and on SQLite the files, that hold the text."""
    found = [name for name, rows in (await dump(store)).items() if text in str([*map(tuple, rows)])]
    is_file = store.backend.name == "sqlite"
    return found + (files_holding(store.backend.path, text) if is_file else [])


def redact(text):
    return text.replace(SECRET, "[redacted]")


def made_up(seed, length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(seed).choices(alphabet, k=length))


GITHUB = "ghp_" + made_up(1, 36)
ANTHROPIC = "sk-ant-api03-" + made_up(2, 93) + "AA"
_ARMOUR = "-----{} RSA PRIVATE KEY-----"
PRIVATE_KEY = "\n".join(
    [_ARMOUR.format("BEGIN"), *(made_up(n, 64) for n in range(3, 28)), _ARMOUR.format("END")]
)
