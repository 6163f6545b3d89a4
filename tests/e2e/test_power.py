"""The power of a whole node is cut at random, while its sandboxes flush to volumes, pause and take snapshots.

Killing the emulator loses all that its Linux had not written to its disk. What it had written stays, even if
it was never flushed.
"""

import collections
import contextlib
import itertools
import random
import threading
import time

import httpx
import pytest
from e2b import Sandbox, Volume
from e2e import TIMEOUT, error_of, eventually, run

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]
CUTS = 4
# Each number is printed once its file, and the file's name, have been flushed.
WRITER = (
    "for ((n = 1; ; n++)); do yes $n | head -c 20000 >/data/{0}-$n; sync /data/{0}-$n /data; echo $n; done"
)


class Worker(threading.Thread):
    """Notes what `work` yields, which is what was acknowledged, until the node is gone."""

    def __init__(self, work):
        super().__init__(daemon=True)
        self.work, self.acknowledged = work, []
        self.start()

    def run(self):
        with contextlib.suppress(Exception):
            for step in self.work:
                self.acknowledged.append(step)


def flushing(sandbox, prefix):
    for stdout, _, _ in sandbox.commands.run(WRITER.format(prefix), background=True, timeout=0):
        yield from map(int, (stdout or "").split())


def capturing(node, sandbox, step):
    """Counts up in the sandbox's memory, with a capture of each number."""
    with httpx.Client(base_url=node.url, headers=node.api.headers, timeout=TIMEOUT) as api:
        for number in itertools.count(1):
            api.post(f"/v2/sandboxes/{sandbox.sandbox_id}/connect").raise_for_status()
            sandbox.files.write("/dev/shm/count", str(number))
            body = {"name": "step"} if step == "snapshots" else {}
            answer = api.post(f"/sandboxes/{sandbox.sandbox_id}/{step}", json=body).raise_for_status()
            yield number, answer.content and answer.json()["snapshotID"]
            time.sleep(0.5)


def count_in(sandbox):
    with sandbox:
        return int(sandbox.files.read("/dev/shm/count"))


def test_a_power_cut_loses_nothing_that_was_acknowledged(node, create):
    seed = random.randrange(1 << 32)
    print("seed", seed)
    choices, found = random.Random(seed), collections.Counter()
    volumes = [Volume.create(name).name for name in ["one", "two"]]
    for cut in range(CUTS):
        mounting = [create(volume_mounts={"/data": name}) for name in volumes]
        writers = [Worker(flushing(sandbox, cut)) for sandbox in mounting]
        paused = create()
        pauses, snapshots = (
            Worker(capturing(node, paused, "pause")),
            Worker(capturing(node, create(), "snapshots")),
        )
        workers = [*writers, pauses, snapshots]
        eventually(lambda workers=workers: all(len(worker.acknowledged) > 1 for worker in workers))
        # This seals the second volume's upper, and commits nothing.
        mounting[1].fork(count=1)
        time.sleep(choices.uniform(0, 10))
        assert all(worker.is_alive() for worker in workers)
        node.cut_power()

        for name, writer in zip(volumes, writers, strict=True):
            last = writer.acknowledged[-1]
            check = f"for n in $(seq {last}); do yes $n | head -c 20000 | cmp - /data/{cut}-$n || exit; done"
            with create(volume_mounts={"/data": name}) as reader:
                run(reader, check)
                assert "EXT4-fs error" not in run(reader, "dmesg", user="root")
            found["flushed files"] += last

        last, _ = pauses.acknowledged[-1]
        resumed = node.api.post(f"/v2/sandboxes/{paused.sandbox_id}/connect")
        if resumed.is_success:
            assert count_in(Sandbox.connect(paused.sandbox_id)) in (last, last + 1)
        else:
            # It was running, or its next pause had not been answered.
            assert "kept as the snapshot" in resumed.text, resumed.text
            assert count_in(create(paused.sandbox_id)) == last
        found["resumed" if resumed.is_success else "offered as a snapshot"] += 1
        found["pauses"] += last

        for number, snapshot in snapshots.acknowledged:
            assert count_in(create(snapshot)) == number
        found["snapshots"] += number
        by_name = node.api.post("/v2/sandboxes", json={"templateID": "step"})
        if by_name.is_success:
            assert count_in(Sandbox.connect(by_name.json()["sandboxID"])) in (number, number + 1)
        else:
            assert "lost" in error_of(by_name, by_name.status_code)
        for listed in node.get("/v2/sandboxes"):
            node.api.delete(f"/sandboxes/{listed['sandboxID']}")
    print(f"{CUTS} power cuts:", dict(found))
