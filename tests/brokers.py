"""A real Mosquitto on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress

import pytest

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
needs_mosquitto = pytest.mark.skipif(not MOSQUITTO, reason="Mosquitto is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=60):
    """Wait for it to give something."""
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it never came true"
        time.sleep(0.05)
    return result


class Broker:
    def __init__(self, folder, settings="allow_anonymous true"):
        self.port = free_port()
        self.url, self.config = f"mqtt://127.0.0.1:{self.port}", folder / "mosquitto.conf"
        lines = f"user {getpass.getuser()}", "set_tcp_nodelay true", "log_dest none"
        self.config.write_text("\n".join([*lines, f"listener {self.port} 127.0.0.1", settings, ""]))
        self.start()

    def start(self):
        self.process = subprocess.Popen([MOSQUITTO, "-c", self.config])
        while self.process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.02)
        raise RuntimeError("Mosquitto did not start")

    def close(self):
        self.process.kill()
        self.process.wait()
