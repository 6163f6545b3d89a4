"""A node with an extension, limits and defaults that its operator chose."""

import json
import time

import pytest
from e2b import RateLimitException, Sandbox
from e2e import error_of, eventually

pytestmark = pytest.mark.profile("operated")


def test_the_extension_hears_of_each_run_and_can_refuse(node, extension):
    def started(kind, params):
        hook, body = extension()
        assert (hook, body["customExtensionParams"]) == (kind, params)
        assert {"networkNamespacePath", "hostInteractionIp"} <= set(body)
        return ["stop", {name: body[name] for name in ["sandboxId", "sandboxInstanceId"]}]

    created = node.post("/v2/sandboxes", 201, templateID="base", customExtensionParams={"vpn": "a"})
    path, first = f"/sandboxes/{created['sandboxID']}", started("start-resume", {"vpn": "a"})
    patched = {"patched": {"vpn": "b"}}
    assert node.api.patch(f"{path}/custom-extension-params", json={"vpn": "b"}).json() == patched
    assert extension() == ["patch-params", {"sandboxId": created["sandboxID"], "patch": {"vpn": "b"}}]
    assert "403" in error_of(node.api.patch(f"{path}/custom-extension-params", json={"refuse": 1}), 500)
    extension()
    assert node.get(f"{path}/custom-extension-params") == patched

    node.post(f"{path}/pause", 204, memory=False)
    assert extension() == first
    error_of(node.api.patch(f"{path}/custom-extension-params", json={}), 409)
    node.post(f"{path}/resume", 201, timeout=600)
    second = started("start-fresh", patched)
    assert second != first
    assert "from.hook=1" in Sandbox.connect(created["sandboxID"]).files.read("/proc/cmdline")

    snapshot = node.post(f"{path}/snapshots", 201)["snapshotID"]
    node.post("/v2/sandboxes", 201, templateID=snapshot)
    started("start-resume", patched)
    node.api.delete(path)
    assert extension() == second

    refused = node.api.post(
        "/v2/sandboxes", json={"templateID": "base", "customExtensionParams": {"refuse": 1}}
    )
    assert "start-resume" in error_of(refused, 500)
    assert started("start-resume", {"refuse": 1}) == extension()
    assert len(node.get("/v2/sandboxes")) == 1


def test_limits_and_defaults_hold(node, extension, create):
    assert [key["name"] for key in node.get("/api-keys")] == ["configured", "configured"]
    assert "3600" in error_of(
        node.api.post("/v2/sandboxes", json={"templateID": "base", "timeout": 3601}), 400
    )
    first = create()
    assert node.get(f"/sandboxes/{first.sandbox_id}")["lifecycle"]["onTimeout"] == "pause"
    results = first.fork(count=3)
    assert sorted(type(result).__name__ for result in results) == ["RateLimitException", "Sandbox", "Sandbox"]
    with pytest.raises(RateLimitException, match="maximum number of concurrent"):
        create()

    # Nobody has asked for its metrics, and a paused guest gives none.
    time.sleep(2)
    first.pause()
    assert first.get_metrics()
    create()
    error_of(node.api.post(f"/v2/sandboxes/{first.sandbox_id}/connect"), 429)

    described = eventually(lambda: node.get("/nodes/node-7"), lambda seen: not seen["sandboxStartingCount"])
    assert (described["sandboxCount"], described["sandboxPausedCount"]) == (3, 1)
    assert described["metrics"]["allocatedMemoryBytes"] == 3 << 30
    assert (
        json.loads([line for line in node.log().splitlines() if "listening on" in line][-1])["level"]
        == "INFO"
    )


def test_a_node_that_is_short_of_memory_answers_429_and_its_sandboxes_run_on(
    node, extension, create, sandbox
):
    paused = create()
    paused.pause()
    available = int(node.shell("grep MemAvailable /proc/meminfo").split()[1]) >> 10
    node.shell(f"fallocate --length {available - 4800 + 100}M /dev/shm/hog")
    try:
        fork = f"/sandboxes/{sandbox.sandbox_id}/fork"
        for path in ["/v2/sandboxes", fork, f"/sandboxes/{paused.sandbox_id}/connect"]:
            body = {"templateID": "base"} if path == "/v2/sandboxes" else {}
            message = error_of(node.api.post(path, json=body), 429)
            assert "maximum number of concurrent" in message and "MiB of memory" in message
        assert sandbox.commands.run("echo fine").stdout == "fine\n"
    finally:
        node.shell("rm /dev/shm/hog")
    eventually(lambda: node.api.post(fork).status_code == 201)
