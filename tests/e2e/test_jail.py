"""The jail, as the node's host sees it, and sandboxes that try to starve their neighbours."""

import pytest
from e2e import DATA, PATIENCE, error_of, eventually, run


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
        for name, writable in vmm["files"]:
            assert not name.startswith(DATA) or "/layers/" in name or "/pending/" in name
            assert not writable or not ("/layers/" in name or name.startswith("/dev/ublk"))
        uids.append(int(uid))
        namespaces += vmm["namespaces"]
        layers.append({name for name, _ in vmm["files"] if name.startswith(DATA)})

    assert 0 not in uids and len(set(uids)) == 2
    assert len(set(namespaces)) == len(namespaces)
    assert len(layers[0] & layers[1]) == 1, "they share the template's disk, and nothing else"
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


FORK_BOMB = """import os, signal
try:
    while os.fork():
        pass
except OSError:
    print("exhausted", flush=True)
signal.pause()
"""
MEMORY_HOG = """import subprocess
hog = "kept = []\\nwhile True: kept.append(b'x' * (8 << 20))"
while subprocess.run(["python3", "-c", hog]).returncode == -9:
    print("exhausted", flush=True)
"""
DISK_FILLER = """import itertools, os, shutil
with open("filler", "wb", buffering=0) as file:
    os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(".").free - (64 << 20))
    file.seek(0, os.SEEK_END)
    try:
        for _ in itertools.count():
            file.write(b"x" * (1 << 20))
    except OSError:
        os.fsync(file.fileno())
        print("exhausted", flush=True)
"""


@pytest.mark.parametrize("program", [FORK_BOMB, MEMORY_HOG, DISK_FILLER], ids=["fork", "memory", "disk"])
def test_a_greedy_guest_leaves_its_daemon_and_its_neighbour_answering(create, program):
    greedy, neighbour = create(), create()
    greedy.files.write("greedy.py", program)
    process = greedy.commands.run("exec python3 greedy.py", background=True, timeout=0)
    assert any("exhausted" in (stdout or "") for stdout, _, _ in process)

    assert greedy.files.read("greedy.py", request_timeout=PATIENCE) == program
    assert run(neighbour, "echo written >file; sync file; cat file") == "written\n"
    assert greedy.kill()


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.full)])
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
