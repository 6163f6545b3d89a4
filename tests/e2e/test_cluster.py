"""A cluster looks like one node, and loses nothing that was stored, whatever dies or is cut off."""

import contextlib
import itertools
import random
import shutil
import subprocess
import threading
import time

import httpx
import pytest
from browser import console
from cluster import CAPACITY, HUB, KEY, Cluster
from e2b import RateLimitException, Sandbox, SandboxException, Template, Volume
from e2e import AENV, DATA, TIMEOUT, error_of, eventually, fork, routing, run, serve
from oci import Layout, Registry, like_alpine
from playwright.sync_api import expect
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from websockets.sync.client import connect as websocket

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def whole_cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as cleanup:
        yield Cluster(directory, cleanup)
    shutil.rmtree(directory)


@pytest.fixture
def cluster(whole_cluster, monkeypatch):
    """The SDKs and the CLI use the first gateway for the API, and the second for sandboxes' traffic."""
    first, second = whole_cluster.gateways
    for name, value in [
        ("API_URL", first.url),
        ("SANDBOX_URL", second.url),
        ("VOLUME_API_URL", second.url),
        ("API_KEY", KEY),
        ("DOMAIN", "localhost"),
    ]:
        monkeypatch.setenv(f"E2B_{name}", value)
    yield whole_cluster
    for log in whole_cluster.logs():
        print("\n".join(line for line in log.splitlines() if "DEBUG" not in line)[-6000:])
        assert "panicked at" not in log and KEY not in log
    whole_cluster.assert_no_sandbox_ran_twice_at_once()
    first.clear()


def create(template=None, **options):
    return Sandbox.create(template, timeout=3600, request_timeout=TIMEOUT, **options)


def aenv(*arguments):
    return subprocess.run([AENV, *arguments], capture_output=True, text=True)


def node_of(cluster, sandbox):
    return cluster.gateways[0].get(f"/sandboxes/{sandbox.sandbox_id}")["clientID"]


def store(cluster, sandbox):
    cluster.gateways[0].post(f"/sandboxes/{sandbox.sandbox_id}/pause?wait=stored", 204)


def start_process(sandbox):
    """Gives a command that succeeds only while that very process lives."""
    process = sandbox.commands.run("exec sleep 100000", background=True, timeout=0)
    process.disconnect()
    return f"grep -q 100000 /proc/{process.pid}/cmdline"


def test_a_fork_spills_a_full_cluster_says_so_and_a_drain_moves_everything(cluster):
    gateway, volume = cluster.gateways[1], Volume.create("work")
    parent = create(volume_mounts={"/mnt": volume}, metadata={"run": "7"})
    is_alive = start_process(parent)
    assert (
        run(
            parent,
            "echo -n unsaved >/mnt/note; grep -cw bmi2 /proc/cpuinfo; grep -cw adx /proc/cpuinfo || :",
        )
        == "1\n0\n"
    )
    home = node_of(cluster, parent)
    children = fork(parent, 2 * CAPACITY - 1)
    places = [node_of(cluster, child) for child in children]
    assert places.count(home) == CAPACITY - 1
    spilled = children[next(at for at, place in enumerate(places) if place != home)]
    assert (
        run(spilled, f"{is_alive} && echo $E2B_SANDBOX_ID $(cat /mnt/note)")
        == f"{spilled.sandbox_id} unsaved\n"
    )
    with pytest.raises(RateLimitException, match="maximum number of concurrent"):
        create()

    pages = Sandbox.list(limit=2, **gateway.options)
    listed = [item for _ in range(CAPACITY) for item in pages.next_items()]
    assert not pages.has_next and listed == sorted(listed, key=lambda item: item.started_at, reverse=True)
    assert {item.sandbox_id for item in listed} == {each.sandbox_id for each in [parent, *children]}

    refused = aenv("node", "drain", home)
    assert refused.returncode == 1 and f"{parent.sandbox_id} stays" in refused.stderr
    for child in children:
        child.kill()
    deadline = parent.get_info().end_at
    eventually(lambda: aenv("node", "drain", home).returncode == 0)
    assert node_of(cluster, parent) != home and parent.get_info().end_at == deadline
    run(parent, f"{is_alive} && echo ' and more' >>/mnt/note")
    assert volume.read_file("/note") == "unsaved and more\n"
    error_of(gateway.api.delete("/volumes/work"), 409)
    assert aenv("node", "undrain", home).returncode == 0
    assert cluster.assert_no_sandbox_ran_twice_at_once() == 1
    # Its old node has served the new one those parts of its layers that it is the primary for.
    assert cluster.nodes[home].shell(f"ls {DATA}/cache")


