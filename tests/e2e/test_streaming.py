"""Files and output far larger than anyone's memory pass through the client, the server and the guest."""

import base64
import io
import json
import zlib

import pytest
from e2e import DATA, MIB, routing

BLOCK = bytes(range(251)) * 4177
# A process that held what passes through it would grow by far more.
MOST_GROWTH = 24 * MIB


class Pattern(io.RawIOBase):
    def __init__(self, size):
        self.left, self.crc = size, 0

    def readable(self):
        return True

    def readinto(self, buffer):
        chunk = BLOCK[: min(len(buffer), self.left)]
        buffer[: len(chunk)] = chunk
        self.left, self.crc = self.left - len(chunk), zlib.crc32(chunk, self.crc)
        return len(chunk)


@pytest.fixture
def small(node, create):
    """A sandbox of 256 MiB. Afterwards, neither its daemon nor the server may have grown."""
    sandbox = create(memory_mb=256, timeout=7200)
    server = f"/proc/$(<{DATA}/server.pid)"

    def peaks():
        statuses = [node.shell(f"cat {server}/status"), sandbox.files.read("/proc/1/status")]
        return [int(status.partition("VmHWM:")[2].split()[0]) * 1024 for status in statuses]

    node.shell(f"echo 5 >{server}/clear_refs")
    before = peaks()
    yield sandbox
    growth = [after - before for before, after in zip(before, peaks(), strict=True)]
    print(f"the server grew by {growth[0] / MIB:.1f} MiB, the daemon by {growth[1] / MIB:.1f} MiB")
    assert max(growth) < MOST_GROWTH


def sizes(quick, whole):
    long = [pytest.mark.full, pytest.mark.timeout(7200)]
    return pytest.mark.parametrize("mib", [quick, pytest.param(whole, marks=long)])


@sizes(40, 2048)
def test_a_file_streams_in_and_out(small, mib):
    source = Pattern(mib * MIB)
    small.files.write("large", io.BufferedReader(source), request_timeout=0)
    assert small.files.get_info("large").size == mib * MIB
    size = crc = 0
    for chunk in small.files.read("large", format="stream", request_timeout=0):
        size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    assert (size, crc) == (mib * MIB, source.crc)


@sizes(32, 1024)
def test_output_streams_out(node, small, mib):
    # The SDK keeps all output in memory, so this speaks the protocol itself.
    start = json.dumps({"process": {"cmd": "head", "args": ["-c", f"{mib}M", "/dev/zero"]}}).encode()
    headers = routing(small, 49983) | {"Content-Type": "application/connect+json"}
    frame = b"\0" + len(start).to_bytes(4, "big") + start
    size, held, last = 0, bytearray(), []
    with node.api.stream("POST", "/process.Process/Start", headers=headers, content=frame) as response:
        for chunk in response.iter_raw():
            held += chunk
            while len(held) >= (end := 5 + int.from_bytes(held[1:5], "big")):
                last = [*last[-1:], json.loads(held[5:end])]
                size += len(base64.b64decode(last[-1].get("event", {}).get("data", {}).get("stdout", "")))
                del held[:end]
    assert size == mib * MIB and last[0]["event"]["end"]["exited"] and last[1] == {}
