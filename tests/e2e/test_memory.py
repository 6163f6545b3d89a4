"""What a node gives back of its guests' memory, when they are quiet and when it runs short."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import SandboxException
from e2e import MIB, TIMEOUT, eventually, fork, run
from test_safety import rot

pytestmark = pytest.mark.full
CHECK = "cd /dev/shm; md5sum --check sum"


def private_mib(node, sandbox):
    return int(node.shell(f"grep RssAnon /proc/{node.vmm_of(sandbox)}/status").split()[1]) >> 10


def has_finished(guest):
    # A pause may break the request.
    with contextlib.suppress(SandboxException, httpx.TransportError):
        return guest.files.exists("/dev/shm/done", request_timeout=TIMEOUT)


def test_a_quiet_sandbox_is_paged_out_and_notices_nothing(node, sandbox, backing):
    counted = node.metrics()["aenv_page_outs_total",]
    run(sandbox, "cd /dev/shm; seq 3000000 >numbers; md5sum numbers >sum")
    waiting = sandbox.commands.run("read line; echo $line", background=True, stdin=True, timeout=0)
    assert private_mib(node, sandbox) > 20
    eventually(lambda: private_mib(node, sandbox) < 8)
    # It is counted once it is complete.
    eventually(lambda: node.metrics()["aenv_page_outs_total",] > counted)
    sandbox.commands.send_stdin(waiting.pid, "still here\n")
    assert waiting.wait().stdout == "still here\n"
    run(fork(sandbox, 1)[0], CHECK)
    node.restart_server()
    run(sandbox, CHECK)


def test_memory_that_was_damaged_while_paged_out_is_never_read(node, sandbox):
    run(sandbox, "cd /dev/shm; seq 2000000 >numbers; printf BALANCE=%d 1000 >account")
    eventually(lambda: private_mib(node, sandbox) < 8)
    assert rot(node, "BALANCE=1000", "BALANCE=9000", below="60M")
    with pytest.raises((SandboxException, httpx.TransportError)):
        sandbox.files.read("/dev/shm/account")
    eventually(lambda: "its memory was damaged" in node.log())


def test_the_storage_process_gives_back_what_its_devices_took(node, create, sandbox):
    def storage_kib():
        return int(node.shell("grep RssAnon /proc/$(pgrep -x aenv-storage)/status").split()[1])

    before, snapshots = storage_kib(), []
    for number in range(8):
        run(sandbox, f"seq {number} 500000 >/dev/shm/numbers")
        snapshots.append(sandbox.create_snapshot().snapshot_id)
    children = [create(snapshot) for snapshot in snapshots]
    for child in children:
        run(child, "md5sum /dev/shm/numbers")
    grown = storage_kib() - before
    print(f"the storage process had {before} KiB, and grew by {grown}")
    assert grown > 1024
    for one in [sandbox, *children]:
        one.kill()
    for snapshot in snapshots:
        node.api.delete(f"/templates/{snapshot}")
    eventually(lambda: storage_kib() - before < grown / 4)


def test_guests_that_all_allocate_at_once_outgrow_the_host_and_none_is_killed(node, sandbox):
    run(
        sandbox,
        "cd /dev/shm; seq 1000 >numbers; md5sum numbers >sum; mount -o remount,size=1G /dev/shm",
        user="root",
    )
    guests = fork(sandbox, 4)
    available = int(node.shell("grep MemAvailable /proc/meminfo").split()[1]) << 10
    # What is left is less than they take.
    node.shell(
        "mkdir /run/hog; mount -t tmpfs -o size=8G,huge=always hog /run/hog\n"
        f"fallocate -l {available - 480 * MIB} /run/hog/file"
    )
    try:
        for guest in guests:
            allocate = "cd /dev/shm; yes $E2B_SANDBOX_ID | head -c 130M >large; touch done"
            guest.commands.run(allocate, background=True, timeout=0).disconnect()
        # Each has finished, or waits for room.
        eventually(lambda: all(guest.get_info().state == "paused" or has_finished(guest) for guest in guests))
        assert "the node is short of memory" in node.log()
    finally:
        node.shell("umount /run/hog; rmdir /run/hog")
    # With no traffic, the node resumes them by itself.
    eventually(lambda: all(guest.get_info().state == "running" for guest in guests))
    finished = "cd /dev/shm; until [ -e done ]; do sleep 1; done"
    finished += "; yes $E2B_SANDBOX_ID | head -c 130M | cmp - large"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda guest: run(guest, f"{finished} && {CHECK}"), guests))
    assert node.shell("grep oom_kill /proc/vmstat") == "oom_kill 0\n"
