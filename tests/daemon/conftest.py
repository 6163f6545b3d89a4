"""The guest daemon as an ordinary process of this machine, so that its protocol is tested with no VM."""

import base64
import getpass
import json
import os
import socket
import struct
import subprocess
import time
from pathlib import Path

import httpx
import pytest
from e2b import ConnectionConfig, Sandbox
from packaging.version import Version

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target"))
TOKEN = "the-access-token"


class Daemon:
    def __init__(self, process, workdir):
        self.pid = process.pid
        self.ports = json.loads(process.stdout.readline())
        self.url = f"http://127.0.0.1:{self.ports['envd']}"
        self.http = httpx.Client(
            base_url=self.url, headers={"X-Access-Token": TOKEN}, timeout=120, trust_env=False
        )
        self.workdir = workdir

    def dial(self, port):
        return socket.create_connection(("127.0.0.1", self.ports[port]))

    def control(self, line):
        with self.dial("control") as connection:
            connection.sendall(line + b"\n")
            return json.loads(connection.makefile().readline())

    def init(self, **fields):
        defaults = {
            "request": "init",
            "sandbox_id": "thisone",
            "access_token": TOKEN,
            "default_user": getpass.getuser(),
            "default_workdir": str(self.workdir),
            # Keeps this machine's login profile out of the commands.
            "env": {"HOME": str(self.workdir), "FROM_SANDBOX": "sandbox"},
        }
        assert self.control(json.dumps(defaults | fields).encode())["reply"] == "ready"

    @staticmethod
    def frame(message):
        text = json.dumps(message).encode()
        return struct.pack(">BI", 0, len(text)) + text

    def stream(self, method, *messages, headers=None):
        """The messages that a streaming call answers with, its end frame last."""
        headers = {"Content-Type": "application/connect+json"} | (headers or {})
        with self.http.stream("POST", method, content=map(self.frame, messages), headers=headers) as response:
            assert response.status_code == 200
            buffer = bytearray()
            for chunk in response.iter_raw():
                buffer += chunk
                while len(buffer) >= 5 and len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5], "big")):
                    yield json.loads(buffer[5:end])
                    del buffer[:end]

    def start(self, script, headers=None, **fields):
        request = {"process": {"cmd": "/bin/sh", "args": ["-c", script]}} | fields
        return self.stream("/process.Process/Start", request, headers=headers)

    @staticmethod
    def stdout(messages):
        for message in messages:
            yield base64.b64decode(message.get("event", {}).get("data", {}).get("stdout", ""))

    def status(self, field):
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


@pytest.fixture
def daemon(tmp_path):
    with subprocess.Popen([TARGET / "release/aenv-guest", "--hosted"], stdout=subprocess.PIPE) as process:
        try:
            daemon = Daemon(process, tmp_path)
            daemon.init()
            with daemon.http:
                yield daemon
            assert process.poll() is None
        finally:
            process.kill()


@pytest.fixture
def sandbox(daemon):
    """The SDK's handle on the daemon. Its API address is the daemon's too, so nothing leaves the loopback."""
    config = ConnectionConfig(
        api_url=daemon.url,
        sandbox_url=daemon.url,
        domain="localhost",
        extra_sandbox_headers={"X-Access-Token": TOKEN},
    )
    return Sandbox(
        sandbox_id="thisone",
        sandbox_domain="localhost",
        envd_version=Version("0.6.13"),
        envd_access_token=TOKEN,
        traffic_access_token=None,
        connection_config=config,
    )


@pytest.fixture
def wait_until():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "it never came true"
            time.sleep(0.01)

    return wait
