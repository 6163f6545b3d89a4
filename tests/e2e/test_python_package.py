"""The Python package, against a node."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from aenv import AsyncSandbox, CheckpointPolicy, Sandbox
from e2b import InvalidArgumentException, NotFoundException, RateLimitException, SandboxException
from e2e import TIMEOUT, eventually

OPTIONS = {"timeout": 3600, "request_timeout": TIMEOUT}


def assert_nothing_left(node, *but):
    assert [sandbox["sandboxID"] for sandbox in node.get("/v2/sandboxes")] == [one.sandbox_id for one in but]
    assert "group-" not in node.api.get("/snapshots").text


def test_checkpoints_rewinds_and_lineage(node):
    sandbox = Sandbox.create(**OPTIONS)
    assert isinstance(sandbox, e2b.Sandbox)
    assert sandbox.configure_checkpoints(after="command") == CheckpointPolicy("command", 100)
    sandbox.commands.run("echo 1 >answer")
    sandbox.files.write("answer", "2")
    first, second = sandbox.checkpoints()
    assert (first.step, first.command, first.exit_code) == (1, "echo 1 >answer", 0)
    assert second.parent_id == first.snapshot_id and second.created_at > first.created_at

    sandbox.rewind(1)
    assert sandbox.files.read("answer") == "1\n"
    assert [(item.kind, item.name) for item in sandbox.ancestors()] == [
        ("checkpoint", None),
        ("template", "base:default"),
    ]
    kept = sandbox.promote(second, "kept")
    assert kept.names == ["kept:default"]
    sandbox.rewind(kept)
    assert sandbox.files.read("answer") == "2"
    assert {item.id: item.kind for item in Sandbox.lineage()}[second.snapshot_id] == "snapshot"

    with pytest.raises(NotFoundException, match="no checkpoint of step 9; it has steps 1 to 2"):
        sandbox.rewind(9)
    with pytest.raises(NotFoundException, match="absent"):
        sandbox.rewind("absent")
    with pytest.raises(SandboxException, match="keep must be from 1 to 1000"):
        sandbox.configure_checkpoints(keep=0)
    # A name stays one part of the path.
    with pytest.raises(SandboxException):
        sandbox.promote(f"../sandboxes/{sandbox.sandbox_id}/pause?")
    assert sandbox.get_info().state == "running"


@pytest.mark.full
async def test_the_same_can_be_awaited(node):
    sandbox = await AsyncSandbox.create(**OPTIONS)
    await sandbox.files.write("answer", "1")
    checkpoint = await sandbox.checkpoint()
    assert await sandbox.configure_checkpoints(keep=5) == CheckpointPolicy("request", 5)
    async with AsyncSandbox.group(sandbox, 2, **OPTIONS) as group:
        await group[0].files.write("answer", "2")
        assert [await member.files.read("answer") for member in group] == ["2", "1"]
        await group[0].rewind(checkpoint)
        assert await group[0].files.read("answer") == "1"
        assert (await group[0].ancestors())[0].id == checkpoint.snapshot_id
    assert_nothing_left(node, sandbox)
    await sandbox.rewind(checkpoint.step)
    assert (await sandbox.promote(checkpoint)).snapshot_id in [
        item.id for item in await AsyncSandbox.lineage()
    ]


def test_a_group_that_fails_leaves_nothing(node):
    with pytest.raises(InvalidArgumentException, match="at least one"):
        Sandbox.group("base", 0)
    with pytest.raises(SandboxException, match="absent"), Sandbox.group("absent", 2):
        pass
    with (
        pytest.raises(ZeroDivisionError),
        Sandbox.group("base", 2, metadata={"task": "7"}, **OPTIONS) as group,
    ):
        assert group[0].get_info().metadata["task"] == "7"
        group[0].fork()
        group[1].pause()
        raise ZeroDivisionError
    assert_nothing_left(node)


@pytest.mark.full
async def test_a_group_that_is_cancelled_while_it_starts_leaves_nothing(node):
    async def roll_out():
        async with AsyncSandbox.group("base", 3, **OPTIONS):
            await asyncio.Event().wait()

    task = asyncio.create_task(roll_out())
    await asyncio.to_thread(eventually, lambda: node.get("/v2/sandboxes"))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    eventually(lambda: node.get("/v2/sandboxes") == [])


@pytest.mark.full
@pytest.mark.profile("operated")
def test_a_group_waits_for_room_and_holds_none_meanwhile(node, extension):
    """The node has room for three."""
    refused = threading.Event()

    class Watched(Sandbox):
        @classmethod
        def create(cls, *arguments, **options):
            try:
                return super().create(*arguments, **options)
            except RateLimitException:
                refused.set()
                raise

    def second_group():
        with Watched.group("base", 2, wait=TIMEOUT, retries=0, **OPTIONS) as group:
            return [member.is_running() for member in group]

    with ThreadPoolExecutor() as pool:
        with Sandbox.group("base", 2, **OPTIONS) as first:
            with pytest.raises(RateLimitException, match="no room for 2 sandboxes within 0 s"):
                Sandbox.group("base", 2, wait=0, retries=0, **OPTIONS).__enter__()
            assert len(node.get("/v2/sandboxes")) == len(first)
            waiting = pool.submit(second_group)
            assert refused.wait(TIMEOUT)
        assert waiting.result() == [True, True]
    assert_nothing_left(node)
