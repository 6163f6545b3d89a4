"""Traffic to a sandbox's ports."""

import hashlib
import os
import socket
import time

import pytest
from e2b import SandboxNotRunningException
from e2e import MIB, TIMEOUT, error_of, eventually, routing, run
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect


def test_every_way_of_addressing_reaches_a_port_on_the_guests_loopback(node, web):
    agentenv = {"X-AgentENV-Sandbox-Id": web.sandbox_id, "X-AgentENV-Target-Port": "8000"}
    host = web.get_host(8000)
    assert host == f"8000-{web.sandbox_id}.localhost:{node.port}"
    ways = [
        ("/sandboxes?a=%20", routing(web, 8000)),
        ("/sandboxes?a=%20", agentenv),
        ("/proxy/sandboxes?a=%20", agentenv),
        ("/sandboxes?a=%20", {"Host": host}),
    ]
    body = os.urandom(MIB)
    for client in [node.api, node.anonymous]:
        for path, headers in ways:
            seen = client.put(path, headers=headers, content=iter([body[:7], body[7:]])).json()
            assert (seen["method"], seen["target"]) == ("PUT", "/sandboxes?a=%20")
            assert seen["sha256"] == hashlib.sha256(body).hexdigest()
            assert (seen["headers"]["x-forwarded-uri"], seen["headers"]["x-forwarded-proto"]) == (
                path,
                "http",
            )
            assert not [name for name in seen["headers"] if "sandbox" in name or name == "x-api-key"]
    assert seen["headers"]["host"] == seen["headers"]["x-forwarded-host"] == host


def test_events_arrive_as_they_are_sent_and_a_slow_reader_slows_the_guest(node, web):
    headers = routing(web, 8000)
    with node.anonymous.stream("GET", "/events", headers=headers) as response:
        lines = filter(None, response.iter_lines())
        assert next(lines) == "data: first"
        node.anonymous.get("/release", headers=headers)
        assert list(lines) == ["data: second"]

    def poured():
        return node.anonymous.get("/", headers=headers).json()["poured"]

    def growth():
        before = poured()
        time.sleep(1)
        return poured() - before

    with node.anonymous.stream("GET", "/flood", headers=headers) as response:
        eventually(growth, lambda grown: grown == 0)
        # All of it is in socket buffers.
        stalled_at, received = poured(), 0
        assert 0 < stalled_at < 48 * MIB
        for chunk in response.iter_raw():
            if (received := received + len(chunk)) > stalled_at + MIB:
                break
    eventually(poured, lambda count: count == -1)


def test_a_websocket_outlasts_a_fork_and_closes_with_its_sandbox(node, web):
    stream = socket.create_connection(("127.0.0.1", node.port))
    with connect(f"ws://{web.get_host(8000)}/socket", sock=stream, open_timeout=TIMEOUT) as websocket:
        for message in ["text", b"\0\xff"]:
            websocket.send(message)
            assert websocket.recv() == message
            web.fork()
        web.kill()
        with pytest.raises(ConnectionClosed):
            websocket.recv(timeout=TIMEOUT)


def test_closed_ports_and_paused_or_dead_sandboxes_get_the_answers_that_the_sdks_know(node, web):
    def answer(port, path="/"):
        response = node.anonymous.get(path, headers=routing(web, port))
        assert response.status_code == 502
        return response.json()

    common = {"sandboxId": web.sandbox_id, "code": 502}
    assert answer(8001) == common | {"message": "The sandbox is running but port is not open", "port": 8001}
    assert "no valid answer" in answer(8000, "/garbage")["message"]
    error_of(node.anonymous.get("/", headers=routing(web, 65536)), 400)

    sleeper = web.commands.run("sleep 1000", background=True, timeout=0)
    web.pause()
    assert answer(8000) == common | {"message": "The sandbox was not found", "reason": "it is paused"}
    with pytest.raises(SandboxNotRunningException, match="paused"):
        sleeper.wait()
    assert sleeper.pid in [process.pid for process in web.connect().commands.list()]

    web.kill()
    assert answer(8000) == common | {"message": "The sandbox was not found", "reason": "it was killed"}
    with pytest.raises(SandboxNotRunningException):
        run(web, "true")


def test_traffic_resumes_a_sandbox_that_opted_in(node, create, template):
    options = {"lifecycle": {"on_timeout": "pause", "auto_resume": True}}
    sandbox = create(template("web.py"), network={"mask_request_host": "app.test:${PORT}"}, **options)
    sandbox.set_timeout(0)
    eventually(lambda: sandbox.get_info().state == "paused")
    # Neither a stranger at the daemon's port nor a health probe wakes it.
    error_of(node.anonymous.get("/envs", headers=routing(sandbox, 49983)), 401)
    error_of(node.anonymous.get("/health", headers=routing(sandbox, 49983)), 502)
    assert sandbox.get_info().state == "paused"

    assert (
        node.anonymous.get("/", headers=routing(sandbox, 8000)).json()["headers"]["host"] == "app.test:8000"
    )
    assert sandbox.get_info().end_at.timestamp() > time.time() + 3000
    sandbox.pause()
    assert run(sandbox, "echo awake") == "awake\n"

    sandbox.pause(keep_memory=False)
    error_of(node.anonymous.get("/", headers=routing(sandbox, 8000)), 502)
