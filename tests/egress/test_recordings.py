"""Recording what a sandbox gets from the internet, and answering from that."""

import json
import socket

import aenv
import packages
import pytest
from e2b import ALL_TRAFFIC, Secret
from e2e import error_of, fork
from internet import DNS_PORT, GREETER_PORT
from native import PUBLIC
from packages import HOST

RECORD, REPLAY = ({"name": "Task-7.v1", "mode": mode} for mode in ["record", "replay"])
WORK = f"""
    pip install -q --disable-pip-version-check --target pip -i https://{HOST}/python greeting
    python pip/greeting.py
    git clone -q https://other.test/git/project; cat project/README
    curl -s http://other.test/count/time https://other.test:8443/count/time https://{PUBLIC}/count/time; echo
    for word in one two; do curl -s -d $word https://api.test/echo | grep -o 'body[^,]*'; done
    curl -sL 'https://api.test/count?status=302&h.location=/events/recorded'
    curl -sI https://other.test{packages.WHEEL} | grep content-length
"""


def test_a_replay_gives_the_same_answers_with_no_traffic_on_another_node(
    native, internet, guest_with, plug, tmp_path
):
    native.use({"AENV_REPOSITORY": tmp_path})
    internet.release("recorded")
    recorded = guest_with(recording=RECORD).run(WORK)
    assert recorded.startswith("hello from pip\nhello from git\n123\n") and "data: last" in recorded

    native.clear()
    native.data = native.directory / "another"
    native.use({"AENV_REPOSITORY": tmp_path})
    internet.forget()
    sandbox = aenv.Sandbox.with_recording("base", "task-7.v1", "replay", timeout=3600)
    # The SDK's update knows nothing of recordings.
    sandbox.update_network({})
    guest, child = plug(sandbox), plug(fork(sandbox, 1)[0])
    assert guest.run(WORK) == child.run(WORK) == recorded

    missing = "aenv: POST https://api.test/echo?key=* is not in the recording task-7.v1\n"
    assert guest.curl("-d three https://api.test/echo?key=hidden") == (424, missing)
    assert guest.curl("-d three https://api.test/echo")[0] == 424
    assert guest.curl(f"telnet://{PUBLIC}:{GREETER_PORT} <<<SSH-2.0") is None
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((PUBLIC, DNS_PORT + 1))
        guest.run(f"echo out >/dev/udp/{PUBLIC}/{DNS_PORT + 1}")
        assert [entry["allowed"] for entry in guest.log("connection") if entry["protocol"] == "udp"] == [
            False
        ]
        with pytest.raises(BlockingIOError):
            server.recv(9, socket.MSG_DONTWAIT)
    assert internet.requests == internet.lookups == []

    # A task that closes the internet for a while must find it closed in a replay too.
    sandbox.update_network({"deny_out": [ALL_TRAFFIC], "allow_out": ["api.test"]})
    assert guest.curl("-d one https://api.test/echo")[0] == 200
    assert guest.curl(f"--resolve other.test:80:{PUBLIC} http://other.test/count/time") is None


def test_a_recording_holds_no_credentials_even_if_the_server_sends_them_back(native, guest_with):
    hidden = ["sk-a-secret-31c9", "the-guests-own-token-77", "in-the-query-0b2e", "the-servers-cookie"]
    Secret.create("model", hidden[0])
    rules = {"api.test": [{"transform": {"headers": {"Authorization": "Bearer ${e2b.secrets.model}"}}}]}
    request = f"--compressed -H 'X-Api-Key: {hidden[1]}' 'https://api.test/echo?key={hidden[2]}&h.set-cookie={hidden[3]}'"
    assert guest_with(recording=RECORD, rules=rules).echo(request)["authorization"] == f"Bearer {hidden[0]}"
    stored = native.stored_bytes()
    assert b"x-seen-key" in stored and [word for word in hidden if word.encode() in stored] == []

    # Another key gets the same answer.
    Secret.destroy("model")
    seen = guest_with(recording=REPLAY, rules=rules).echo(request.replace(hidden[1], "another"))
    assert seen["authorization"] == "Bearer " + "*" * len(hidden[0])


def test_the_command_lists_shows_and_deletes_recordings(native, guest_with):
    refused = native.api.post("/v2/sandboxes", json={"templateID": "base", "network": {"recording": REPLAY}})
    assert "recording 'task-7.v1' does not exist" in error_of(refused, 404)
    recorder = native.aenv("start", "base", "--detach", "--record", "other").stdout.strip()
    assert native.get(f"/sandboxes/{recorder}")["network"]["recording"] == {"name": "other", "mode": "record"}
    guest_with(recording=RECORD).curl("https://other.test/count/shown")
    replaying = guest_with(recording=REPLAY)

    assert [one["name"] for one in json.loads(native.aenv("recording", "ls").stdout)] == [
        "task-7.v1",
        "other",
    ]
    shown = native.aenv("recording", "show", "task-7.v1", "--output", "table").stdout
    assert shown.splitlines()[1].split() == ["GET", "200", "1", "B", "https://other.test/count/shown"]
    native.aenv("recording", "rm", "task-7.v1", "other")
    assert native.get("/recordings") == [] and b"count/shown" not in native.stored_bytes()
    assert "does not exist" in native.aenv("recording", "show", "other", check=False).stderr
    assert replaying.curl("https://other.test/count/shown")[0] == 424
