"""Stands in for Python: runs the real child, and records all that the gateway gives it."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

folder = Path(sys.argv[1])
if (folder / "broken").exists():
    sys.exit("No child can start.")
child = subprocess.Popen([sys.executable, *sys.argv[2:]], stdin=-1, stdout=-1)
(folder / "pid").write_text(str(child.pid))
(folder / "environment").write_text(json.dumps(dict(os.environ)))


def record(name, line):
    with (folder / name).open("ab") as file:
        file.write(line)


def forward():
    for line in open(0, "rb", closefd=False):  # noqa: SIM115
        record("received", line)
        if json.loads(line).get("method") == "useTool" and (folder / "die-in-a-tool").exists():
            (folder / "die-in-a-tool").unlink()
            return child.kill()
        child.stdin.write(line)
        child.stdin.flush()
    return child.stdin.close()


threading.Thread(target=forward, daemon=True).start()
for line in child.stdout:
    record("sent", line)
    frame, lose = json.loads(line), folder / "lose-a-commit"
    if frame.get("result") == {"status": "committed"} and lose.exists():
        lose.unlink()
        error = {"type": "Unavailable", "message": "The answer was lost."}
        line = b"not a frame\n" + json.dumps({"id": frame["id"], "error": error}).encode() + b"\n"
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()
os._exit(child.wait())
