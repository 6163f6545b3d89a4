"""API keys, each sandbox's tokens, signed URLs and TLS."""

import asyncio
import socket
import ssl

import httpx
import pytest
from e2e import DATA, TIMEOUT, error_of, eventually, fork, routing, self_signed
from websockets.sync.client import connect


def test_keys_are_issued_and_revoked_and_never_reach_a_guest(node, web):
    issued = node.post("/api-keys", 201, name="ci")
    key = issued.pop("key")
    assert issued in node.get("/api-keys")
    spellings = [{"X-API-Key": key}, {"Authorization": f"Bearer {key}"}]

    def seen_by_guest(headers):
        return node.anonymous.get("/", headers=routing(web, 8000) | headers).text

    for headers in spellings:
        assert node.anonymous.get("/v2/sandboxes", headers=headers).status_code == 200
        assert key not in seen_by_guest(headers)
    assert node.api.delete(f"/api-keys/{issued['id']}").status_code == 204
    for headers in [*spellings, {"X-API-Key": node.key[:-1]}, {"X-API-Key": ""}]:
        error_of(node.anonymous.get("/v2/sandboxes", headers=headers), 401)
        assert key not in seen_by_guest(headers)
    assert "the guest's own" in seen_by_guest({"X-API-Key": "the guest's own"})

    (last,) = node.get("/api-keys")
    assert "last key" in error_of(node.api.delete(f"/api-keys/{last['id']}"), 409)
    assert key not in node.log() + node.shell(f"cat {DATA}/api-keys/*")


def test_one_sandboxs_tokens_are_refused_by_another(node, create, template):
    parent = create(template("web.py"), network={"allow_public_traffic": False})
    family = [parent, *fork(parent, 1)]
    details = [node.get(f"/sandboxes/{member.sandbox_id}") for member in family]
    doors = [
        (49983, "/envs", "X-Access-Token", "envdAccessToken", 401),
        (8000, "/", "E2B-Traffic-Access-Token", "trafficAccessToken", 403),
    ]
    for member in family:
        for port, path, header, field, refusal in doors:
            error_of(node.anonymous.get(path, headers=routing(member, port)), refusal)
            for detail in details:
                response = node.anonymous.get(path, headers=routing(member, port) | {header: detail[field]})
                is_own = detail["sandboxID"] == member.sandbox_id
                assert response.status_code == (200 if is_own else refusal)
                assert detail[field] not in response.text + node.log()
    # An API key stands in for the access token, and no token is an API key.
    assert node.api.get("/envs", headers=routing(parent, 49983)).json()["E2B_SANDBOX_ID"] == parent.sandbox_id
    error_of(node.anonymous.get("/nodes", headers={"X-API-Key": details[0]["envdAccessToken"]}), 401)

    # Inside the child, the parent's token has stopped working too.
    probe = "curl -so /dev/null -w '%{http_code}' -H \"X-Access-Token: $TOKEN\" localhost:49983/envs"
    assert family[1].commands.run(probe, envs={"TOKEN": details[0]["envdAccessToken"]}).stdout == "401"


def test_only_the_older_route_leaves_a_daemon_open_and_only_if_asked(node):
    refusal = node.api.post("/v2/sandboxes", json={"templateID": "base", "secure": False})
    assert "always has a token" in error_of(refusal, 400)
    for path, body, status in [
        ("/sandboxes", {"secure": False}, 200),
        ("/sandboxes", {}, 401),
        ("/v2/sandboxes", {}, 401),
    ]:
        created = node.post(path, 201, templateID="base", timeout=600, **body)
        assert ("envdAccessToken" in created) == (status == 401)
        assert (
            node.anonymous.get("/envs", headers={"E2b-Sandbox-Id": created["sandboxID"]}).status_code
            == status
        )