@pytest.mark.full
def test_a_list_does_without_a_silent_node_and_names_it(cluster):
    gateway, sandboxes = cluster.gateways[0], [create() for _ in range(CAPACITY + 1)]
    on_b = {sandbox.sandbox_id for sandbox in sandboxes if node_of(cluster, sandbox) == "b"}
    assert "X-Missing-Nodes" not in gateway.api.get("/v2/sandboxes").headers
    cluster.nodes["a"].cut_off()
    try:
        listing = gateway.api.get("/v2/sandboxes")
    finally:
        cluster.nodes["a"].reconnect()
    assert (listing.status_code, listing.headers["X-Missing-Nodes"]) == (200, "a")
    assert {sandbox["sandboxID"] for sandbox in listing.json()} == on_b != set()
    cluster.wait_for("a", "b")


@pytest.mark.full
def test_a_paused_sandbox_resumes_where_there_is_room_and_a_snapshot_starts_anywhere(cluster):
    gateway, sandbox = cluster.gateways[0], create()
    is_alive, home = start_process(sandbox), node_of(cluster, sandbox)
    snapshot = gateway.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", 201)
    assert snapshot["storage"] == "local"
    sandbox.pause()
    others = [create(snapshot["snapshotID"]) for _ in range(2 * CAPACITY)]
    assert "maximum number of concurrent" in error_of(
        gateway.api.post(f"/sandboxes/{sandbox.sandbox_id}/connect"), 429
    )
    away = [other for other in others if node_of(cluster, other) != home]
    run(away[0], is_alive)
    away[0].kill()
    eventually(lambda: gateway.api.post(f"/sandboxes/{sandbox.sandbox_id}/connect").status_code == 201)
    assert node_of(cluster, sandbox) != home
    run(sandbox, f"{is_alive} && touch later")
    gateway.post(f"/sandboxes/{sandbox.sandbox_id}/rewind", 200, snapshotID=snapshot["snapshotID"])
    assert not sandbox.files.exists("later")
    assert [found["snapshotID"] for found in gateway.get("/snapshots")] == [snapshot["snapshotID"]]
    assert Sandbox.delete_snapshot(snapshot["snapshotID"])
    eventually(lambda: gateway.get("/snapshots") == [])
    sandbox.kill()
    assert "it was killed" in error_of(gateway.api.get(f"/sandboxes/{sandbox.sandbox_id}"), 404)


@pytest.mark.full
def test_images_by_name_and_cancelled_builds_pass_through_gateways(cluster, tmp_path):
    first, second = cluster.gateways
    registry = Registry(tmp_path, HUB)
    try:
        image = Layout(tmp_path / "layout").add("v1", like_alpine(tmp_path / "tree"), "--config.env", "A=b")
        registry.push(image, "team/task:v1")
        with pytest.raises(SandboxException, match="image docker://team/task:v2: .* 404"):
            create("docker://team/task:v2")
        # More than one node has room for.
        sandboxes = [
            create("docker://team/task:v1"),
            *(create(metadata={"image": "team/task:v1"}) for _ in range(CAPACITY)),
        ]
    finally:
        registry.stop()
    on_each = {node_of(cluster, sandbox): sandbox for sandbox in sandboxes}
    assert [run(sandbox, "echo $A") for sandbox in on_each.values()] == ["b\n"] * 2
    assert len(second.get("/v2/sandboxes", template="docker://team/task:v1")) == len(sandboxes)
    assert first.api.delete("/build-cache").is_success

    build = Template.build_in_background(Template().from_template("base").run_cmd("sleep 100000"), "stopped")
    path = f"/templates/stopped/builds/{build.build_id}"
    second.post(f"{path}/cancel", 204)
    assert first.get(f"{path}/logs")["logs"][-1]["message"] == "the build was cancelled"
    listed = [
        {found["templateID"] for found in first.get("/templates", includeFailed=on)} for on in [False, True]
    ]
    assert listed[1] - listed[0] == {"stopped"}


