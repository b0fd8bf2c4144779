"""The plugin's end of the pipe, in Node. As a script, this is a child that does as it is told."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

LIMIT = 100_000


@contextmanager
def plugin_pipe(folder):
    """Yields a function that makes a call, and returns its `result` or `error`, and `memory`."""
    from engines.adapters.openclaw.package import Child, write_plugin
    from tests.conftest import unavailable

    if not shutil.which("node"):
        unavailable("Node is not installed.")
    write_plugin(folder, Child(sys.executable, "legacy", {}), [])
    command = ["node", Path(__file__).with_suffix(".mjs"), folder, str(LIMIT)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, sys.executable, "-IS", __file__], **pipes) as node:

        def call(method, *, repeatable=False, **params):
            asked = {"method": method, "params": params, "repeatable": repeatable}
            print(json.dumps(asked), file=node.stdin, flush=True)
            line = node.stdout.readline()
            assert line, "Node has ended, as the gateway would have."
            return json.loads(line)

        try:
            yield call
        except BaseException:
            node.kill()
            raise
    assert node.returncode == 0


def obey(id, method, params, out):
    """`write` sends bytes in which ID stands for the call's id, and may leave it unanswered."""
    if method == "die":
        with Path(params["tally"]).open("a") as tally:
            tally.write("x")
        sys.exit(1)
    if method == "write":
        for _ in range(params.get("times", 1)):
            out.write(bytes.fromhex(params["hex"]).replace(b'"ID"', str(id).encode()))
    if params.get("answer", True):
        out.write(b'\n{"id": %d, "result": "served"}\n' % id)
    out.flush()


if __name__ == "__main__":
    for frame in map(json.loads, sys.stdin.buffer):
        if "method" in frame:
            obey(frame["id"], frame["method"], frame["params"], sys.stdout.buffer)
