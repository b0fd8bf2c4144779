"""A cluster's surroundings, made to fail."""

import errno
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from transcript.db.sqlite import file as sqlite_file


@contextmanager
def small_disk(megabytes):
    with tempfile.TemporaryDirectory(prefix="transcript-disk-") as folder:
        mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
        if subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("this user may not mount a file system")
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def no_space(folder):
    ballast = folder / "ballast"
    with ballast.open("wb", buffering=0) as file, pytest.raises(OSError, match="space") as full:
        while True:
            file.write(bytes(1 << 20))
    assert full.value.errno == errno.ENOSPC
    try:
        yield
    finally:
        ballast.unlink()


def shift_clocks(offset, name):
    """A cluster's `setup`: Python's clock and SQLite's stay ahead by `offset.value` seconds."""
    real, connect = time.time_ns, sqlite_file.connect
    time.time_ns = lambda: real() + offset.value * 10**9
    time.time = lambda: time.time_ns() / 1e9

    def shifted(*arguments, **options):
        driver = connect(*arguments, **options)
        driver.create_function("julianday", 1, lambda _: time.time() / 86_400 + 2440587.5)
        return driver

    sqlite_file.connect = shifted
