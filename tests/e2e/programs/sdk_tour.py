"""Runs beside the tests, under whichever version of E2B's Python SDK is on the path."""

import asyncio
import importlib.metadata
import os

from e2b import AsyncSandbox, Sandbox, SandboxQuery, TimeoutException

PATIENT = {"timeout": 600, "request_timeout": 600}
METADATA = {"the key": "a&b=100% +"}


def tour():
    with Sandbox.create(metadata=METADATA, envs={"GREETING": "hello"}, **PATIENT) as sandbox:
        assert sandbox.commands.run("echo $GREETING $USER").stdout == "hello user\n"
        sandbox.files.write("/dev/shm/state", "kept")
        assert sandbox.pause() and not sandbox.pause() and not sandbox.is_running()
        (listed,) = Sandbox.list(query=SandboxQuery(metadata=METADATA)).next_items()
        assert (listed.sandbox_id, listed.state, listed.metadata) == (sandbox.sandbox_id, "paused", METADATA)
        assert Sandbox.connect(sandbox.sandbox_id, **PATIENT).files.read("/dev/shm/state") == "kept"
    assert not Sandbox.kill(sandbox.sandbox_id)


async def async_tour():
    sandbox = await AsyncSandbox.create(**PATIENT)
    await sandbox.files.write("/dev/shm/state", "kept")
    snapshot = await sandbox.create_snapshot()
    for copy in [*await sandbox.fork(**PATIENT), await AsyncSandbox.create(snapshot.snapshot_id, **PATIENT)]:
        assert (await copy.commands.run("cat /dev/shm/state")).stdout == "kept"
        await copy.kill()
    sleeper = await sandbox.commands.run("sleep 1000", background=True, timeout=0)
    await sandbox.kill()
    (ending,) = await asyncio.gather(sleeper.wait(), return_exceptions=True)
    assert isinstance(ending, TimeoutException) and "killed or reached its end of life" in str(ending)


tour()
asyncio.run(async_tour())
print(importlib.metadata.version("e2b"), flush=True)
# The older SDK's HTTP client has native threads, which abort if they take the GIL as Python shuts down.
os._exit(0)
