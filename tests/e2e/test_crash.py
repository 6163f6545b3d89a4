"""The server, a VMM or the storage process is killed, at chosen steps and at random."""

import contextlib
import itertools
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, Volume
from e2e import DATA, FAILPOINTS, FIXTURE_PREFIX, TIMEOUT, ask, error_of, eventually, fork, run
from leaks import at_rest, held
from test_network import OTHER, PUBLIC, fetch, world  # noqa: F401

CAPTURE = ["capture.journaled", "capture.frozen", "capture.sealed"]
START = ["start.running", "start.adoptable"]
STEPS = {
    "pause": [*CAPTURE, "capture.done", "pause.saved"],
    "snapshots": [*CAPTURE, "capture.done", "snapshot.saved"],
    "fork": [*CAPTURE, "fork.captured", *START],
    "connect": START,
    "checkpoints": [*CAPTURE, "checkpoint.saved"],
    "rewind": START,
    "rewind in place": ["rewind.journaled", "rewind.running"],
}
# Commands for the host of this test's own emulated node.
KILL = {
    "server": f"kill -KILL $(<{DATA}/server.pid)",
    "storage": f"for child in $(cat /proc/$(<{DATA}/server.pid)/task/*/children); do "
    "if grep -qsx aenv-storage /proc/$child/comm; then kill -KILL $child; hit=1; fi; done; test $hit",
    "vmm": f"for journal in $(find {DATA}/vmms -type f -size +0 -printf '%f '); do "
    "kill -KILL ${journal%.*} || :; done",
}
VALUES = itertools.cycle(range(1, 256))


def until_serving(node):
    def is_serving():
        with contextlib.suppress(httpx.TransportError):
            return node.api.get("/health").is_success

    eventually(is_serving)


def change(node, sandbox):
    value = next(VALUES)
    for place in ["memory", "disk"]:
        ask(node, sandbox, "write", place, value % 8, value)
    return ask(node, sandbox, "read")


def connect(sandbox_id):
    return Sandbox.connect(sandbox_id, timeout=3600, request_timeout=TIMEOUT)


def listed(node):
    return [sandbox["sandboxID"] for sandbox in node.get("/v2/sandboxes")]


def test_sandboxes_run_on_through_the_deaths_of_the_server_and_the_storage_process(node, create, template):
    volume = Volume.create("work")
    sandbox = create(template("subject.py"), volume_mounts={"/mnt": volume}, metadata={"run": "7"})
    (child,) = fork(sandbox, 1)
    sandbox.set_timeout(5000)
    sandbox.files.write("/mnt/note", "unsaved")
    state, before = change(node, sandbox), node.get(f"/sandboxes/{sandbox.sandbox_id}")
    child.set_timeout(2)

    node.restart_server()
    after = node.get(f"/sandboxes/{sandbox.sandbox_id}")
    assert after | {"ownBytes": 0, "sharedBytes": 0} == before | {"ownBytes": 0, "sharedBytes": 0}
    assert "adopted" in node.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").text
    eventually(lambda: listed(node) == [sandbox.sandbox_id])
    error_of(node.api.delete("/volumes/work"), 409)
    node.shell(KILL["storage"])
    assert ask(node, sandbox, "read") == state

    (child,) = fork(sandbox, 1)
    assert ask(node, child, "read") == state
    sandbox.kill()
    assert volume.read_file("/note") == "unsaved"


@pytest.mark.full
def test_an_adopted_sandbox_keeps_its_network_its_policy_and_its_jail(node, world, create):  # noqa: F811
    sandbox, by_name = create(), create(network={"allow_out": ["a.test"], "deny_out": ["0.0.0.0/0"]})
    node.api.put(f"/sandboxes/{sandbox.sandbox_id}/network", json={"denyOut": [OTHER]}).raise_for_status()
    # A connection and a process that are there all through.
    script = f"exec 3<>/dev/tcp/{PUBLIC}/80; touch open; until [ -e go ]; do sleep 1; done; "
    script += "echo GET >&3; head -n 1 <&3 >answer; touch done"
    sandbox.commands.run(script, background=True, timeout=0).disconnect()
    eventually(lambda: sandbox.files.exists("open"))
    jails = {
        pid: (vmm["cgroup"], vmm["members"]) for pid, vmm in node.python("confinement.py")["vmms"].items()
    }

    for _ in range(2):
        node.restart_server()
    assert {
        pid: (vmm["cgroup"], vmm["members"]) for pid, vmm in node.python("confinement.py")["vmms"].items()
    } == jails
    assert run(sandbox, "touch go; until [ -e done ]; do sleep 1; done; cat answer").startswith(
        "HTTP/1.1 200"
    )
    assert fetch(sandbox, "a.test", OTHER) == fetch(by_name, "a.test", OTHER) == [PUBLIC, None]
    node.api.put(f"/sandboxes/{sandbox.sandbox_id}/network", json={"denyOut": [PUBLIC]}).raise_for_status()
    assert fetch(sandbox, PUBLIC, OTHER) == [None, OTHER]


