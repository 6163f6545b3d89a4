"""What the node has acknowledged outlives it."""

import pytest
from e2b import Sandbox
from e2e import TIMEOUT, ask, fork


@pytest.mark.profile("files")
def test_sandboxes_and_snapshots_survive_down_and_up_with_the_other_backing(node, profiles, create, subject):
    ask(node, subject, "write", "memory", 0, 1)
    ask(node, subject, "write", "disk", 0, 2)
    state, base = ask(node, subject, "read"), node.get("/snapshots/base")
    subject.create_snapshot(name="kept")
    (paused,) = fork(subject, 1)
    paused.pause()
    tokens = {
        s.sandbox_id: node.get(f"/sandboxes/{s.sandbox_id}")["envdAccessToken"] for s in [subject, paused]
    }
    key = node.key

    node.use(profiles["ublk"])
    assert (node.key, node.get("/snapshots/base")) == (key, base)
    assert [listed["state"] for listed in node.get("/v2/sandboxes")] == ["paused", "paused"]
    for sandbox_id, token in tokens.items():
        resumed = Sandbox.connect(sandbox_id, request_timeout=TIMEOUT)
        assert node.get(f"/sandboxes/{sandbox_id}")["envdAccessToken"] == token
        assert ask(node, resumed, "read") == state and resumed.files.exists("slots")
    assert ask(node, create("kept"), "read") == state