@pytest.mark.full
def test_builds_volumes_keys_and_every_kind_of_traffic_pass_through_gateways(cluster, tmp_path):
    first, second = cluster.gateways
    data = Volume.connect(first.post("/volumes", 201, name="data", mode="ro", sizeMB=64)["volumeID"])
    data.write_file("/set", "shared")
    (tmp_path / "word").write_text("built")
    Template.build(Template(file_context_path=tmp_path).from_template("base").copy("word", "/word"), "task")
    assert [found["templateID"] for found in second.get("/v2/templates")] == ["task", "base"]
    readers = [create("task", volume_mounts={"/data": data}) for _ in range(CAPACITY + 1)]
    on_each = {node_of(cluster, reader): reader for reader in readers}
    assert [run(reader, "cat /word /data/set") for reader in on_each.values()] == ["builtshared"] * 2
    assert len(second.get("/volumes/data")["mountedBy"]) == len(readers)
    error_of(second.api.delete("/volumes/data"), 409)
    assert second.anonymous.get(f"/volumecontent/{data.volume_id}/file?path=/set").status_code == 401

    web = readers[0]
    assert httpx.get(web.download_url("/word"), timeout=TIMEOUT).text == "built"
    serve(web, "web.py")
    seen = second.api.get("/echo", headers=routing(web, 8000) | {"X-Aenv-Relay": "{}"}).json()["headers"]
    assert seen["x-forwarded-for"] == "127.0.0.1" and not {"x-api-key", "x-aenv-relay"} & set(seen)
    with websocket(
        "ws://127.0.0.1:8081/socket", additional_headers=routing(web, 8000), open_timeout=TIMEOUT
    ) as socket:
        socket.send("ping")
        assert "ping" in socket.recv().lower()
    bulk = random.randbytes(3 << 20)
    web.files.write("bulk", bulk)
    assert web.files.read("bulk", format="bytes") == bulk
    step = first.post(f"/sandboxes/{web.sandbox_id}/checkpoints", 201)["snapshotID"]
    assert aenv("download", step, "/home/user/bulk", tmp_path).returncode == 0
    assert (tmp_path / "bulk").read_bytes() == bulk and "/home/user/bulk" in aenv("diff", step).stdout

    metrics = {
        sample.name + str(sample.labels): sample.value
        for family in text_string_to_metric_families(second.api.get("/metrics").text)
        for sample in family.samples
    }
    assert metrics["aenv_sandboxes{'state': 'running'}"] == len(readers)
    with console(second.url, KEY) as page:
        expect(page.get_by_role("status")).to_have_text(f"{len(readers)} of {len(readers)}")
        page.get_by_role("link", name=web.sandbox_id).click()
        page.get_by_role("link", name="Terminal").click()
        page.keyboard.type("echo $(cat /word) $((6 * 7))\n")
        expect(page.locator(".terminal")).to_contain_text("built 42")
        page.get_by_role("link", name="Charts").click()
        expect(page.locator("figcaption", has_text="warm VMMs")).to_contain_text(f"running {len(readers)}")

    request = {"json": {"templateID": "base"}, "headers": {"Idempotency-Key": "once"}}
    assert (
        first.api.post("/v2/sandboxes", **request).json()["sandboxID"]
        == second.api.post("/v2/sandboxes", **request).json()["sandboxID"]
    )
    issued = first.post("/api-keys", 201, name="guest")
    probe = {"url": "/v2/sandboxes", "headers": {"X-API-Key": issued["key"]}}
    eventually(lambda: second.anonymous.get(**probe).status_code == 200)
    assert first.api.delete(f"/api-keys/{issued['id']}").status_code == 204
    eventually(lambda: second.anonymous.get(**probe).status_code == 401)

    # A node believes what a gateway says only from a gateway, and a gateway says it only for itself.
    forged = {"X-Aenv-Relay": '{"is_admitted": true}'}
    for path, status in [("/v2/sandboxes", 401), ("/cluster/status", 404)]:
        error_of(httpx.get(f"http://{cluster.nodes['a'].address}:8000{path}", headers=forged), status)
    error_of(first.api.get("/cluster/status", headers=forged), 404)
    assert Template.delete("task")


class Worker(threading.Thread):
    """Keeps a sandbox counting, pausing and resuming through both gateways, and checks every answer.

    The count is in the guest's memory. A second copy, or an older state, would show as a wrong one.
    """

    def __init__(self, cluster, stop):
        super().__init__()
        self.gateways, self.stop = cluster.gateways, stop
        self.steps, self.losses, self.faults = 0, 0, []
        self.sandbox_id, self.count, self.is_stored = None, 0, False
        self.start()

    def run(self):
        for turn in itertools.count():
            if self.stop.is_set():
                return
            try:
                self.step(random.choice(self.gateways), pauses=turn % 3 == 2)
                self.steps += 1
            except AssertionError as fault:
                self.faults.append(fault)
            except Exception as error:
                # While something is down, requests fail in many ways. What is there afterwards counts.
                print(f"{time.strftime('%X')} {self.sandbox_id}: {error!r:.200}")
                time.sleep(1)

    def step(self, gateway, pauses):
        if self.sandbox_id is None:
            self.sandbox_id, self.count = Sandbox.create(timeout=3600, **gateway.options).sandbox_id, 0
        found = gateway.api.get(f"/sandboxes/{self.sandbox_id}")
        if found.status_code == 404:
            assert not self.is_stored and "lost" in found.text, found.text
            self.sandbox_id, self.losses = None, self.losses + 1
            return
        found.raise_for_status()
        self.is_stored = False
        sandbox = Sandbox.connect(self.sandbox_id, timeout=3600, **gateway.options)
        # Doing it twice does no harm, so one that may have failed is simply done again.
        script = f"cd /dev/shm; : >>0; echo $(ls -v | tail -1); : >{self.count + 1}"
        assert int(run(sandbox, script)) in (self.count, self.count + 1)
        self.count += 1
        if pauses:
            gateway.api.post(f"/sandboxes/{self.sandbox_id}/pause?wait=stored").raise_for_status()
            self.is_stored = True


