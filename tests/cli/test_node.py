"""`aenv up`, `down` and `debug`, on an emulated node that runs no server."""

import asyncio
import fcntl
import json
import os
import select
import shutil
import signal
import struct
import subprocess
from pathlib import Path

import pytest

AENV = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target")) / "release/aenv"
UP = ["up", "--port", "0", "--offline", "--no-server", "--node-memory", "1"]

ECHO_SERVER = """
import asyncio, sys
async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()
async def main():
    server = await asyncio.start_server(echo, "127.0.0.1", int(sys.argv[1]), backlog=4096)
    print("listening", flush=True)
    await server.serve_forever()
asyncio.run(main())
"""


class Host:
    def __init__(self, directory):
        self.directory = directory

    def command(self, *arguments):
        return [AENV, "--data-dir", self.directory, *arguments]

    def aenv(self, *arguments, input=b"", check=True, **options):
        result = subprocess.run(self.command(*arguments), input=input, capture_output=True, **options)
        assert not check or result.returncode == 0, result.stderr.decode()
        return result

    def shell(self, script, **options):
        return self.aenv("debug", "shell", "--", "bash", "-ec", script, **options)

    @property
    def port(self):
        return json.loads((self.directory / "node.json").read_text())["port"]

    def processes(self):
        """The IDs of the supervisor, which holds the node's lock, and of its one child, QEMU."""
        layout = "hhqqi4x"
        with open(self.directory / "node.lock") as lock:
            holder = fcntl.fcntl(lock, fcntl.F_GETLK, struct.pack(layout, fcntl.F_WRLCK, 0, 0, 0, 0))
        supervisor = struct.unpack(layout, holder)[-1]
        return supervisor, int(subprocess.check_output(["pgrep", "--parent", str(supervisor)]))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    # A comma means something to QEMU, and the path is too long for a socket's address.
    host = Host(tmp_path_factory.mktemp("node") / ("a node, " + "x" * 100))
    host.aenv(*UP)
    yield host
    host.aenv("down")
    shutil.rmtree(host.directory)


def test_the_emulated_host_has_all_that_a_native_node_needs(host):
    report = json.loads(host.shell("aenv doctor --json", check=False).stdout)
    assert report["mode"] == "native"
    assert [check["remedy"] for check in report["checks"][:4]] == [None] * 4
    host.shell("""
        ip netns add inner
        ip link add name outer type veth peer name inner netns inner
        ip -n inner tuntap add name tap0 mode tap
        nft 'add table ip test; add chain ip test out { type nat hook postrouting priority 100; }'
        nft add rule ip test out ct state new masquerade
    """)


def test_up_again_keeps_the_node_and_refuses_other_settings(host):
    boot = host.shell("cat /proc/sys/kernel/random/boot_id").stdout
    host.aenv(*UP)
    assert host.shell("cat /proc/sys/kernel/random/boot_id").stdout == boot
    assert b"aenv down" in host.aenv("up", "--port", str(host.port + 2), check=False).stderr


def test_shell_passes_streams_arguments_and_the_exit_code(host):
    data = os.urandom(5_000_000)
    result = host.shell("cat; echo complaint >&2; exit 7", input=data, check=False)
    assert (result.returncode, result.stderr, result.stdout == data) == (7, b"complaint\n", True)
    assert host.aenv("debug", "shell", "--", "printf", "%s|", "a b", "$HOME", "").stdout == b"a b|$HOME||"
    assert host.shell("kill -9 $$", check=False).returncode == 137
    assert host.aenv("debug", "shell", "--", "no-such-program", check=False).returncode == 127
    assert host.shell("sleep 600 & echo left", input=data).stdout == b"left\n"


def test_run_copies_a_program_in_with_its_settings(host):
    environment = os.environ | {"AENV_EXAMPLE": "two\nlines"}
    printed = host.aenv("debug", "run", "--", shutil.which("printenv"), "AENV_EXAMPLE", env=environment)
    assert printed.stdout == b"two\nlines\n"


def test_a_burst_of_connections_all_get_through_past_a_stalled_one(host):
    async def round_trip(number):
        reader, writer = await asyncio.open_connection("127.0.0.1", host.port)
        writer.write(b"%d" % number)
        writer.write_eof()
        answer = await reader.read()
        writer.close()
        return int(answer)

    async def burst():
        _, stalled = await asyncio.open_connection("127.0.0.1", host.port)
        stalled.write(bytes(64 << 20))
        answers = await asyncio.gather(*map(round_trip, range(600)))
        stalled.transport.abort()
        return answers

    command = host.command("debug", "shell", "--", "python3", "-c", ECHO_SERVER, str(host.port))
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline() == b"listening\n"
            assert asyncio.run(burst()) == list(range(600))
        finally:
            server.kill()


def test_data_survives_down_and_a_killed_supervisor(host):
    host.shell("echo first >/var/lib/aenv/kept; touch /root/discarded")
    _, qemu = host.processes()
    host.aenv("down")
    assert not Path(f"/proc/{qemu}").exists()
    host.aenv(*UP)
    host.shell("echo second >>/var/lib/aenv/kept; test ! -e /root/discarded")

    supervisor, qemu = host.processes()
    with os.fdopen(os.pidfd_open(qemu)) as ended:
        os.kill(supervisor, signal.SIGKILL)
        select.select([ended], [], [])
    assert host.aenv("debug", "shell", "--", "true", check=False).returncode == 1
    host.aenv(*UP)
    assert host.shell("cat /var/lib/aenv/kept").stdout == b"first\nsecond\n"
    assert b"recovery" not in host.shell("dmesg").stdout
