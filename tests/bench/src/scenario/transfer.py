"""In a guest: moves data through its second disk or its network, and prints the seconds taken."""

import mmap
import os
import random
import socket
import sys
import time

MIB = 1 << 20
AREA = 64 * MIB


def disk(writes: bool, is_random: bool, area: int) -> float:
    """Moves a whole area in MiB, or 2,000 of its 4 KiB blocks. Each MiB begins with its number."""
    size = 4096 if is_random else MIB
    offsets = list(range(area * AREA, (area + 1) * AREA, size))
    if is_random:
        offsets = random.Random(1).sample(offsets, 2000)
    fd = os.open("/dev/vdb", os.O_RDWR | os.O_DIRECT)
    buffer = mmap.mmap(-1, size)
    buffer.write(b"x" * size)
    began = time.monotonic()
    for offset in offsets:
        stamp = (offset % AREA // MIB).to_bytes(8, "little")
        if writes:
            buffer[:8] = stamp
            assert os.pwritev(fd, [buffer], offset) == size
        else:
            assert os.preadv(fd, [buffer], offset) == size
            assert buffer[:8] == (b"x" * 8 if offset % MIB else stamp)
    return time.monotonic() - began


def network(sends: bool, host: str, port: int) -> float:
    buffer = bytearray(MIB)
    with socket.create_connection((host, port)) as peer:
        began = time.monotonic()
        for _ in range(AREA // MIB if sends else 0):
            peer.sendall(buffer)
        peer.shutdown(socket.SHUT_WR)
        received = sum(iter(lambda: peer.recv_into(buffer), 0))
        assert received == (0 if sends else AREA)
        return time.monotonic() - began


if sys.argv[1] in ("read", "write"):
    print(disk(sys.argv[1] == "write", sys.argv[2] == "random", int(sys.argv[3])))
else:
    print(network(sys.argv[1] == "send", sys.argv[2], int(sys.argv[3])))
