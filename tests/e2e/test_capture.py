"""A capture costs what changed, on disk and in the host's memory."""

import hashlib

import pytest
from e2e import DATA, MIB, ask, serve


def stored_bytes(node):
    return sum(map(int, node.shell(f"stat -c %s {DATA}/store/layers/*").split()))


def capture(node, sandbox):
    return node.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", 201)


@pytest.mark.parametrize("memory_mb", [256, pytest.param(4096, marks=pytest.mark.full)])
def test_a_capture_after_16_mib_of_writes_stores_about_16_mib(node, create, memory_mb):
    sandbox = create(memory_mb=memory_mb)
    total_kib = int(sandbox.files.read("/proc/meminfo").split()[1])
    assert 0.7 * memory_mb < total_kib / 1024 <= memory_mb
    serve(sandbox, "subject.py")
    ask(node, sandbox, "allocate", 16)
    parent = capture(node, sandbox)

    for change in [("stamp", 1, 7), ("write_file", 16)]:
        before = stored_bytes(node)
        ask(node, sandbox, *change)
        snapshot = capture(node, sandbox)
        print(f"{change[0]}: {snapshot['ownBytes'] / MIB:.1f} MiB")
        # The rest is what the kernel and the daemon touched meanwhile.
        assert 16 * MIB <= snapshot["ownBytes"] < 22 * MIB
        assert 16 * MIB <= stored_bytes(node) - before < 23 * MIB
        assert snapshot["parentID"] == parent["snapshotID"]
        assert snapshot["sharedBytes"] == parent["ownBytes"] + parent["sharedBytes"]
        parent = snapshot


def mapped_bytes(node):
    """What all VMMs map, and the host's memory that this takes, which counts a shared page once."""
    rollups = " ".join(f"/proc/{pid}/smaps_rollup" for pid in node.python("inventory.py", DATA)["vmms"])
    lines = [line.split() for line in node.shell(f"cat {rollups}").splitlines()]
    return [sum(int(line[1]) * 1024 for line in lines if line[0] == field) for field in ["Rss:", "Pss:"]]


@pytest.mark.parametrize(
    "backing",
    ["ublk", pytest.param("files", marks=[pytest.mark.profile("files"), pytest.mark.full])],
    indirect=True,
)
def test_two_snapshots_hold_their_parents_pages_once(node, backing, create, subject):
    ask(node, subject, "allocate", 64)
    ask(node, subject, "stamp", 1, 7)
    expected, parent = ask(node, subject, "stamps"), capture(node, subject)["snapshotID"]
    subject.kill()
    snapshots = []
    for value in [1, 2]:
        sandbox = create(parent)
        ask(node, sandbox, "write", "memory", 0, value)
        snapshots.append(capture(node, sandbox)["snapshotID"])
        sandbox.kill()

    first, second = map(create, snapshots)
    assert ask(node, first, "stamps") == expected
    mapped_before, held_before = mapped_bytes(node)
    assert ask(node, second, "stamps") == expected
    mapped, held = mapped_bytes(node)
    print(f"{(mapped - mapped_before) / MIB:.1f} MiB more mapped, {(held - held_before) / MIB:.1f} more held")
    assert mapped - mapped_before > 56 * MIB and held - held_before < 12 * MIB


@pytest.mark.full
def test_a_capture_of_65536_scattered_pages_restores(node, backing, create, subject):
    ask(node, subject, "allocate", 512)
    capture(node, subject)
    ask(node, subject, "stamp", 2, 9)
    snapshot = capture(node, subject)
    assert 256 * MIB <= snapshot["ownBytes"] < 300 * MIB
    subject.kill()
    assert (
        ask(node, create(snapshot["snapshotID"]), "stamps") == hashlib.sha256(b"\x09\0" * 65536).hexdigest()
    )
