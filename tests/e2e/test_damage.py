"""Each kind of damage gives a clear error, and takes no other sandbox down."""

import pytest
from e2b import SandboxException
from e2e import DATA, error_of, eventually, routing, run

SERVER = "aenv-server --listen 127.0.0.1:0 --initramfs /opt/aenv/initramfs"
KERNEL, BASE_DISK = "--kernel /opt/aenv/images/vmlinux", "--base-disk /opt/aenv/images/base.layer"


@pytest.fixture
def neighbour(create):
    sandbox = create()
    sandbox.files.write("/dev/shm/mark", "unharmed")
    yield sandbox
    assert sandbox.connect().files.read("/dev/shm/mark") == "unharmed"


def overwrite(path, offset):
    return f"printf 'damaged!damaged!' | dd of={path} bs=1 seek={offset} conv=notrunc status=none"


def test_damaged_files_fail_their_own_sandbox_alone(node, create, neighbour):
    def listing():
        return set(
            node.shell(f"ls -d {DATA}/store/layers/*.lsmt {DATA}/catalog/paused/*.record || :").split()
        )

    def paused_with_files():
        sandbox, before = create(), listing()
        sandbox.pause()
        new = " ".join(listing() - before)
        # By size: the memory layer is the largest of them.
        return sandbox, node.shell(f"ls -S {new}").split()

    (truncated, files), expected = paused_with_files(), {}
    node.shell(f"truncate -s 65536 {files[0]}")
    expected[truncated] = files[0]

    misindexed, files = paused_with_files()
    # An LSMT trailer is the last 4 KiB, and gives the index's offset at its byte 32.
    index = f"$(od -An -tu8 -N8 -j $(($(stat -c %s {files[0]}) - 4096 + 32)) {files[0]} | tr -d ' ')"
    node.shell(overwrite(files[0], index))
    expected[misindexed] = files[0]

    garbled, files = paused_with_files()
    (state,) = [file for file in files if "/catalog/" in file]
    node.shell(overwrite(state, f"$(($(stat -c %s {state}) - 2000))"))
    expected[garbled] = state

    node.restart_server()
    for sandbox, file in expected.items():
        message = error_of(node.api.post(f"/v2/sandboxes/{sandbox.sandbox_id}/connect"), 500)
        print(message)
        assert file in message
        assert sandbox.get_info().state == "paused"
        assert sandbox.kill()
    assert not listing() & set(expected.values())


def test_a_server_that_cannot_start_says_why(node, neighbour):
    def complaint(arguments):
        result = node.aenv("debug", "shell", "--", "bash", "-c", f"{SERVER} {arguments}", check=False)
        print(result.stderr)
        assert result.returncode == 1
        return result.stderr.splitlines()[-1]

    node.shell("head -c 1000000 /opt/aenv/images/base.layer >/tmp/cut.layer")
    assert "kernel /no/vmlinux: No such file" in complaint(
        f"--data-dir /tmp/other --kernel /no/vmlinux {BASE_DISK}"
    )
    assert "/tmp/cut.layer" in complaint(f"--data-dir /tmp/other {KERNEL} --base-disk /tmp/cut.layer")
    unmounted = f"--data-dir /tmp/other {KERNEL} {BASE_DISK} --repository /tmp/nfs/aenv"
    assert "is a file system missing on /tmp/nfs" in complaint(unmounted)
    assert "another server" in complaint(f"--data-dir {DATA} {KERNEL} {BASE_DISK}")


def test_a_guest_panic_is_told(node, sandbox, neighbour):
    with pytest.raises(SandboxException, match="panic"):
        run(sandbox, "echo c >/proc/sysrq-trigger", user="root")
    path = f"/sandboxes/{sandbox.sandbox_id}"
    assert "sysrq triggered crash" in error_of(node.api.get(path), 404)
    assert "was not found" in error_of(node.anonymous.get("/health", headers=routing(sandbox, 49983)), 502)
    (last,) = node.get(f"/v2{path}/logs", direction="backward", limit=1)["logs"]
    assert last["level"] == "error" and "panic" in last["message"]


def test_a_killed_vmm_is_told(node, neighbour, create):
    def running():
        inventory = node.python("inventory.py", DATA)
        return set(inventory["vmms"]) - set(inventory["idle_vmms"])

    others, sandbox = running(), create()
    (vmm,) = running() - others
    node.shell(f"kill -KILL {vmm}")
    gone = eventually(
        lambda: node.api.get(f"/sandboxes/{sandbox.sandbox_id}"), lambda answer: answer.is_error
    )
    assert "VMM died" in error_of(gone, 404)


def test_malformed_requests_are_refused_by_name(node, neighbour):
    bodies = {
        b'{"templateID": "base"': "EOF",
        b"\xff\xfe": "JSON object",
        b"{}": "templateID",
        b'{"templateID": "base", "timeout": "soon"}': "timeout",
        b'{"templateID": "base", "timeout": -1}': "timeout",
        b'{"templateID": "base", "metadata": {"a": 1}}': "metadata.a",
        b'{"templateID": "base", "envVars": {"A=B": ""}}': "envVars",
        b'{"templateID": "base", "cpuCount": 33}': "cpuCount",
        b'{"templateID": "base", "memoryMB": 64}': "memoryMB",
        b'{"templateID": "base", "memoryMB": 1000000}': "memoryMB",
        b'{"templateID": "base", "memoryMB": 500000}': "more than this node",
        b'{"templateID": "base", "iam": ' + b"[" * 100_000: "recursion",
    }
    for body, fault in bodies.items():
        assert fault in error_of(node.api.post("/v2/sandboxes", content=body), 400)
    error_of(node.api.post("/v2/sandboxes", content=b" " * ((1 << 20) + 1)), 413)
    for action in ["pause", "fork", "timeout", "snapshots", "rewind", "connect"]:
        assert "JSON" in error_of(
            node.api.post(f"/sandboxes/{neighbour.sandbox_id}/{action}", content=b"{"), 400
        )
    for count in [0, 101]:
        error_of(node.api.post(f"/sandboxes/{neighbour.sandbox_id}/fork", json={"count": count}), 400)
    assert "does not exist" in error_of(node.api.post("/v2/sandboxes", json={"templateID": "../x"}), 404)
    assert [listed["state"] for listed in node.get("/v2/sandboxes")] == ["running"]


def test_a_full_disk_fails_a_pause_and_leaves_the_sandbox_running(node, sandbox):
    sandbox.files.write("/dev/shm/mark", "kept")
    folder = f"{DATA}/catalog/paused"
    node.shell(f"mount -t tmpfs -o size=4k full {folder}; head -c 4096 /dev/zero >{folder}/filler")
    try:
        assert "No space left" in error_of(node.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause"), 500)
    finally:
        node.shell(f"umount {DATA}/catalog/paused")
    assert sandbox.files.read("/dev/shm/mark") == "kept"
    assert sandbox.pause()
    assert sandbox.connect().files.read("/dev/shm/mark") == "kept"
