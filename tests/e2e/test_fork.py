"""A fork is a copy of a whole running computer, and from then on its own."""

import subprocess
import sys
import time

import pytest
from e2e import ROOT, TIMEOUT, ask, fork, run


def state(memory=(), disk=()):
    return {"memory": [*memory, *[0] * (8 - len(memory))], "disk": [*disk, *[0] * (8 - len(disk))]}


def write(node, sandbox, slot, value):
    for place in ["memory", "disk"]:
        ask(node, sandbox, "write", place, slot, value)


def test_children_continue_the_parents_processes_and_share_no_later_write(node, backing, subject):
    sandbox, pid = subject, ask(node, subject, "identity")["pid"]
    write(node, sandbox, 0, 1)
    sandbox.files.write("cached", "before")
    family = [sandbox, *fork(sandbox, 3)]
    assert ("ublkb" in node.shell("ls /dev")) == (backing == "ublk")

    for number, member in enumerate(family):
        assert ask(node, member, "read") == state([1], [1])
        assert member.files.read("cached") == "before"
        write(node, member, 0, 10 + number)
        member.files.write("cached", member.sandbox_id)
    for number, member in enumerate(family):
        assert ask(node, member, "read") == state([10 + number], [10 + number])
        assert member.files.read("cached") == member.sandbox_id
        assert [process.pid for process in member.commands.list()] == [pid]

    sandbox.kill()
    assert ask(node, family[1], "read") == state([11], [11])
    assert run(family[1], "echo $E2B_SANDBOX_ID") == family[1].sandbox_id + "\n"


def test_after_each_restore_the_clock_is_right_and_random_numbers_are_fresh(node, create, subject):
    snapshot = subject.create_snapshot().snapshot_id
    subject.pause()
    # Without being set, every clock below would be at least this far behind.
    time.sleep(8)
    restored = [*fork(subject, 2), create(snapshot), create(snapshot), subject.connect(timeout=3600)]
    randoms = set()
    for sandbox in restored:
        before = time.time()
        identity = ask(node, sandbox, "identity")
        assert before - 6 < identity["time"] < time.time() + 2
        randoms |= {identity["random"], sandbox.files.read("/proc/sys/kernel/random/uuid")}
    assert len(randoms) == 2 * len(restored)


def test_a_command_streaming_from_the_source_carries_on_across_a_fork(sandbox):
    # A `read` that times out can swallow what arrives just then; `-t 0` only looks.
    counter = "for ((n = 0; ; n++)); do echo $n; read -t 0 && break; sleep 0.02; done; echo end"
    process = sandbox.commands.run(counter, background=True, stdin=True, timeout=0)
    events = iter(process)
    output = next(events)[0]
    (child,) = fork(sandbox, 1)
    sandbox.create_snapshot()
    sandbox.commands.send_stdin(process.pid, "\n")
    output += "".join(stdout for stdout, _, _ in events)
    *numbers, last = output.split()
    assert last == "end" and len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]

    copy = child.commands.connect(process.pid, timeout=TIMEOUT)
    child.commands.send_stdin(process.pid, "\n")
    assert copy.wait().stdout.endswith("end\n")


@pytest.mark.full
def test_the_example_runs(node):
    example = subprocess.run(
        [sys.executable, ROOT / "examples/fork_rollouts.py"], capture_output=True, text=True
    )
    print(example.stdout)
    assert example.returncode == 0, example.stderr
    assert "['opening', 'reply-0', 'endgame']" in example.stdout
    assert node.get("/v2/sandboxes") == []


@pytest.mark.full
def test_a_fork_is_up_to_100_wide(node, sandbox):
    sandbox.files.write("mark", "inherited")
    results = node.post(f"/sandboxes/{sandbox.sandbox_id}/fork", 201, count=100, timeout=3600)
    assert len({result["sandbox"]["sandboxID"] for result in results}) == 100
    for child in (result["sandbox"] for result in results):
        headers = {"E2b-Sandbox-Id": child["sandboxID"], "X-Access-Token": child["envdAccessToken"]}
        assert node.anonymous.get("/files?path=mark", headers=headers).text == "inherited"