def settled_on(cluster, name, **options):
    """A sandbox on that node, with a process to find again."""
    gateway, other = cluster.gateways[0], next(other for other in "ab" if other != name)
    sandbox = create(**options)
    if node_of(cluster, sandbox) == other:
        assert gateway.post(f"/nodes/{other}/drain", 200)["remaining"] == []
        gateway.api.delete(f"/nodes/{other}/drain").raise_for_status()
    return sandbox, start_process(sandbox)


@pytest.mark.full
def test_a_gateway_etcd_a_partition_and_a_node_fail_in_the_middle_of_traffic(cluster):
    (first, second), victim = cluster.gateways, cluster.nodes["a"]
    volume = Volume.create("work")
    writer, writer_lives = settled_on(cluster, "a", volume_mounts={"/mnt": volume})
    stored, stored_lives = settled_on(cluster, "a")
    run(writer, "echo -n stored >/mnt/note")
    first.get("/volumes/work", wait="stored")
    store(cluster, stored)

    stop = threading.Event()
    workers = [Worker(cluster, stop) for _ in range(2)]

    def let_them_work():
        goals = [worker.steps + 3 for worker in workers]
        eventually(lambda: all(worker.steps >= goal for worker, goal in zip(workers, goals, strict=True)))

    try:
        let_them_work()
        first.kill()
        run(writer, writer_lives)
        let_them_work()
        first.start()
        first.wait()

        cluster.etcd.kill()
        # Longer than a lease.
        for _ in range(12):
            run(writer, f"sleep 1; {writer_lives}")
        assert node_of(cluster, writer) == "a" and writer.sandbox_id in second.api.get("/v2/sandboxes").text
        assert "etcd" in error_of(first.api.post(f"/sandboxes/{stored.sandbox_id}/connect"), 503)
        cluster.etcd.start()
        cluster.etcd.wait()
        let_them_work()

        # The writer goes on writing, and saving, while another takes its volume.
        writer.commands.run(
            "while :; do echo -n stale >/mnt/note; sync; sleep 5; done", background=True, timeout=0
        ).disconnect()
        victim.cut_off()
        cluster.wait_for("b")
        assert "lost" in error_of(first.api.get(f"/sandboxes/{writer.sandbox_id}"), 404)
        assert "lost" in second.anonymous.get("/health", headers=routing(writer, 49983)).json()["reason"]
        assert volume.read_file("/note") == "stored"
        volume.write_file("/note", "new", force=True)
        first.get("/volumes/work", wait="stored")
        eventually(
            lambda: (
                first.api.post(f"/sandboxes/{stored.sandbox_id}/connect", json={"timeout": 3600}).is_success
            )
        )
        run(stored, stored_lives)
        let_them_work()

        victim.reconnect()
        cluster.wait_for("a", "b")
        eventually(lambda: first.get(f"/sandboxes/{writer.sandbox_id}")["volumeMounts"] == [])
        assert run(writer, f"{writer_lives} && cat /mnt/note") in ("stale", "")
        store(cluster, writer)
        assert node_of(cluster, stored) == "b"
        # Reading a volume takes a guest's place on its node, where both workers may be too.
        stored.kill()
        assert volume.read_file("/note") == "new"
        let_them_work()

        victim.die()
        cluster.wait_for("b")
        let_them_work()
        # Nobody asks for it, and it is listed all the same.
        eventually(lambda: writer.sandbox_id in first.api.get("/v2/sandboxes").text)
        victim.start()
        cluster.wait_for("a", "b")
        eventually(
            lambda: (
                first.api.post(f"/sandboxes/{writer.sandbox_id}/connect", json={"timeout": 3600}).is_success
            )
        )
        run(writer, writer_lives)
        let_them_work()
        writer.kill()
    finally:
        stop.set()
        for worker in workers:
            worker.join()
    print("steps and losses:", [(worker.steps, worker.losses) for worker in workers])
    assert [worker.faults for worker in workers] == [[], []]
    assert cluster.assert_no_sandbox_ran_twice_at_once() >= 2
    assert volume.read_file("/note") == "new" and first.post("/repository/check", 200)["damage"] == []
