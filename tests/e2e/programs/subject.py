"""Runs in a guest and holds state there, in memory and on disk. `GET /verb/argument/...` on port 7000."""

import hashlib
import json
import mmap
import os
import socket
import threading
import time
import traceback

PAGE, MIB = 4096, 1 << 20
SLOTS, SLOT_BYTES = 8, 8 * PAGE
CHURN_BLOCKS, CHURN_BYTES = 8, 128 << 10

memory = mmap.mmap(-1, SLOTS * SLOT_BYTES, flags=mmap.MAP_PRIVATE)
# Direct I/O passes the guest's cache, so what is read really comes from the disk.
disk = os.open("slots", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
os.ftruncate(disk, SLOTS * SLOT_BYTES)
area = None
churned = {"rounds": 0, "faults": []}
is_churning = threading.Event()


def aligned(data):
    buffer = mmap.mmap(-1, len(data))
    buffer[:] = data
    return buffer


def values(data):
    """What each slot is filled with; None for one that is torn."""
    slots = [data[start : start + SLOT_BYTES] for start in range(0, len(data), SLOT_BYTES)]
    return [slot[0] if slot == slot[:1] * SLOT_BYTES else None for slot in slots]


def write(place, slot, value):
    data, start = bytes([int(value)]) * SLOT_BYTES, int(slot) * SLOT_BYTES
    if place == "memory":
        memory[start : start + SLOT_BYTES] = data
    else:
        os.pwrite(disk, aligned(data), start)


def read():
    buffer = mmap.mmap(-1, len(memory))
    os.preadv(disk, [buffer], 0)
    return {"memory": values(memory), "disk": values(buffer)}


def churn_loop(name):
    """Keeps reads and writes in flight, each read checked against what memory says was written."""
    file = os.open(name, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    os.ftruncate(file, CHURN_BLOCKS * CHURN_BYTES)
    written, buffer, turn = [0] * CHURN_BLOCKS, mmap.mmap(-1, CHURN_BYTES, flags=mmap.MAP_PRIVATE), 0
    try:
        while is_churning.wait():
            turn += 1
            block = turn * 7 % CHURN_BLOCKS
            os.preadv(file, [buffer], block * CHURN_BYTES)
            if buffer[:] != written[block].to_bytes(8, "little") * (CHURN_BYTES // 8):
                churned["faults"].append(f"{name}: block {block} is not turn {written[block]}")
            buffer[:] = turn.to_bytes(8, "little") * (CHURN_BYTES // 8)
            os.pwrite(file, buffer, block * CHURN_BYTES)
            written[block] = turn
            churned["rounds"] += 1
    except OSError as error:
        churned["faults"].append(f"{name}: {error}")


def churn(rounds):
    """Makes the disk busy, and waits for so many rounds, which a stalled disk never makes."""
    is_churning.set()
    if threading.active_count() == 1:
        for name in ["churn-a", "churn-b"]:
            threading.Thread(target=churn_loop, args=[name], daemon=True).start()
    goal = churned["rounds"] + int(rounds)
    while churned["rounds"] < goal and not churned["faults"]:
        time.sleep(0.05)


def calm(rounds):
    churn(rounds)
    is_churning.clear()
    return churned["faults"]


def identity():
    return {"pid": os.getpid(), "time": time.time(), "random": os.urandom(16).hex(), "cpus": os.cpu_count()}


def allocate(mib):
    global area
    area = mmap.mmap(-1, int(mib) * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


def stamp(stride, value):
    """Writes one byte to every `stride`th page of the area."""
    step = int(stride) * PAGE
    area[::step] = bytes([int(value)]) * (len(area) // step)


def stamps():
    """A digest of the first byte of each page."""
    return hashlib.sha256(area[::PAGE]).hexdigest()


def write_file(mib):
    file, block = os.open("bulk", os.O_WRONLY | os.O_CREAT | os.O_DIRECT), aligned(b"x" * MIB)
    for _ in range(int(mib)):
        os.write(file, block)
    os.close(file)


VERBS = [write, read, churn, calm, identity, allocate, stamp, stamps, write_file]

with socket.create_server(("127.0.0.1", 7000)) as server:
    print("ready", flush=True)
    while True:
        client, _ = server.accept()
        with client, client.makefile("rb") as request:
            verb, *arguments = request.readline().decode().split()[1][1:].split("/")
            while request.readline().strip():
                pass
            try:
                status, body = 200, json.dumps({f.__name__: f for f in VERBS}[verb](*arguments))
            except Exception:
                status, body = 500, traceback.format_exc()
            client.sendall(f"HTTP/1.0 {status} Done\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