def test_a_signed_url_finds_its_sandbox_and_opens_one_file_for_a_time(node, create):
    first, second = create(), create()
    for sandbox in [first, second]:
        upload = node.anonymous.post(
            sandbox.upload_url("a b+c.txt"), files={"file": sandbox.sandbox_id.encode()}
        )
        assert upload.status_code == 200, upload.text
    for sandbox in [first, second]:
        url = sandbox.download_url("a b+c.txt", use_signature_expiration=3600)
        assert node.anonymous.get(url).text == sandbox.sandbox_id
    assert node.anonymous.get(url, headers={"Range": "bytes=1-3"}).text == second.sandbox_id[1:4]

    error_of(node.anonymous.post(url, files={"file": b"overwritten"}), 401)
    error_of(node.anonymous.get(url, headers=routing(first, 49983)), 401)
    for name, value in [
        ("path", "/etc/shadow"),
        ("username", "root"),
        ("signature_expiration", "99999999999"),
    ]:
        error_of(node.anonymous.get(httpx.URL(url).copy_set_param(name, value)), 401)
    expired = node.anonymous.get(second.download_url("a b+c.txt", use_signature_expiration=-60))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}
    second.kill()
    error_of(node.anonymous.get(url), 401)


def test_a_network_option_that_would_not_be_enforced_is_refused(node):
    options = {
        "egressProxy": {"address": "127.0.0.1:1080"},
        "exposeLocalhostPorts": False,
        "allowPublicTrafic": False,
    }
    for name, value in options.items():
        response = node.api.post("/v2/sandboxes", json={"templateID": "base", "network": {name: value}})
        assert name in error_of(response, 400)
    assert node.get("/v2/sandboxes") == []


@pytest.mark.profile("operated")
async def test_tls_carries_hundreds_of_streams_on_one_connection_and_websockets(
    node, extension, certificate, web
):
    trust = ssl.create_default_context(cafile=certificate[0])
    limits, url = httpx.Limits(max_connections=1), f"https://127.0.0.1:{node.port}"
    async with httpx.AsyncClient(
        base_url=url, verify=trust, http2=True, limits=limits, timeout=TIMEOUT
    ) as client:
        answers = await asyncio.gather(
            *[client.get("/nodes", headers={"X-API-Key": node.key}) for _ in range(200)]
        )
        assert {(answer.http_version, answer.status_code) for answer in answers} == {("HTTP/2", 200)}
        cookies = [*routing(web, 8000).items(), ("cookie", "a=1"), ("cookie", "b=2")]
        seen = (await client.post("/", headers=cookies, content=b"body")).json()["headers"]
        assert (seen["cookie"], seen["x-forwarded-proto"], seen["host"]) == ("a=1; b=2", "https", url[8:])

    host = web.get_host(8000)
    assert host == f"8000-{web.sandbox_id}.sbx.test"
    stream, trust = (
        socket.create_connection(("127.0.0.1", node.port)),
        ssl.create_default_context(cafile=certificate[0]),
    )
    with connect(f"wss://{host}/socket", sock=stream, ssl=trust, open_timeout=TIMEOUT) as websocket:
        websocket.send("secret")
        assert websocket.recv() == "secret"


@pytest.mark.full
def test_with_a_certificate_plain_http_is_refused_and_a_renewal_needs_no_restart(node, profiles, certificate):
    def install(text):
        node.aenv("debug", "shell", "--", "tee", f"{DATA}/tls.pem", input=text)

    def served():
        return ssl.get_server_certificate(("127.0.0.1", node.port))

    cert, key = (path.read_text() for path in certificate)
    install("\ufeff" + (cert + key).replace("\n", "\r\n"))
    node.use(profiles["ublk"] | {"AENV_TLS_CERT": f"{DATA}/tls.pem", "AENV_TLS_KEY": f"{DATA}/tls.pem"})
    try:
        assert "https://" in error_of(node.api.get("/v2/sandboxes"), 400)
        assert served() == cert
        install("half written")
        node.shell(f"kill -HUP $(<{DATA}/server.pid)")
        eventually(lambda: "keeping the old TLS certificate" in node.log())
        assert served() == cert
        renewed = self_signed(certificate[0].parent / "renewed")
        install(renewed[0].read_text() + renewed[1].read_text())
        node.shell(f"kill -HUP $(<{DATA}/server.pid)")
        eventually(lambda: served() == renewed[0].read_text())
    finally:
        node.use(profiles["ublk"])
