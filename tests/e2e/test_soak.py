"""Long runs with Linux guests, after which the node holds what it held before. `make soak` runs them."""

import asyncio
import collections
import contextlib
import time

import httpx
import pytest
from e2b import Sandbox
from e2e import DATA, TIMEOUT, ask, error_of, eventually, run
from history import ROUND, History
from leaks import assert_back_to, at_rest

pytestmark = [pytest.mark.full, pytest.mark.soak, pytest.mark.timeout(4 * 3600)]

OPERATIONS, CREATES = 1000, 500
# The node remembers how sandboxes ended, its allocator keeps some memory, and directories do not shrink.
SPARE = {"threads": 0, "memory_kib": 8 << 10, "disk_kib": 1 << 10}


class CalmHistory(History):
    """Busy disks would take an emulated node most of a day."""

    def busy(self):
        return self.pick()

    def settle(self, sandbox, rounds):
        pass

    def snapshot(self):
        super().snapshot()
        if len(self.snapshots) > 8:
            snapshot, _ = self.snapshots.pop(self.random.randrange(8))
            assert Sandbox.delete_snapshot(snapshot)


def usage(node):
    return node.python("inventory.py", DATA)["usage"]


@contextlib.contextmanager
def leaving_nothing(node):
    node.clear()
    # Idle threads end after ten seconds.
    time.sleep(15)
    held, before, began = at_rest(node), usage(node), time.monotonic()
    yield
    print(f"\n{time.monotonic() - began:.0f} s, from {before}")
    node.clear()
    assert_back_to(node, held)
    after = eventually(lambda: usage(node), lambda now: all(now[k] <= before[k] + SPARE[k] for k in SPARE))
    print(f"to {after}, with {sum(held['descriptors'].values())} descriptors, {len(held['devices'])} devices")


def test_a_thousand_lifecycle_operations_lose_and_leak_nothing(node, create, template):
    def play(rounds):
        CalmHistory(node, create, create(template("subject.py"))).play(rounds)

    # Whatever is made on first use is there from now on.
    play(rounds=2)
    with leaving_nothing(node):
        play(rounds=-(-OPERATIONS // sum(operation != "write" for operation in ROUND)))


def test_each_of_500_creates_at_once_succeeds_or_is_told_to_wait(node, create, template):
    body = {"templateID": template("subject.py"), "timeout": 3600}

    async def burst(count):
        options = {"headers": node.api.headers, "limits": httpx.Limits(), "timeout": 3 * TIMEOUT}
        async with httpx.AsyncClient(base_url=node.url, **options) as api:
            return await asyncio.gather(*[api.post("/v2/sandboxes", json=body) for _ in range(count)])

    asyncio.run(burst(4))
    with leaving_nothing(node):
        answers = asyncio.run(burst(CREATES))
        statuses = collections.Counter(answer.status_code for answer in answers)
        print(statuses)
        assert statuses[201] > 0
        for answer in answers:
            if answer.status_code != 201:
                assert "maximum number of concurrent" in error_of(answer, 429)
                continue
            sandbox = Sandbox.connect(answer.json()["sandboxID"], timeout=3600)
            assert ask(node, sandbox, "read") == {"memory": [0] * 8, "disk": [0] * 8}
            assert sandbox.kill()
        assert run(create(), "echo alive") == "alive\n"
