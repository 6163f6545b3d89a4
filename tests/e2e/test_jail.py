"""The jail, as the node's host sees it, and sandboxes that try to starve their neighbours."""

import re

import pytest
from e2b import Sandbox
from e2e import DATA, TIMEOUT, error_of, eventually, run


def vmms(node):
    return node.python("confinement.py")["vmms"]


def test_each_vmm_is_confined_alone(node, create):
    first, second = create(), create()
    first.files.write("secret", "mine")
    first.create_snapshot()
    seen = node.python("confinement.py")
    assert len(seen["vmms"]) == 2

    uids, namespaces, layers = [], list(seen["host"]), []
    for pid, vmm in seen["vmms"].items():
        uid = vmm["threads"][pid]["Uid"][0]
        assert vmm["threads"][pid]["NSpid"] == [pid, "1"]
        for thread in vmm["threads"].values():
            assert set(thread["Uid"] + thread["Gid"]) == {uid} and thread["Groups"] == []
            assert {int(thread[f"Cap{kind}"][0], 16) for kind in ["Inh", "Prm", "Eff", "Bnd", "Amb"]} == {0}
            assert (thread["NoNewPrivs"], thread["Seccomp"]) == (["1"], ["2"])
        assert (vmm["root"], vmm["interfaces"], vmm["environment"]) == ([], ["lo"], "")
        assert len(vmm["mounts"]) == 1 and " / tmpfs ro," in vmm["mounts"][0]
        assert vmm["members"] == [pid] and all(limit[0].isdigit() for limit in vmm["cgroup"].values())
        # Of the store it can write its own upper layer alone. It reads lower ones, and their checksums.
        stored = {name for name, _ in vmm["files"] if name.startswith((DATA, "/dev/ublk"))}
        assert stored and all(name.startswith(f"{DATA}/store/") for name in stored)
        (upper,) = {name for name, writable in vmm["files"] if writable and name in stored}
        assert "/pending/" in upper and node.shell(f"stat -c %h {upper}") == "1\n", "it is not sealed"
        assert "unlimited" not in node.shell(f"grep 'file size' /proc/{pid}/limits")
        uids.append(int(uid))
        namespaces += vmm["namespaces"]
        assert all(name.endswith((".lsmt", ".sums")) for name in stored if "/layers/" in name)
        layers.append({name for name in stored if "/layers/" not in name})

    assert 0 not in uids and len(set(uids)) == 2
    assert len(set(namespaces)) == len(namespaces)
    assert not layers[0] & layers[1]
    assert run(second, "echo alive") == "alive\n"


@pytest.mark.parametrize("name", ["aenv-vmm", "vcpu0", "devices"])
def test_a_forbidden_system_call_ends_that_vmm_alone(node, create, name):
    victim = create()
    (vmm,) = vmms(node).values()
    neighbour = create()
    thread = min(int(id) for id, thread in vmm["threads"].items() if thread["Name"] == [name])
    node.python("misbehave.py", str(thread))

    gone = eventually(lambda: node.api.get(f"/sandboxes/{victim.sandbox_id}"), lambda got: got.is_error)
    assert "forbidden system call" in error_of(gone, 404)
    assert run(neighbour, "echo alive") == "alive\n" and len(vmms(node)) == 1


FORK_BOMB = "while :; do sleep 1000 & done"
MEMORY_HOG = "while :; do tail /dev/zero; done"
# Most of the disk is only allocated, which spares an emulated node from writing gigabytes.
DISK_FILLER = (
    "fallocate -l $(($(df --output=avail -B1 . | tail -1) - (32 << 20))) reserved;"
    "cat /dev/zero >filler; sync filler; echo max 1 >/dev/shm/full"
)
COMMANDS = "/sys/fs/cgroup/commands"


@pytest.mark.parametrize(
    ("command", "counters"),
    [
        (FORK_BOMB, [f"{COMMANDS}/pids.events", f"{COMMANDS}/memory.events"]),
        (MEMORY_HOG, [f"{COMMANDS}/memory.events"]),
        (DISK_FILLER, ["/dev/shm/full"]),
    ],
    ids=["fork", "memory", "disk"],
)
def test_a_greedy_guest_leaves_its_daemon_and_its_neighbour_answering(node, sandbox, command, counters):
    def has_hit_a_limit():
        events = "".join(greedy.files.read(path, request_timeout=TIMEOUT) for path in counters)
        return re.search(r"^max [1-9]", events, re.MULTILINE)

    # Small, so that it is soon exhausted.
    small = node.post("/v2/sandboxes", 201, templateID="base", timeout=3600, memoryMB=192)
    greedy = Sandbox.connect(small["sandboxID"])
    greedy.files.write("/dev/shm/full", "")
    greedy.commands.run(command, background=True, timeout=0).disconnect()
    eventually(has_hit_a_limit)

    assert run(sandbox, "echo written >file; sync file; cat file") == "written\n"
    assert has_hit_a_limit() and greedy.kill()


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.full)])
def test_creates_and_kills_leave_no_namespace_tap_rule_or_cgroup(node, create, count):
    def held():
        # A sandbox's tap and rules are in its namespace, whose link shows for as long as it exists.
        return node.shell(
            "ip -oneline link | wc -l; ip route | wc -l; nft list ruleset\n"
            "find /sys/fs/cgroup -type d | wc -l\n"
            "readlink /proc/[0-9]*/ns/{mnt,net,pid,ipc,uts} | sort -u | wc -l"
        )

    def settled():
        return len({held() for _ in range(3)}) == 1

    eventually(settled)
    before = held()
    sandboxes = [create()]
    assert held() != before
    for _ in range(count - 1):
        sandboxes.append(create(allow_internet_access=len(sandboxes) % 2 == 0))
        assert sandboxes[-2].kill()
    assert sandboxes[-1].kill()
    eventually(held, lambda now: now == before)
