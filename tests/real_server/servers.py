"""llama.cpp and Ollama on loopback, each with one thread, a small window and a home of its own."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

INSTALLED = Path(__file__).parents[2] / ".real-server-test"
WEIGHTS = INSTALLED / "model.gguf"
MODEL = "smol"
WINDOW = 768  # llama.cpp rounds up to a multiple of 256


@contextmanager
def llama_cpp(home, template=None):
    """Yields the URL. Without a template's file, the model's own is used, which takes any order."""
    port = free_port()
    command = [INSTALLED / "llama.cpp/bin/llama-server", "--model", WEIGHTS, "--alias", MODEL]
    command += ["--host", "127.0.0.1", "--port", str(port), "--offline", "--no-ui", "--no-warmup"]
    command += ["--ctx-size", str(WINDOW), "--parallel", "1", "--fit", "off", "--cache-ram", "0"]
    command += ["--threads", "1", "--temp", "0", "--flash-attn", "on"]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32"]  # the fastest on a CPU
    if template:
        command += ["--chat-template-file", template]
    with running(command, environment(home), f"http://127.0.0.1:{port}", "/health") as url:
        yield url


@contextmanager
def ollama(home, template=None):
    program, address = INSTALLED / "ollama/bin/ollama", f"127.0.0.1:{free_port()}"
    env = environment(home) | {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    parameters = {"num_ctx": WINDOW, "num_thread": 1, "temperature": 0}
    lines = [f"FROM {WEIGHTS}", *(f"PARAMETER {n} {value}" for n, value in parameters.items())]
    if template:
        lines.append(f'TEMPLATE """{template.read_text()}"""')
    (home / "Modelfile").write_text("\n".join(lines))
    with running([program, "serve"], env, f"http://{address}", "/api/version") as url:
        subprocess.run([program, "create", MODEL], cwd=home, env=env, check=True)
        yield url


def environment(home):
    threads = {"MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    return {"PATH": os.environ["PATH"], "HOME": str(home), **threads}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, env, url, health):
    """The server's log goes to pytest, which shows it if a test fails."""
    assert WEIGHTS.exists(), "The servers are not installed. Run `make test-real-server`."
    with subprocess.Popen(command, env=env, start_new_session=True) as process:
        try:
            deadline = time.monotonic() + 60
            while not answers(url + health):
                assert process.poll() is None, "The server ended as it started."
                assert time.monotonic() < deadline, "The server did not start."
                time.sleep(0.05)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Ollama runs its model in a child


def answers(url):
    try:
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False
