"""A checkpoint after every command, and rewinds that keep their VMM."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from command_line import Cli
from e2b import CommandExitException, Sandbox, Volume
from e2e import DATA, TIMEOUT, ask, error_of, eventually, fork, run
from leaks import assert_back_to, at_rest


def recording(node, template="base", keep=100, **fields):
    policy = {"after": "command", "keep": keep}
    created = node.post("/v2/sandboxes", 201, templateID=template, timeout=3600, checkpoints=policy, **fields)
    return Sandbox.connect(created["sandboxID"], timeout=3600, request_timeout=TIMEOUT)


def checkpoints(node, sandbox):
    return node.get(f"/sandboxes/{sandbox.sandbox_id}/checkpoints")


def rewind(node, sandbox, checkpoint, **fields):
    node.post(f"/sandboxes/{sandbox.sandbox_id}/rewind", 200, snapshotID=checkpoint["snapshotID"], **fields)


def test_each_step_gets_one_that_holds_nothing_later(node, create):
    create().kill()
    before, sandbox = at_rest(node), recording(node)
    vmm = node.vmm_of(sandbox)
    run(sandbox, "echo 1 | tee note >/dev/shm/note")
    sandbox.files.write("note", "2\n")
    with pytest.raises(CommandExitException):
        run(sandbox, "echo 3 >note; exit 3")
    sandbox.files.remove("note")
    assert not sandbox.files.exists("note")
    taken = checkpoints(node, sandbox)
    assert [(each["step"], each["command"], each["exitCode"]) for each in taken] == [
        (1, "echo 1 | tee note >/dev/shm/note", 0),
        (2, "write note", None),
        (3, "echo 3 >note; exit 3", 3),
        (4, "remove note", None),
    ]
    assert all(each["ownBytes"] > 0 and each["sharedBytes"] > 0 for each in taken)
    for step in [2, 1, 3, 1]:
        rewind(node, sandbox, taken[step - 1])
        assert (sandbox.files.read("note"), sandbox.files.read("/dev/shm/note")) == (f"{step}\n", "1\n")
    assert node.vmm_of(sandbox) == vmm

    asked = node.post(f"/sandboxes/{sandbox.sandbox_id}/checkpoints", 201)
    assert (asked["step"], asked["command"], asked["parentID"]) == (5, None, taken[0]["snapshotID"])
    started = create(taken[2]["snapshotID"])
    assert started.files.read("note") == "3\n" and checkpoints(node, started) == []
    tree = {item["id"]: (item["kind"], item["parentID"]) for item in node.get("/lineage")}
    assert tree[taken[2]["snapshotID"]] == ("checkpoint", taken[1]["snapshotID"])
    assert tree[started.sandbox_id] == ("sandbox", taken[2]["snapshotID"])
    assert node.get("/snapshots", sandboxID=sandbox.sandbox_id) == []

    sandbox.kill()
    assert [item["id"] for item in node.get("/lineage") if item["kind"] == "checkpoint"] == [
        taken[2]["snapshotID"]
    ]
    started.kill()
    assert_back_to(node, before)


def test_the_policy_changes_forks_inherit_it_and_a_promoted_one_stays(node, create, tmp_path):
    aenv = Cli(tmp_path, **node.variables())
    sandbox = Sandbox.connect(aenv.text("start", "base", "--detach", "--checkpoints", "2"), timeout=3600)
    name, path = sandbox.sandbox_id, f"/sandboxes/{sandbox.sandbox_id}"
    sandbox.files.write("note", "1")
    promoted = aenv.text("checkpoint", "promote", name, "1", "--name", "first")
    for value in "234":
        sandbox.files.write("note", value)
    assert [(each["step"], each["promoted"]) for each in aenv.json("checkpoint", "list", name)] == [
        (1, True),
        (3, False),
        (4, False),
    ]
    assert "write note" in aenv.text("checkpoint", "list", name, "--output", "table")
    assert "no step 2" in aenv.error("rewind", name, "--step", "2")
    aenv("rewind", name, "--step", "3")
    assert sandbox.files.read("note") == "3"

    (child,) = fork(sandbox, 1)
    aenv("checkpoint", "set", name, "--after", "request")
    for each in [sandbox, child]:
        each.files.write("note", "5")
    assert [each["step"] for each in checkpoints(node, child)] == [1]
    assert aenv.text("checkpoint", "create", name) == "5"
    assert node.get(path)["checkpoints"] == {"after": "request", "keep": 2}
    for wrong, cause in [({"keep": 0}, "keep"), ({"after": "comand"}, "comand"), ({"kep": 1}, "keep")]:
        assert cause in error_of(node.api.patch(f"{path}/checkpoints", json=wrong), 400)
    error_of(node.api.post("/snapshots/base/promote", json={}), 409)
    sandbox.kill()
    assert (
        node.get("/snapshots/first")["snapshotID"] == promoted and create("first").files.read("note") == "1"
    )


def test_overlapping_commands_each_get_their_own_and_all_outlast_a_restart_and_a_pause(node):
    sandbox = recording(node)
    waiting = "touch began; until [ -e go ]; do sleep 1; done; echo slow >>log"
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(run, sandbox, waiting)
        eventually(lambda: sandbox.files.exists("began"))
        run(sandbox, "echo quick >>log")
        sandbox.commands.run("touch go; exec sleep 999", background=True, timeout=0).disconnect()
        slow.result()
    taken = checkpoints(node, sandbox)
    assert [each["command"] for each in taken] == ["echo quick >>log", waiting]

    vmm = node.vmm_of(sandbox)
    node.restart_server()
    rewind(node, sandbox, taken[0])
    assert (sandbox.files.read("log"), node.vmm_of(sandbox)) == ("quick\n", vmm)
    assert [process.args[-1] for process in sandbox.commands.list()] == [waiting]
    node.restart_server()
    sandbox.pause()
    assert sandbox.connect(timeout=3600).files.read("log") == "quick\n"
    rewind(node, sandbox, taken[1])
    assert sandbox.files.read("log") == "quick\nslow\n" and checkpoints(node, sandbox) == taken


def test_a_rewind_in_place_leaves_a_volume_unless_it_is_asked_not_to(node):
    volume = Volume.create("results")
    sandbox = recording(node, volumeMounts=[{"name": "results", "path": "/mnt"}])
    vmm = node.vmm_of(sandbox)
    for value in "12":
        run(sandbox, f"echo {value} | tee ~/note >/mnt/note")
    first, _ = checkpoints(node, sandbox)
    for volumes, expected in [(False, "2\n"), (True, "1\n")]:
        rewind(node, sandbox, first, volumes=volumes)
        assert (sandbox.files.read("note"), sandbox.files.read("/mnt/note")) == ("1\n", expected)
    run(sandbox, "echo 3 >>/mnt/note; sync")
    node.shell(f"kill -KILL {vmm}")
    eventually(lambda: node.get("/v2/sandboxes") == [])
    assert volume.read_file("/note") == "1\n3\n"


@pytest.mark.full
def test_a_guest_whose_disk_and_memory_are_busy_comes_back_whole(node, backing, subject):
    path, vmm, states = f"/sandboxes/{subject.sandbox_id}", node.vmm_of(subject), []
    for value in range(1, 21):
        for place in ["memory", "disk"]:
            ask(node, subject, "write", place, value % 8, value)
        state = ask(node, subject, "read")
        ask(node, subject, "churn", 4)
        states.append((node.post(f"{path}/checkpoints", 201), state))
    for step in [19, 0, 18, 7, 7, 15]:
        rewind(node, subject, states[step][0])
        assert ask(node, subject, "calm", 16) == [] and ask(node, subject, "read") == states[step][1]
        ask(node, subject, "churn", 4)
    assert node.vmm_of(subject) == vmm and "I/O error" not in run(subject, "dmesg", user="root")


@pytest.fixture
def exact_memory(node):
    """Otherwise the kernel rounds each of the allocator's arenas up to 2 MiB, whenever it gets to them."""
    setting = "/sys/kernel/mm/transparent_hugepage/khugepaged/max_ptes_none"
    before = node.shell(f"cat {setting}; echo 0 >{setting}").strip()
    yield
    node.shell(f"echo {before} >{setting}")


