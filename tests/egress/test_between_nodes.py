"""Secrets, rules and recordings in a cluster of two native nodes."""

import contextlib

import pytest
from cluster import Gateway, Service
from e2b import Sandbox, Secret
from e2e import eventually
from native import NativeNode

ETCD = "http://127.0.0.1:7879"
SHARED = {"AENV_ETCD": ETCD, "AENV_CLUSTER_SECRET": "a-secret-of-the-cluster-of-enough-length"}


def member(name, number, tmp_path):
    own = {
        "AENV_NODE_ID": name,
        "AENV_LINK_RANGE": f"10.{number}.0.0/16",
        "AENV_REPOSITORY": tmp_path / "shared",
    }
    return SHARED | own


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "shared").mkdir()
    urls = [
        "--listen-client-urls",
        ETCD,
        "--advertise-client-urls",
        ETCD,
        "--listen-peer-urls",
        "http://127.0.0.1:7880",
    ]
    etcd = Service(tmp_path / "etcd.log", f"{ETCD}/health", ["etcd", "--data-dir", tmp_path / "etcd", *urls])
    etcd.start()
    etcd.wait()
    yield member("first", 213, tmp_path)
    etcd.kill()


def test_a_sandbox_that_moves_keeps_its_rules_and_its_trust(native, internet, plug, tmp_path):
    with contextlib.ExitStack() as cleanup:
        (gateway := Gateway(tmp_path, 7810, SHARED)).start()
        cleanup.callback(gateway.kill)
        eventually(lambda: gateway.wait() or gateway.api.get("/health").is_success)
        Secret.create("model", "sk-first-value", api_url=gateway.url)
        rules = {"api.test": [{"transform": {"headers": {"X-Key": "${e2b.secrets.model}"}}}]}
        network = {"rules": rules, "recording": {"name": "moved", "mode": "record"}}
        made = gateway.post("/v2/sandboxes", 201, templateID="base", timeout=3600, network=network)
        before = plug(sandbox := Sandbox.connect(made["sandboxID"], timeout=3600, **gateway.options))
        assert before.echo("https://api.test/echo")["x-key"] == "sk-first-value"

        (second := NativeNode(internet, 7820)).use(member("second", 214, tmp_path))
        cleanup.callback(second.remove)
        eventually(lambda: len(gateway.get("/nodes")) == 2)
        eventually(lambda: gateway.post("/nodes/first/drain", 200)["remaining"] == [])
        after = plug(sandbox.connect(timeout=3600), second)
        assert after.echo(f"--cacert {before.ours} https://api.test/echo/moved")["x-key"] == "sk-first-value"
        native.post("/secrets/model", 200, value="sk-second-value")
        eventually(lambda: after.echo("https://api.test/echo")["x-key"] == "sk-second-value")

        assert gateway.get("/recordings/moved")["exchangeCount"] == 2
        paths = {
            entry["path"] for entry in gateway.get(f"/sandboxes/{sandbox.sandbox_id}/network/log")["entries"]
        }
        assert "/echo/moved" in paths
