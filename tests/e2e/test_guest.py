"""What only a booted guest can show of its daemon. The protocol itself is tested in tests/daemon."""

import json
import time

import pytest
from e2b import CommandExitException
from e2e import MIB, eventually, run

FORK_BOMB = """
import os, signal
while True:
    try:
        child = os.fork()
    except OSError:
        break
    if child == 0:
        signal.pause()
print("refused", flush=True)
signal.pause()
"""


def test_the_base_template_has_its_tools_and_its_account(sandbox):
    run(sandbox, "for tool in curl git ip pgrep pip python python3 ss tar; do type $tool || exit; done")
    assert run(sandbox, "id -Gn; pwd; sudo whoami; echo $PATH", envs={"PATH": "/usr/bin:/mine"}).split() == [
        *["user", "sudo"],
        "/home/user",
        "root",
        "/usr/bin:/mine",
    ]


def test_envd_answers_on_the_guests_loopback_with_the_token(sandbox, node):
    token = node.get(f"/sandboxes/{sandbox.sandbox_id}")["envdAccessToken"]
    answer = run(
        sandbox,
        f"curl -s localhost:49983/envs; echo; curl -sH 'X-Access-Token: {token}' localhost:49983/envs",
    )
    refused, variables = map(json.loads, answer.splitlines())
    assert (refused["code"], variables["E2B_SANDBOX_ID"]) == (401, sandbox.sandbox_id)


def test_orphans_are_reaped(sandbox):
    orphan = run(sandbox, "sleep 1 >/dev/null 2>&1 & echo $!").strip()
    eventually(lambda: not sandbox.files.exists(f"/proc/{orphan}"))


@pytest.mark.full
def test_the_page_cache_of_a_guest_that_went_quiet_is_reclaimed(sandbox):
    def cached():
        return sandbox.get_metrics()[-1].mem_cache

    before = cached()
    run(sandbox, "truncate -s 64M cold; cat cold >/dev/null")
    assert cached() > before + 60 * MIB
    # Asking more often would itself keep an emulated guest busy.
    while cached() > max(before, 32 * MIB) + 16 * MIB:
        time.sleep(20)
    assert run(sandbox, "echo alive") == "alive\n"


def test_free_pages_are_reported_only_once_much_memory_was_used(sandbox):
    def is_reporting():
        return "virtio" in run(sandbox, "ls /sys/bus/virtio/drivers/virtio_balloon")

    assert not is_reporting()
    run(sandbox, "dd if=/dev/zero of=/dev/null bs=70M count=1")
    eventually(is_reporting)
    assert sandbox.files.read("/sys/fs/cgroup/commands/memory.high") == "max\n"


def test_a_memory_hog_is_killed_by_name_and_spares_the_rest(sandbox):
    # Filling a whole emulated guest would take minutes.
    limit = "/sys/fs/cgroup/commands/memory.max"
    assert int(sandbox.files.read(limit)) <= sandbox.get_metrics()[-1].mem_total - 32 * MIB
    run(sandbox, f"echo 32M >{limit}", user="root")
    bystander = sandbox.commands.run("exec sleep 3600", background=True, timeout=0)
    with pytest.raises(CommandExitException) as raised:
        run(sandbox, "exec tail /dev/zero", user="root")
    assert raised.value.error == "signal: killed (out of memory)"
    assert [process.pid for process in sandbox.commands.list()] == [bystander.pid]
    assert run(sandbox, "echo alive") == "alive\n"


def test_the_daemon_answers_when_commands_can_fork_no_more(sandbox):
    # Reaching the real limit would take an emulated guest minutes.
    limit = "/sys/fs/cgroup/commands/pids.max"
    assert int(sandbox.files.read(limit)) < int(sandbox.files.read("/proc/sys/kernel/threads-max"))
    run(sandbox, f"echo 40 >{limit}", user="root")
    sandbox.files.write("/tmp/bomb.py", FORK_BOMB)
    bomb = sandbox.commands.run("exec python3 /tmp/bomb.py", background=True, user="root", timeout=0)
    assert next(iter(bomb))[0].startswith("refused")
    assert sandbox.files.read("/sys/fs/cgroup/commands/pids.current") == "40\n"
    run(sandbox, f"kill -KILL -- -{bomb.pid}", user="root")
    eventually(lambda: sandbox.files.read("/sys/fs/cgroup/commands/pids.current") == "0\n")
