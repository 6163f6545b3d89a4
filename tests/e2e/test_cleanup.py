"""Whatever ends, ends whole."""

import json
import socket

from e2e import ask, eventually, fork
from leaks import assert_back_to, at_rest, held


def test_a_killed_sandbox_leaves_no_process_device_descriptor_or_file(node, backing, create, template):
    # What a template keeps for all its sandboxes is there from its first use on.
    create(template("subject.py")).kill()
    before = at_rest(node)

    parent = create(template("subject.py"))
    ask(node, parent, "write", "disk", 0, 1)
    snapshot = parent.create_snapshot().snapshot_id
    restored, (paused, resumed) = create(snapshot), fork(parent, 2)
    parent.commands.run("sleep 1000", background=True, timeout=0)
    paused.pause()
    resumed.pause()
    resumed.connect()
    during = held(node)
    grown = [kind for kind in before if during[kind] != before[kind]]
    assert set(grown) == set(before) - ({"devices"} if backing == "files" else set())

    assert parent.delete_snapshot(snapshot)
    for sandbox in [parent, restored, paused, resumed]:
        assert sandbox.kill()
    assert_back_to(node, before)


def test_sandboxes_whose_client_left_before_the_answer_are_destroyed(node, sandbox):
    def starting():
        return node.get("/nodes")[0]["sandboxStartingCount"]

    # Booting a disk takes long enough to be caught in the middle.
    disk = node.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", 201, memory=False)["snapshotID"]
    sandbox.pause(keep_memory=False)
    before = at_rest(node)
    requests = {"/v2/sandboxes": {"templateID": disk}, f"/sandboxes/{sandbox.sandbox_id}/fork": {"count": 2}}
    for path, body in requests.items():
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nX-API-Key: {node.key}\r\n"
        with socket.create_connection(("127.0.0.1", node.port)) as client:
            client.sendall(
                f"{head}Content-Length: {len(json.dumps(body))}\r\n\r\n{json.dumps(body)}".encode()
            )
            eventually(starting)
        eventually(starting, lambda count: count == 0)
    assert [listed["sandboxID"] for listed in node.get("/v2/sandboxes")] == [sandbox.sandbox_id]
    assert_back_to(node, before)
