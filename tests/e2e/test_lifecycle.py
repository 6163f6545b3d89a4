"""Lifetimes, lists, snapshots, rewind and the rest of the control plane."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException, SandboxQuery
from e2e import DATA, ask, error_of, eventually, fork, run

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def seconds(timestamp):
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()


def stages(response):
    return dict(re.findall(r"(\w+);dur=([\d.]+)", response.headers["Server-Timing"]))


def test_each_route_has_its_own_end_for_a_lifetime(node):
    paths = []
    for route, lifetime in [("/v2/sandboxes", 300), ("/sandboxes", 15)]:
        response = node.api.post(route, json={"templateID": "base"})
        assert {"template", "restore", "ready", "total"} <= set(stages(response))
        paths.append(f"/sandboxes/{response.headers['x-agentenv-sandbox-id']}")
        detail = node.get(paths[-1])
        assert seconds(detail["endAt"]) - seconds(detail["startedAt"]) == pytest.approx(lifetime)
        node.post(f"{paths[-1]}/timeout", 204, timeout=1)
    killed, paused = paths
    assert "timeout" in error_of(
        eventually(lambda: node.api.get(killed), lambda answer: answer.is_error), 404
    )
    detail = eventually(lambda: node.get(paused), lambda detail: detail["state"] == "paused")
    assert (detail["pauseMode"], detail["expiresAt"]) == ("full", None)

    assert (
        node.api.put(f"{paused}/paused-retention", json={"pausedRetentionSeconds": 3600}).status_code == 204
    )
    assert seconds(node.get(paused)["expiresAt"]) == pytest.approx(seconds(detail["endAt"]) + 3600)
    node.api.put(f"{paused}/paused-retention", json={"pausedRetentionSeconds": 1})
    assert "retention" in error_of(
        eventually(lambda: node.api.get(paused), lambda answer: answer.is_error), 404
    )


def test_only_timeout_shortens_a_lifetime(node, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    end = sandbox.get_info().end_at
    node.post(f"/v2{path}/connect", 200, timeout=10)
    node.post(f"{path}/refreshes", 204, duration=10)
    assert sandbox.get_info().end_at == end
    sandbox.set_timeout(1000)
    assert sandbox.get_info().end_at < end
    node.post(f"{path}/refreshes", 204, duration=3600)
    assert sandbox.get_info().end_at > end

    assert {"capture", "children"} <= set(stages(node.api.post(f"{path}/fork")))
    assert {"health", "capture", "save"} <= set(
        stages(node.api.post(f"{path}/pause", json={"requireHealthyGuest": True}))
    )
    error_of(node.api.post(f"{path}/pause"), 409)
    with pytest.raises(SandboxNotFoundException):
        sandbox.set_timeout(10)
    node.post(f"{path}/connect", 201, timeout=1000)
    assert sandbox.get_info().end_at < end


def test_lists_are_filtered_and_paged(node, create):
    first, second, third = (create(metadata={"run": "a&b c", "number": str(number)}) for number in range(3))
    second.pause()

    def listed(order=None, **query):
        pages = Sandbox.list(query=SandboxQuery(**query), limit=2, order=order)
        ids = []
        while pages.has_next:
            ids += [info.sandbox_id for info in pages.next_items()]
        return [next(s for s in [first, second, third] if s.sandbox_id == found) for found in ids]

    assert listed(metadata={"run": "a&b c"}) == [third, second, first]
    assert listed("asc", template="base") == [first, second, third]
    assert listed(metadata={"run": "a&b c", "number": "0"}) == [first]
    assert listed(started_after=second.get_info().started_at) == [third, second]
    assert listed(template="other") == listed(metadata={"run": "a"}) == []
    assert [info["sandboxID"] for info in node.get("/v2/sandboxes", state="paused")] == [second.sandbox_id]
    assert [info["sandboxID"] for info in node.get("/sandboxes")] == [third.sandbox_id, first.sandbox_id]
    for query in ["state=asleep", "limit=0", "nextToken=x", "order=up", "startedAfter=noon"]:
        assert query.partition("=")[0] in error_of(node.api.get(f"/v2/sandboxes?{query}"), 400)


def test_creates_with_one_idempotency_key_make_one_sandbox(node, create):
    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda _: create(idempotency_key="once").sandbox_id, range(4)))
    assert ids == {info["sandboxID"] for info in node.get("/v2/sandboxes")} and len(ids) == 1
    with pytest.raises(SandboxException, match="409"):
        create(idempotency_key="once", timeout=5)


def test_a_pause_of_the_disk_alone_keeps_unsynced_files_and_reboots_at_any_size(node, sandbox):
    boot = sandbox.files.read(BOOT_ID)
    sandbox.pause()
    connect = f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
    assert "reboot" in error_of(node.api.post(connect, json={"memoryMB": 384}), 400)
    assert sandbox.connect().files.read(BOOT_ID) == boot

    sandbox.files.write("unsynced", "kept")
    sandbox.pause(keep_memory=False)
    assert node.post(connect, 201, memoryMB=384)["memoryMB"] == 384
    assert sandbox.files.read(BOOT_ID) != boot and sandbox.files.read("unsynced") == "kept"
    assert 256 << 20 < sandbox.get_metrics()[-1].mem_total <= 384 << 20


@pytest.mark.full
def test_a_snapshot_at_another_size_keeps_its_unsynced_files_and_boots_once(node, create, sandbox):
    sandbox.files.write("unsynced", "kept")
    snapshot = sandbox.create_snapshot().snapshot_id
    first, second = create(snapshot, memory_mb=384), create(snapshot, memory_mb=384)
    assert first.files.read("unsynced") == "kept" and first.get_info().memory_mb == 384
    # A boot ID is drawn when it is first read, but PID 1's addresses are drawn at the boot.
    boots = [run(each, "grep vdso /proc/1/maps", user="root") for each in [first, second, sandbox]]
    assert boots[0] == boots[1] != boots[2]


def test_a_name_means_the_newest_snapshot_and_descendants_outlive_a_deletion(node, create):
    sandbox, taken = create(envs={"INHERITED": "yes", "REPLACED": "old"}), []
    for text in ["older", "newer"]:
        sandbox.files.write("version", text)
        taken.append(sandbox.create_snapshot(name="App"))
    assert [(info.snapshot_id, info.names) for info in Sandbox.list_snapshots(name="app").next_items()] == [
        (taken[1].snapshot_id, ["app:default"]),
        (taken[0].snapshot_id, []),
    ]
    assert node.get("/snapshots/app%3Adefault")["sandboxID"] == sandbox.sandbox_id
    older, newer = create(taken[0].snapshot_id), create("app", envs={"REPLACED": "new"})
    older.pause()
    sandbox.kill()
    assert Sandbox.delete_snapshot("app") and not Sandbox.delete_snapshot(taken[0].snapshot_id)
    assert older.connect().files.read("version") == "older"
    assert run(newer, "echo $(<version) $INHERITED $REPLACED") == "newer yes new\n"
    error_of(node.api.delete("/templates/base"), 409)
    error_of(node.api.post(f"/sandboxes/{newer.sandbox_id}/snapshots", json={"name": "base"}), 409)


def test_rewind_resets_a_sandbox_under_its_client(node, subject):
    path = f"/sandboxes/{subject.sandbox_id}"
    start, state, before = subject.create_snapshot().snapshot_id, ask(node, subject, "read"), node.get(path)
    randoms = set()
    for episode in [1, 2]:
        ask(node, subject, "write", "memory", 0, episode)
        ask(node, subject, "write", "disk", 0, episode)
        sleeper = subject.commands.run("touch litter; sleep 1000", background=True, timeout=0)
        rewound = node.post(f"{path}/rewind", 200, snapshotID=start)
        with pytest.raises(SandboxException, match="rewound"):
            sleeper.wait()
        assert (rewound["sandboxID"], rewound["envdAccessToken"]) == (
            before["sandboxID"],
            before["envdAccessToken"],
        )
        assert ask(node, subject, "read") == state and not subject.files.exists("litter")
        now, identity = time.time(), ask(node, subject, "identity")
        assert abs(identity["time"] - now) < 10
        randoms.add(identity["random"])
    assert len(randoms) == 2 and node.get(path)["endAt"] == before["endAt"]

    error_of(node.api.post(f"{path}/rewind", json={"snapshotID": "nothing"}), 404)
    subject.pause()
    node.post(f"{path}/rewind", 200, snapshotID="base")
    assert not subject.files.exists("slots")


def test_lineage_gives_each_its_parent_and_its_bytes(node, create, sandbox):
    snapshot = sandbox.create_snapshot(name="step").snapshot_id
    restored = create(snapshot)
    (child,) = fork(restored, 1)
    child.pause()
    tree = {item["id"]: item for item in node.get("/lineage")}
    line = [child.sandbox_id]
    while parent := tree[line[-1]]["parentID"]:
        line.append(parent)
    assert line == [
        child.sandbox_id,
        restored.sandbox_id,
        snapshot,
        node.get("/templates/aliases/base")["templateID"],
    ]
    assert [tree[id]["kind"] for id in line] == ["sandbox", "sandbox", "snapshot", "template"]
    for id, parent in zip(line, line[1:], strict=False):
        assert tree[id]["sharedBytes"] == tree[parent]["ownBytes"] + tree[parent]["sharedBytes"]
        assert 0 < tree[id]["ownBytes"] < tree[id]["sharedBytes"] / 10


def test_logs_tell_events_and_the_console_also_afterwards(node, sandbox):
    run(sandbox, "echo '<0>from the guest' >/dev/kmsg", user="root")
    path = f"/v2/sandboxes/{sandbox.sandbox_id}/logs"
    eventually(lambda: node.get(path, search="from the guest")["logs"])
    sandbox.pause()
    sandbox.kill()
    events = node.get(path, level="info")["logs"]
    assert [event["message"] for event in events] == [
        "created from base (1 vCPU, 1024 MiB)",
        "paused",
        "it was killed",
    ]
    cursor = int(seconds(events[1]["timestamp"]) * 1000) + 1
    (entry,) = node.get(path[3:], start=cursor)["logs"]
    assert json.loads(entry["line"]) == {"level": "info", "logger": "node", "message": "it was killed"}


def test_an_idle_sandbox_is_paused_until_it_is_needed(node):
    sandbox = Sandbox.connect(node.post("/v2/sandboxes", 201, templateID="base", idleTimeout=2)["sandboxID"])
    end = sandbox.get_info().end_at

    def pauses():
        return len(node.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs", search="paused while idle")["logs"])

    # Neither a silent command that is waited for, nor a busy one that is not, is idleness.
    sleeper = sandbox.commands.run("sleep 4", background=True, timeout=0)
    before = pauses()
    sleeper.wait()
    spinner = sandbox.commands.run("while :; do :; done", background=True, timeout=0)
    spinner.disconnect()
    time.sleep(5)
    assert pauses() == before

    sandbox.commands.kill(spinner.pid)
    sandbox.files.write("/dev/shm/mark", "kept")
    eventually(lambda: sandbox.get_info().state == "paused")
    assert sandbox.files.read("/dev/shm/mark") == "kept" and sandbox.get_info().end_at == end


def test_vmms_wait_ready_for_each_size_in_use(node, create):
    def waiting():
        return set(node.python("inventory.py", DATA)["idle_vmms"])

    create(memory_mb=256).kill()
    ready = eventually(waiting, lambda vmms: len(vmms) >= 4)
    create(), create(memory_mb=256)
    running = set(node.python("inventory.py", DATA)["vmms"]) - waiting()
    assert len(running) == 2 and running <= ready
