"""Tokens, signed URLs, the control and tunnel ports, and requests that are not well formed."""

import socket
import time

import httpx
import pytest


def unauthenticated(method, url, **options):
    return httpx.request(method, url, trust_env=False, **options)


def test_only_health_needs_no_token(daemon):
    assert unauthenticated("GET", f"{daemon.url}/health").status_code == 204
    for path in ["/envs", "/metrics", "/files?path=/proc/version", "/archive?path=/proc"]:
        assert unauthenticated("GET", daemon.url + path).json()["code"] == 401
    for path in ["/process.Process/List", "/filesystem.Filesystem/Stat"]:
        assert unauthenticated("POST", daemon.url + path, json={}).json()["code"] == "unauthenticated"


def test_init_replaces_the_token_and_the_variables(daemon):
    daemon.init(access_token="the-forks", sandbox_id="fork", template_id="base", env={"NEW": "value"})
    assert daemon.http.get("/envs").status_code == 401
    assert daemon.http.get("/envs", headers={"X-Access-Token": "the-forks"}).json() == {
        "NEW": "value",
        "E2B_SANDBOX": "true",
        "E2B_SANDBOX_ID": "fork",
        "E2B_TEMPLATE_ID": "base",
    }


def test_a_signature_covers_one_path_and_one_operation(sandbox, tmp_path):
    path = f"{tmp_path}/a file"
    upload, download = sandbox.upload_url(path), sandbox.download_url(path, use_signature_expiration=600)
    assert unauthenticated("POST", upload, files={"file": b"signed"}).status_code == 200
    assert unauthenticated("GET", download).content == b"signed"
    assert unauthenticated("POST", download, files={"file": b"other"}).status_code == 401
    assert unauthenticated("GET", download.replace("file&", "other&")).status_code == 401

    expired = unauthenticated("GET", sandbox.download_url(path, use_signature_expiration=-10))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/json", b"{"),
        ("application/json", b'{"process": {"pid": -1}}'),
        ("application/connect+json", b""),
        ("application/connect+json", b"\0\0\0"),
        ("application/connect+json", b"\0\xff\xff\xff\xff{}"),
    ],
)
def test_a_malformed_call_is_an_invalid_argument(daemon, content_type, body):
    response = daemon.http.post(
        "/process.Process/Connect", content=body, headers={"Content-Type": content_type}
    )
    assert b'"code":"invalid_argument"' in response.content


def test_the_control_port_reports_what_it_cannot_read(daemon):
    assert daemon.control(b'{"request": "from_the_future"}')["reply"] == "failed"
    assert daemon.control(b'{"request": "init", "from_the_future": 1}')["reply"] == "ready"


def test_a_tunnel_relays_and_passes_on_a_half_close(daemon):
    with socket.create_server(("127.0.0.1", 0)) as service, daemon.dial("tunnel") as tunnel:
        tunnel.sendall(service.getsockname()[1].to_bytes(2, "big") + b"request")
        tunnel.shutdown(socket.SHUT_WR)
        with service.accept()[0] as connection:
            connection.sendall(connection.makefile("rb").read().upper())
        assert tunnel.makefile("rb").read() == b"\0REQUEST"


def test_a_tunnel_to_a_closed_port_is_refused(daemon):
    with socket.socket() as unused, daemon.dial("tunnel") as tunnel:
        unused.bind(("127.0.0.1", 0))
        tunnel.sendall(unused.getsockname()[1].to_bytes(2, "big"))
        assert tunnel.makefile("rb").read() == b"\1"


def test_metrics_describe_the_machine(daemon):
    metrics = daemon.http.get("/metrics").json()
    assert (
        0 < metrics["mem_used"] < metrics["mem_total"] and 0 < metrics["disk_used"] <= metrics["disk_total"]
    )
    assert metrics["cpu_count"] >= 1 and 0 <= metrics["cpu_used_pct"] <= 100


def test_an_idle_daemon_never_wakes(daemon, sandbox, tmp_path, wait_until):
    sandbox.files.watch_dir(str(tmp_path))
    events = daemon.start("cat")
    next(events)

    def sleeps_for_seconds():
        before = daemon.status("voluntary_ctxt_switches")
        time.sleep(3)
        return daemon.status("voluntary_ctxt_switches") == before

    wait_until(sleeps_for_seconds)