def unowned_cache_kib(sandbox):
    """The guest's cached pages that belong to no file or disk any more."""
    lines = map(str.split, sandbox.files.read("/proc/meminfo").splitlines())
    kib = {line[0].rstrip(":"): int(line[1]) for line in lines}
    return kib["Active(file)"] + kib["Inactive(file)"] - (kib["Buffers"] + kib["Cached"] - kib["Shmem"])


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_a_thousand_steps_take_no_more_room_than_three_hundred(node, exact_memory):
    sandbox = recording(node)
    vmm = node.vmm_of(sandbox)

    def after(steps):
        for _ in range(steps):
            sandbox.files.write("note", os.urandom(64))
        assert len(checkpoints(node, sandbox)) == 100
        # The server gives back what it has freed every ten seconds.
        time.sleep(12)
        found = node.python("inventory.py", DATA)
        own = node.shell(f"ls /proc/{vmm}/fd | wc -l; awk '/^RssAnon/ {{ print $2 }}' /proc/{vmm}/status")
        return found["usage"] | {
            "store_kib": int(node.shell(f"du -sk {DATA}/store | cut -f1")),
            "files": len(found["held"]["files"]),
            "descriptors": sum(found["held"]["descriptors"].values()),
            **dict(zip(["vmm_descriptors", "vmm_memory_kib"], map(int, own.split()), strict=True)),
        }

    early, early_unowned = after(300), unowned_cache_kib(sandbox)
    late, late_unowned = after(700), unowned_cache_kib(sandbox)
    print(early, late, (early_unowned, late_unowned), sep="\n")
    # Linux lists pages in batches of 31. Discards of the journal that left 14 pages each would add 1,200 KiB.
    assert late_unowned - early_unowned < 300
    # A stack is a few layers deeper just before a compaction than just after.
    spare = {"vmm_descriptors": 32, "descriptors": 8, "threads": 8}
    assert [name for name in early if late[name] > 1.25 * early[name] + spare.get(name, 0)] == []
