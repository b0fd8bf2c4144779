"""Runs a command with loopback as its only network, where the system lets a user do that."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

UNSHARE = ["unshare", "--map-root-user", "--net"]
SET_FLAGS, UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP

if __name__ == "__main__":
    command = sys.argv[1:]
    inside = [*UNSHARE, sys.executable, "-m", __spec__.name, "--inside"]
    if command[0] == "--inside":
        with socket.socket() as handle:
            fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
        command = command[1:]
    elif shutil.which("unshare") and not subprocess.run([*inside, "true"]).returncode:
        command = [*inside, *command]
    else:
        print("No network namespace here: only its own settings keep the gateway offline.")
    sys.stdout.flush()
    os.execvp(command[0], command)