@pytest.mark.full
def test_guests_work_while_no_server_can_start_and_down_still_pauses_them(node, profiles, subject):
    state = change(node, subject)
    ask(node, subject, "churn", 1)
    journal = f"$(grep -l {subject.sandbox_id} {DATA}/vmms/*.books)"
    node.shell(f"cp {journal} /tmp/journal; printf '\\n{{\"version\":2}}' >>{journal}")
    refused = node.aenv("restart", check=False)
    assert refused.returncode == 1 and "a newer release started this guest" in refused.stderr
    # Every page that the guests map must come from the storage process again.
    node.shell("echo 1G >$(ls -d /sys/fs/cgroup/aenv-*)/memory.reclaim || :; sleep 10")
    # Cut short in one step: a server that found the journal empty would end the guest.
    node.shell(f"truncate -r /tmp/journal {journal}")
    until_serving(node)
    assert ask(node, subject, "calm", 1) == [] and ask(node, subject, "read") == state

    node.shell(KILL["server"])
    node.stop()
    node.use(profiles["ublk"])
    assert node.get(f"/sandboxes/{subject.sandbox_id}")["state"] == "paused"
    assert ask(node, connect(subject.sandbox_id), "read") == state


@pytest.mark.full
def test_an_error_that_passes_costs_no_guest_its_adoption(node, subject):
    state = change(node, subject)
    journal = f"{DATA}/vmms/{node.vmm_of(subject)}.books"
    # A link to itself cannot be opened.
    node.shell(f"ln {journal} {DATA}/aside; rm {journal}; ln -s {journal} {journal}")
    try:
        refused = node.aenv("restart", check=False)
    finally:
        node.shell(f"mv -T {DATA}/aside {journal}")
    assert refused.returncode == 1 and "all guests are left running" in refused.stderr
    until_serving(node)
    assert ask(node, subject, "read") == state


def assert_back_to(node, before):
    """A new server maps a template's memory only when it is next used, and on other devices."""

    def lasting(found):
        return found["processes"], found["cgroups"], [f for f in found["files"] if "/devices/" not in f]

    eventually(
        lambda: held(node),
        lambda now: lasting(now) == lasting(before) and len(now["devices"]) <= len(before["devices"]),
    )


def request(node, sandbox, operation, **body):
    """The answer, or None if the server died first."""
    fields = {"fork": {"timeout": 3600}, "connect": {"timeout": 3600}, "rewind": {"timeout": 3600} | body}
    with contextlib.suppress(httpx.TransportError):
        return node.api.post(f"/sandboxes/{sandbox.sandbox_id}/{operation}", json=fields.get(operation, {}))


def assert_whole(node, create, sandbox, states, answer, victim, paused=()):
    """Checks what came of an operation that was interrupted, and deletes all but `sandbox`.

    `paused` are the states in which it may have been paused before.
    """
    until_serving(node)
    acknowledged = answer is not None and answer.is_success
    assert acknowledged or victim != "storage", answer.text
    results = answer.json() if acknowledged and answer.content else {}
    if isinstance(results, list) and victim != "vmm":
        assert {child["sandbox"]["sandboxID"] for child in results} <= set(listed(node))
    snapshots = [found["snapshotID"] for found in node.get("/snapshots", sandboxID=sandbox.sandbox_id)]
    assert "snapshotID" not in results or "step" in results or results["snapshotID"] in snapshots
    if victim == "vmm":
        # Those whose VMM was killed are reported so; no other is touched.
        def running():
            return len(node.get("/sandboxes"))

        eventually(lambda: running() == int(node.shell(f"find {DATA}/vmms -type f -size +0 | wc -l")))
        if sandbox.sandbox_id not in listed(node):
            assert not acknowledged or answer.status_code != 204
            assert "died" in error_of(node.api.get(f"/sandboxes/{sandbox.sandbox_id}"), 404)
    else:
        assert sandbox.sandbox_id in listed(node)

    for snapshot in snapshots:
        restored = create(snapshot)
        if snapshot == sandbox.sandbox_id and paused:
            assert sandbox.sandbox_id not in listed(node) and ask(node, restored, "read") in paused
            restored.kill()
        Sandbox.delete_snapshot(snapshot)
    for found in map(connect, listed(node)):
        state = ask(node, found, "read")
        assert state in states
        if found.sandbox_id != sandbox.sandbox_id:
            found.kill()
            continue
        # Only a capture shows whether the server knows the layers that the guest is on.
        found.pause()
        assert ask(node, found.connect(timeout=3600), "read") == state
    return sandbox.sandbox_id in listed(node)


