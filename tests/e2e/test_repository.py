"""Captures outlive their node. The long tests have nodes of their own, on a real S3 server."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time

import httpx
import pytest
from e2b import Sandbox, Volume
from e2b.exceptions import SandboxNotRunningException, TimeoutException
from e2e import AENV, DATA, ROOT, TIMEOUT, Node, ask, error_of, eventually, fork, run, serve

FAILPOINTS = "/dev/shm"


def connect(sandbox_id):
    return Sandbox.connect(sandbox_id, timeout=3600, request_timeout=TIMEOUT)


def flip_a_byte(node, pattern):
    """In the middle of each of the node's files that match."""
    program = """import os, sys
for path in sys.argv[1:]:
    file, middle = os.open(path, os.O_RDWR), os.path.getsize(path) // 2
    os.pwrite(file, bytes([os.pread(file, 1, middle)[0] ^ 1]), middle)"""
    node.shell(f"python3 -c '{program}' {DATA}/{pattern}")


def test_a_capture_is_local_then_stored_and_is_checked_and_collected(node, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    assert "storage" not in node.get(path)
    assert "wait" in error_of(node.api.post(f"{path}/pause?wait=soon"), 400)
    snapshot = node.post(f"{path}/snapshots", 201, memory=False)
    assert snapshot["storage"] == "local"
    assert node.get(f"/snapshots/{snapshot['snapshotID']}", wait="stored")["storage"] == "stored"
    sandbox.files.write("new", "since the snapshot")
    node.post(f"{path}/pause", 204, memory=False)
    assert node.get(path)["storage"] == "local"
    node.aenv("pause", "--wait", "stored", sandbox.sandbox_id)
    assert node.get(path)["storage"] == "stored"

    newest = node.shell(f"cd {DATA}/repository; ls -t layers/*").split()[0]
    flip_a_byte(node, f"repository/{newest}")
    checked = node.aenv("repo", "check", check=False)
    assert checked.returncode == 1 and f"{newest} in the repository is damaged" in checked.stdout
    assert f"needed by records/paused/{sandbox.sandbox_id}" in checked.stdout

    node.clear()
    eventually(lambda: newest in node.aenv("repo", "gc", "--dry-run").stdout)
    eventually(lambda: not node.shell(f"find {DATA}/catalog -name '*.deleted'"))
    assert "not a name" in error_of(node.api.post("/repository/gc", json={"forgetNode": "../a"}), 400)
    assert newest in node.aenv("repo", "gc").stdout
    assert not node.shell(f"find {DATA}/repository -path '*/{newest}'")


@pytest.fixture(scope="module")
def s3():
    with subprocess.Popen(
        [ROOT / "tests/support/s3/serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as script:
        script.port, script.server = map(int, script.stdout.readline().split())
        yield script


@pytest.fixture
def new_node(s3, shared_node, tmp_path):
    """Starts a node on the bucket, to which the SDK then talks."""
    shared_node.stop()
    nodes = []

    def start(name, program=AENV, **settings):
        nodes.append(Node(tmp_path / str(len(nodes)), offline=False, program=program))
        nodes[-1].use(
            {
                "AENV_NODE_ID": name,
                "AENV_REPOSITORY": "s3://aenv/e2e",
                "AENV_UPLOAD_DELAY": "3600",
                "AENV_FAILPOINTS": FAILPOINTS,
                "AENV_GUEST_TIMEOUT": str(TIMEOUT),
                "AENV_WARM_POOL": "1",
                "AWS_ENDPOINT_URL": f"http://10.0.2.2:{s3.port}",
                "AWS_REGION": "us-east-1",
                "AWS_ACCESS_KEY_ID": "aenv-test",
                "AWS_SECRET_ACCESS_KEY": "aenv-test-secret",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
            | settings
        )
        return nodes[-1]

    yield start
    os.kill(s3.server, signal.SIGCONT)
    for node in nodes:
        node.stop()
        print(node.log()[-10_000:])
        assert "panicked at" not in node.log()
    shutil.rmtree(tmp_path)


def new_subject(node):
    sandbox = Sandbox.create(timeout=3600, request_timeout=TIMEOUT)
    serve(sandbox, "subject.py")
    mark(node, sandbox, 1)
    return sandbox


def mark(node, sandbox, value):
    for place in ["memory", "disk"]:
        ask(node, sandbox, "write", place, 0, value)


def marked(node, sandbox):
    state = ask(node, sandbox, "read")
    assert state["memory"] == state["disk"]
    return state["memory"][0]


def try_pause_stored(node, sandbox):
    try:
        return node.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause?wait=stored").status_code in (204, 409)
    except httpx.TransportError:
        return False


@pytest.mark.full
def test_kills_a_power_cut_an_empty_disk_and_an_absent_bucket(new_node, s3):
    node = new_node("first")
    stored = new_subject(node)
    pid = ask(node, stored, "identity")["pid"]
    run(
        stored,
        "head -c 16M /dev/urandom | tee >(sha256sum >sum) | dd of=noise bs=1M iflag=fullblock oflag=direct",
    )
    parent = node.post(f"/sandboxes/{stored.sandbox_id}/snapshots", 201, name="parent")
    local, repaused, sudden = fork(stored, 3)
    for sandbox in [local, repaused, sudden]:
        sandbox.pause()
    stored.create_snapshot(name="child")
    stored.pause()

    # The server dies at each step of the upload, and the next one takes it further.
    for step in ["begun", "part", "sent", "labelled", "published"]:
        node.shell(f"echo kill >{FAILPOINTS}/upload.{step}")
        while not node.shell(f"find {FAILPOINTS} -name upload.{step}.held"):
            assert not try_pause_stored(node, stored)
            time.sleep(1)
    eventually(lambda: try_pause_stored(node, stored))
    assert node.get("/snapshots/child", wait="stored")["storage"] == "stored"
    assert node.api.delete(f"/templates/{parent['snapshotID']}").status_code == 204

    volume = Volume.create("work")
    volume.write_file("/note", "stored")
    node.get("/volumes/work", wait="stored")
    volume.write_file("/note", "local", force=True)

    node.shell("sync")
    for sandbox in [repaused, sudden]:
        mark(node, connect(sandbox.sandbox_id), 2)
    repaused.pause()
    node.post(f"/sandboxes/{sudden.sandbox_id}/pause?wait=local", 204)
    node.cut_power()
    assert node.get(f"/sandboxes/{stored.sandbox_id}")["storage"] == "stored"
    for sandbox, value in [(local, 1), (repaused, 2), (sudden, 2)]:
        answer = node.api.post(f"/v2/sandboxes/{sandbox.sandbox_id}/connect")
        print(value, answer.status_code, answer.text)
        if answer.is_success or sandbox is not sudden:
            assert marked(node, sandbox) == value
        else:
            assert any(word in answer.text for word in ["lost", "not found", DATA])
        node.api.delete(f"/sandboxes/{sandbox.sandbox_id}")
    assert Volume.connect(volume.volume_id).read_file("/note") == "local"
    assert Volume.destroy(volume.volume_id)
    eventually(lambda: not node.shell(f"find {DATA}/catalog/volumes -name '*.deleted'"))
    node.aenv("repo", "gc")
    assert json.loads(node.aenv("repo", "check", "--json").stdout)["records"] == 2
    node.stop()

    node = new_node("second", AENV_CACHE_SIZE="48M", AENV_FETCH_TIMEOUT="40")
    assert node.get("/v2/sandboxes") == []
    resumed = connect(stored.sandbox_id)
    assert (marked(node, resumed), ask(node, resumed, "identity")["pid"]) == (1, pid)
    assert "dummy" in run(resumed, "sudo modprobe dummy; lsmod")
    check_noise = "dd if=noise bs=1M iflag=direct | sha256sum | cmp - sum"

    # Every cached chunk is damaged, the pages above it are dropped, and the storage process dies.
    run(resumed, check_noise)
    flip_a_byte(node, "cache/*")
    node.shell("""echo 1 >/proc/sys/vm/drop_caches
        kill -KILL $(grep -lx aenv-storage /proc/[0-9]*/comm | cut -d/ -f3)""")
    run(resumed, check_noise)
    assert (
        int(node.shell(f"find {DATA}/cache -type f -printf '%k\\n' | awk '{{n += $1}} END {{print n}}'"))
        <= 48 << 10
    )

    node.restart_server()
    run(resumed, check_noise)

    # What it adds is stored on top of layers that it never had whole.
    mark(node, resumed, 3)
    assert try_pause_stored(node, resumed)
    resumed = connect(resumed.sandbox_id)
    assert marked(node, resumed) == 3
    doomed = Sandbox.create("child", timeout=3600, request_timeout=TIMEOUT)
    assert marked(node, doomed) == 1

    # This one's memory is all its own, and only its disk is remote.
    disk = node.post(f"/sandboxes/{resumed.sandbox_id}/snapshots", 201, memory=False)["snapshotID"]
    booted = Sandbox.create(disk, timeout=3600, request_timeout=TIMEOUT)
    read_noise = "dd if=noise of=/dev/null bs=4k skip=2000 count=1 iflag=direct 2>&1 || :"
    assert "1+0 records in" in run(booted, read_noise)

    os.kill(s3.server, signal.SIGSTOP)
    node.shell(f"rm {DATA}/cache/*; echo 1 >/proc/sys/vm/drop_caches")
    bystander = Sandbox.create(timeout=3600, request_timeout=TIMEOUT)
    assert run(bystander, "echo unharmed") == "unharmed\n"
    assert "not stored" in error_of(
        node.api.post(f"/sandboxes/{bystander.sandbox_id}/pause?wait=stored"), 503
    )
    reading = booted.commands.run(read_noise, background=True, timeout=TIMEOUT)
    # It stalls at a missing page, and may have touched one by itself already.
    with contextlib.suppress(SandboxNotRunningException, TimeoutException):
        doomed.commands.run("cat /proc/kcore >/dev/null; ls -R /usr /sys", user="root", background=True)
    gone = eventually(lambda: node.api.get(f"/sandboxes/{doomed.sandbox_id}"), lambda answer: answer.is_error)
    assert "could not be read from its layer" in error_of(gone, 404)
    assert "Input/output error" in reading.wait().stdout
    os.kill(s3.server, signal.SIGCONT)
    assert "1+0 records in" in run(booted, read_noise)
    eventually(lambda: node.get(f"/sandboxes/{bystander.sandbox_id}")["storage"] == "stored")
    node.clear()