@pytest.mark.full
@pytest.mark.parametrize("victim", KILL)
@pytest.mark.parametrize("operation", STEPS)
def test_a_death_at_any_step_loses_nothing_else(node, create, template, operation, victim):
    origin = template("subject.py")
    with create(origin) as pristine:
        at_origin, target = ask(node, pristine, "read"), origin
        # That of another sandbox is not reached in place.
        if operation == "rewind":
            target = pristine.create_snapshot(name=f"{FIXTURE_PREFIX}other-{victim}").snapshot_id
            # The node keeps the memory of what it has started mapped.
            create(target).kill()
    before, sandbox = at_rest(node), None
    for step in STEPS[operation]:
        print("at", step)
        if sandbox and operation == "rewind":
            sandbox.kill()
            sandbox = None
        sandbox = sandbox or create(origin)
        states = [change(node, sandbox)] + [at_origin] * (operation == "rewind")
        if operation == "rewind in place":
            states = [at_origin]
        if operation == "connect":
            sandbox.pause()
        node.shell(f"mkdir -p {FAILPOINTS}; echo hold >{FAILPOINTS}/{step}")
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(request, node, sandbox, operation.split()[0], snapshotID=target)
            mark = f"{FAILPOINTS}/{step}.held"
            wait = f"timeout {TIMEOUT} sh -c 'until [ -e {mark} ]; do sleep .1; done'"
            node.shell(f"{wait}; {KILL[victim]}; rm {mark}")
        if not assert_whole(node, create, sandbox, states, answer.result(), victim):
            assert operation != "rewind in place"
            sandbox = None
    node.clear()
    assert_back_to(node, before)


@pytest.mark.full
def test_deaths_at_random_lose_nothing_else(node, create, template):
    seed = random.randrange(1 << 32)
    print("seed", seed)
    choices, origin = random.Random(seed), template("subject.py")
    create(origin).kill()
    before, sandbox, paused = at_rest(node), None, []
    for victim in ["server", "server", "storage", "vmm"] * 3:
        sandbox = sandbox or create(origin)
        state, operation = change(node, sandbox), choices.choice(["pause", "snapshots", "fork"])
        print(victim, "during", operation)
        with ThreadPoolExecutor() as pool:
            killing = pool.submit(node.shell, f"sleep {choices.uniform(0.2, 0.7):.3f}; {KILL[victim]}")
            time.sleep(0.4)
            answer = request(node, sandbox, operation)
        killing.result()
        if operation == "pause":
            # One that was answered is the latest.
            paused = [state] if answer is not None and answer.is_success else [*paused, state]
        # The check itself pauses a sandbox that is still there.
        is_there = assert_whole(node, create, sandbox, [state], answer, victim, paused)
        sandbox, paused = (sandbox, [state]) if is_there else (None, [])
    node.clear()
    assert_back_to(node, before)


@pytest.mark.full
def test_on_a_full_disk_writes_wait_new_work_is_refused_and_pause_and_kill_work(node, create, template):
    volume = Volume.create("work")
    writer, paused = create(volume_mounts={"/mnt": volume}), create(template("subject.py"))
    state = change(node, paused)

    @contextlib.contextmanager
    def full():
        at_most = f"$(($(df --output=avail -B1 {DATA} | tail -1)))"
        node.shell(
            f"sync; fallocate -l {at_most} {DATA}/filler || :; cat /dev/zero >>{DATA}/filler 2>&- || :"
        )
        try:
            yield
        finally:
            node.shell(f"rm {DATA}/filler; sync")

    write = "for f in ~/noise /mnt/noise; do head -c 8M /dev/urandom | dd of=$f conv=fsync status=none; done"
    with full():
        assert "nearly full" in error_of(node.api.get("/health"), 503)
        creating = node.api.post("/v2/sandboxes", json={"templateID": "base"})
        for refused in [creating, *(request(node, paused, op) for op in ["snapshots", "fork"])]:
            assert "nearly full" in error_of(refused, 503)
        writing = writer.commands.run(f"set -e; {write}; touch /dev/shm/done", background=True, timeout=0)
        time.sleep(16)
        assert not writer.files.exists("/dev/shm/done")
    assert writing.wait().exit_code == 0
    until_serving(node)
    assert not re.search("I/O error|EXT4-fs error|[Aa]bort", run(writer, "dmesg", user="root"))

    writer.files.write("/mnt/note", "kept")
    with full():
        paused.set_timeout(3000)
        node.restart_server()
        assert ask(node, paused, "read") == state
        assert paused.pause() and writer.kill()
    until_serving(node)
    assert ask(node, connect(paused.sandbox_id), "read") == state
    assert volume.read_file("/note") == "kept" and volume.get_info("/noise").size == 8 << 20
