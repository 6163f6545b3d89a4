"""Secrets, and the rules that put them into requests."""

import hashlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from e2b import ALL_TRAFFIC, Sandbox, Secret
from e2b.exceptions import SecretException, SecretNotFoundException
from e2e import error_of, eventually, fork
from internet import ACCOUNT, GREETER_PORT, PROXY_PORT, TLS_GREETER_PORT, TLS_PROXY_PORT
from native import OTHER, PUBLIC

VALUE = "sk-the-real-value-5b8c1d"


def rule(**headers):
    return [{"transform": {"headers": headers}}]


RULES = {"api.test": rule(Authorization="Bearer ${e2b.secrets.model}")}


@pytest.fixture
def secret(native):
    return Secret.create("model", VALUE)


def sent_key(guest, url="https://api.test/echo"):
    return guest.echo(url).get("authorization")


def test_the_sdk_manages_secrets_and_never_gets_a_value(native):
    made = Secret.create("Model-Key", f"{VALUE}\r\n", {"team": "rl"})
    assert (made.name, made.version, Secret.fill(made)) == ("model-key", 1, "${e2b.secrets.model-key}")
    with pytest.raises(SecretException, match="exists already"):
        Secret.create("MODEL-KEY", "other")
    updated = Secret.update(made.secret_id, VALUE + "2")
    assert (updated.version, updated.metadata, updated.created_at) == (2, {"team": "rl"}, made.created_at)
    assert Secret.update("model-key", VALUE, {"team": "eval"}).metadata == {"team": "eval"}
    assert Secret.get_info("model-key", include_placeholder=False).placeholder is None
    names = {made.name, *(Secret.create(f"more{number}", VALUE).name for number in range(4))}
    pages, listed = Secret.list(limit=2), []
    while pages.has_next:
        listed += pages.next_items()
    assert sorted(info.name for info in listed) == sorted(names)
    assert VALUE not in native.api.get("/secrets").text + native.api.get("/secrets/model-key").text

    for body in [
        {"name": "sec_x", "value": VALUE},
        {"name": "../x", "value": VALUE},
        {"name": "x", "value": f"{VALUE}\nX-More: 1"},
        {"name": "x", "value": VALUE * 1000},
        {"name": "x", "value": [VALUE]},
        {"name": "x", "value": VALUE, "metadata": VALUE},
    ]:
        assert VALUE not in error_of(native.api.post("/secrets", json=body), 400)
    assert (
        Secret.destroy("model-key") and not Secret.destroy(made.secret_id) and not Secret.exists("model-key")
    )
    with pytest.raises(SecretNotFoundException):
        Secret.update("model-key", VALUE)


def test_a_rule_sets_headers_for_its_host_alone_and_changes_live(native, internet, secret, plug):
    rules = RULES | {"*.Wild.test": rule(**{"X-Where": "wild"}), "a.wild.test": rule(**{"X-Exact": "yes"})}
    guest = plug(sandbox := Sandbox.create(timeout=3600, network={"rules": rules}))
    for flag, version in [("--http1.1", "1.1"), ("--http2", "2")]:
        seen = guest.echo(
            f"{flag} -H 'authorization: mine' -H 'Connection: authorization' https://api.test/echo"
        )
        assert (seen["authorization"], seen["version"], seen["host"]) == (
            f"Bearer {VALUE}",
            version,
            "api.test",
        )
    assert sent_key(guest, "https://API.test.:8443/echo") == f"Bearer {VALUE}"
    assert guest.echo("https://b.wild.test/echo")["x-where"] == "wild"
    assert {"x-exact", "x-where"} & guest.echo("https://a.wild.test/echo").keys() == {"x-exact"}

    # TLS to any other host is not opened, and a header never leaves in the clear.
    assert sent_key(guest, f"--cacert {guest.real} https://other.test/echo") is None
    assert sent_key(guest, f"--cacert {guest.real} https://x.api.test/echo") is None
    assert guest.curl(f"--cacert {guest.real} https://api.test/echo") is None
    assert sent_key(guest, "http://api.test/echo") is None
    assert sandbox.get_info().network["rules"]["api.test"] == RULES["api.test"]

    # One connection stays open through all changes.
    program = """import httpx, sys
with httpx.Client() as client:
    for _ in sys.stdin:
        try: print(client.get("https://other.test/echo").text.strip(), flush=True)
        except httpx.TransportError: print(client.get("https://other.test/echo").text.strip(), flush=True)"""
    with guest.start(f"python -c '{program}'", stdin=subprocess.PIPE) as client:

        def ask():
            print(file=client.stdin, flush=True)
            return client.stdout.readline()

        assert "authorization" not in ask()
        sandbox.update_network({"rules": {"other.test": RULES["api.test"]}})
        assert json.loads(ask())["authorization"] == f"Bearer {VALUE}"
        Secret.update("model", "sk-second")
        assert json.loads(ask())["authorization"] == "Bearer sk-second"
        Secret.destroy("model")
        asked = len(internet.requests)
        assert "no secret has the name model" in ask() and len(internet.requests) == asked
        sandbox.update_network({})
        assert "authorization" not in json.loads(ask())


def test_a_guest_cannot_steer_a_secret_to_another_host(native, internet, secret, guest_with):
    key = RULES["api.test"]
    guest = guest_with(rules=RULES | {"forged.test": key, "*.wild.test": key})
    for flag in ["--http1.1", "--http2"]:
        assert guest.curl(f"{flag} -H 'Host: other.test' https://api.test/echo")[0] == 421
        assert guest.curl(f"{flag} -X TRACE https://api.test/echo")[0] == 405
    assert guest.curl("--http1.1 --request-target https://other.test/echo https://api.test/")[0] == 421
    status, why = guest.curl("https://forged.test/echo")
    assert status == 502 and "verified TLS connection to forged.test" in why
    for name in ["private", "loopback"]:
        status, why = guest.curl(f"--resolve {name}.wild.test:443:{PUBLIC} https://{name}.wild.test/echo")
        assert status == 502 and "no sandbox may reach" in why
    assert internet.requests == []

    assert sent_key(guest, "-H 'Host: api.test' https://other.test/echo") is None
    assert (
        sent_key(guest, "-L 'https://api.test/count?status=302&h.location=https://other.test/echo'") is None
    )
    # Nothing listens at the address that the guest chose.
    assert sent_key(guest, f"--resolve api.test:443:{OTHER} https://api.test/echo") == f"Bearer {VALUE}"


def test_a_rule_allows_nothing(internet, secret, guest_with):
    for network, is_allowed in [
        ({"denyOut": [ALL_TRAFFIC], "allowOut": ["api.test"]}, True),
        ({"denyOut": [ALL_TRAFFIC], "allowOut": [PUBLIC, "8.8.8.8"]}, True),
        ({"denyOut": [ALL_TRAFFIC], "allowOut": ["other.test"]}, False),
        ({"denyOut": [ALL_TRAFFIC], "allowOut": [OTHER]}, False),
        ({"denyOut": [PUBLIC]}, False),
    ]:
        internet.forget()
        guest = guest_with(rules=RULES, **network)
        dialled = PUBLIC if is_allowed else OTHER
        answer = guest.curl(f"--resolve api.test:443:{dialled} https://api.test/echo")
        assert (answer is not None, len(internet.requests)) == (is_allowed, is_allowed), network
        assert is_allowed or network["denyOut"] == [PUBLIC] or internet.lookups == []


def test_a_randomized_placeholder_works_only_where_it_is_sent(native, plug):
    secret = Secret.create("model", VALUE, randomized_placeholder=True)
    header = f"Bearer {Secret.fill(secret)}"
    assert "v2." in header and Secret.get_info("model").placeholder == secret.placeholder
    rules = {"api.test": rule(Authorization=header), "other.test": RULES["api.test"]}
    guest = plug(sandbox := Sandbox.create(timeout=3600, network={"rules": rules}))
    assert sent_key(guest, f"-H 'Authorization: {header}' https://api.test/echo") == f"Bearer {VALUE}"
    assert sent_key(guest, "-H 'Authorization: Bearer mine' https://api.test/echo") is None
    assert guest.curl("https://other.test/echo")[0] == 502
    assert "v2." not in native.api.get(f"/sandboxes/{sandbox.sandbox_id}").text


def test_bad_options_are_refused_by_name(native):
    for network, cause in [
        ({"rules": {"*": []}}, "not a domain"),
        ({"rules": {PUBLIC: []}}, "not a domain"),
        ({"rules": {"a.test": [], "A.test": []}}, "twice"),
        ({"rules": {"a.test": rule(Host="b.test")}}, "cannot set the header"),
        ({"rules": {"a.test": rule(A=f"{VALUE}\nB: c")}}, "line break"),
        ({"rules": {"a.test": rule(A="${e2b.identity.tokens.aws}")}}, "only placeholder"),
        ({"rules": {"a.test": rule(A="x" * 70_000)}}, "at most"),
        ({"rules": {"a.test": [{"transfrom": {"headers": {"a": "b"}}}]}}, "transform"),
        ({"egressProxy": {"address": "proxy.test"}}, "HOST:PORT"),
        ({"egressProxy": {"address": "loopback.test:1080"}}, "no sandbox may reach"),
        ({"egressProxy": {"address": "proxy.test:1", "password": VALUE}}, "go together"),
        ({"egressProxy": {"address": "proxy.test:1", "tls": {"enabled": True, "caCert": "x"}}}, "caCert"),
        ({"httpsPorts": [49983]}, "daemon"),
        ({"recording": {"name": "a/b", "mode": "record"}}, "name"),
        ({"recording": {"name": "a", "mode": "play"}}, "record or replay"),
    ]:
        message = error_of(
            native.api.post("/v2/sandboxes", json={"templateID": "base", "network": network}), 400
        )
        assert cause in message and VALUE not in message


def test_streams_pass_unbuffered_and_other_protocols_pass_unread(internet, secret, guest_with):
    guest = guest_with(rules=RULES)
    for flag in ["--http1.1", "--http2"]:
        with guest.start(f"curl -sN {flag} https://api.test/events/{flag}") as stream:
            assert stream.stdout.readline() == "data: first\n"
            internet.release(flag)
            assert stream.stdout.read() == "\ndata: last\n\n"
        (guest.home / "upload").write_bytes(content := os.urandom(3 << 20))
        for how in ["--data-binary @upload", "-T - <upload"]:
            assert (
                guest.echo(f"{flag} {how} https://api.test/echo")["body"]
                == hashlib.sha256(content).hexdigest()
            )

    talk = """from websockets.sync.client import connect
with connect("wss://api.test/socket") as socket:
    for word in "one", "two": socket.send(word); print(socket.recv())"""
    assert guest.run(f"python -c '{talk}'") == "ONE\nTWO\n"
    assert internet.requests[-1].headers["authorization"] == f"Bearer {VALUE}"
    greet = f"exec 3<>/dev/tcp/api.test/{GREETER_PORT}; read -r word <&3; echo $word there >&3; cat <&3"
    assert guest.run(greet) == "HELLO THERE\n"
    secure = f"openssl s_client -quiet -verify_return_error api.test:{TLS_GREETER_PORT}"
    for pause in [0, 2]:
        assert guest.run(f"(sleep {pause}; echo '(hi)') | {secure}") == "hello\n(HI)\n"
    assert sent_key(guest, "--no-alpn https://api.test:8443/echo") == f"Bearer {VALUE}"


def test_rules_follow_the_sandbox_and_no_file_holds_a_secret(native, secret, plug):
    literal = "a-literal-token-90aa31"
    network = {"rules": {"api.test": rule(Authorization="${e2b.secrets.model}", Other=literal)}}
    sandbox = Sandbox.create(timeout=3600, network=network)
    snapshot = native.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", 201)["snapshotID"]
    (child,) = fork(sandbox, 1)
    sandbox.pause()
    guests = [
        plug(each) for each in [sandbox.connect(timeout=3600), child, Sandbox.create(snapshot, timeout=3600)]
    ]
    assert [sent_key(guest) for guest in guests] == [VALUE] * 3
    native.restart_server()
    assert [sent_key(guest) for guest in guests] == [VALUE] * 3

    # A rewind keeps the rules, and does not bring back those that were taken away.
    child.update_network({})
    for each in [sandbox, child]:
        native.post(f"/sandboxes/{each.sandbox_id}/rewind", 200, snapshotID=snapshot, timeout=3600)
    assert [sent_key(guest) for guest in guests[:2]] == [VALUE, None]

    sandbox.pause()
    native.get(f"/snapshots/{snapshot}", wait="stored")
    told = native.api.get("/metrics").text + native.log() + json.dumps(guests[0].log("request"))
    told += native.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").text
    stored = native.stored_bytes()
    assert b"api.test" in stored
    for hidden in [VALUE, literal]:
        assert hidden not in told and hidden.encode() not in stored


def test_the_gateway_has_no_privileges_and_is_started_again(native, secret, guest_with):
    guest = guest_with(rules=RULES)
    assert sent_key(guest)
    process = Path(f"/proc/{native.gateway()}")
    for thread in process.glob("task/*"):
        status = dict(line.split(":\t") for line in (thread / "status").read_text().splitlines())
        assert "0" not in status["Uid"].split() + status["Gid"].split()
        assert (int(status["CapPrm"], 16), status["NoNewPrivs"]) == (0, "1")
    assert os.readlink(process / "root") == str(native.data / "packages")
    assert os.readlink(process / "ns/net") != os.readlink("/proc/self/ns/net")
    assert b"AENV" not in (process / "environ").read_bytes()

    os.kill(native.gateway(), signal.SIGKILL)
    eventually(lambda: not process.exists())
    assert sent_key(guest) == f"Bearer {VALUE}"


@pytest.mark.parametrize("settings", [{"AENV_UPSTREAM_TIMEOUT": "2"}])
def test_a_bad_server_or_request_gets_a_clear_error_and_harms_no_other(native, internet, secret, guest_with):
    guest, other = guest_with(rules=RULES), guest_with(rules=RULES)
    # Nobody reads this one.
    endless = guest.start("exec curl -s https://api.test/endless")
    try:
        assert guest.curl("https://api.test/echo?wait=never") == (
            504,
            "aenv: api.test did not answer within 2 s\n",
        )
        status, why = guest.curl("https://api.test:444/echo")
        assert status == 502 and "cannot connect to api.test:444: Connection refused" in why
        status, why = guest.curl(f"https://api.test:{GREETER_PORT}/")
        assert status == 502 and "verified TLS" in why
        oversized = 'httpx.get("https://api.test/echo", headers={"a": "x" * 100_000}).status_code'
        assert guest.run(f"python -c 'import httpx; print({oversized})'") == "431\n"
        assert sent_key(other) == f"Bearer {VALUE}"
        assert (
            int(Path(f"/proc/{native.gateway()}/status").read_text().split("RssAnon:")[1].split()[0]) < 50_000
        )
    finally:
        endless.kill()
        endless.communicate()
    assert [entry["status"] for entry in guest.log("request") if entry["error"]][:3] == [504, 502, 502]


@pytest.mark.parametrize("settings", [{"AENV_PRIVATE_ENDPOINT": "model.internal=http://127.0.0.1:7801"}])
def test_the_private_endpoint_is_reached_through_the_gateway_alone(native, internet, secret, guest_with):
    relay = "require('net').createServer(c => c.pipe(require('net').connect(8000, process.argv[1])).pipe(c))"
    node = native.program.parents[1] / "nodejs/bin/node"
    command = [node, "-e", f"{relay}.listen(7801, '127.0.0.1', () => console.log())", PUBLIC]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            guest = guest_with(rules={"model.internal": RULES["api.test"]})
            for url in ["http://model.internal:8000/echo", "https://model.internal/echo"]:
                assert sent_key(guest, url) == f"Bearer {VALUE}"
            assert sent_key(plain := guest_with(), "http://model.internal/echo") is None
            assert plain.curl("http://169.254.0.22:7801/echo") is None
            assert plain.curl("-H 'Host: other.test' http://model.internal/echo") is None
            for allowed in ["model.internal", "other.test"]:
                closed = guest_with(denyOut=[ALL_TRAFFIC], allowOut=[allowed])
                answer = closed.curl("--resolve model.internal:80:192.0.2.254 http://model.internal/echo")
                assert (answer is not None) == (allowed == "model.internal")
            assert "model.internal" not in internet.lookups
        finally:
            server.kill()


def test_an_egress_proxy_carries_all_tcp_or_nothing_passes(native, internet, secret, plug):
    proxy = {"address": f"proxy.test:{PROXY_PORT}", "username": ACCOUNT[0], "password": ACCOUNT[1]}
    guest = plug(sandbox := Sandbox.create(timeout=3600, network={"egress_proxy": proxy}))
    assert guest.curl("https://other.test/count/a") == (200, "1")
    assert guest.run(f"head -1 </dev/tcp/{PUBLIC}/{GREETER_PORT}") == "hello\n"
    assert internet.tunnels == [(PUBLIC, 443), (PUBLIC, GREETER_PORT)]
    assert sandbox.get_info().network["egress_proxy"] == {"address": proxy["address"], "username": ACCOUNT[0]}
    assert ACCOUNT[1].encode() not in native.stored_bytes()

    internet.forget()
    secure = proxy | {"address": f"{PUBLIC}:{TLS_PROXY_PORT}"}
    secure["tls"] = {"server_name": "proxy.test", "ca_cert": guest.real.read_text()}
    sandbox.update_network(
        {"egress_proxy": secure, "rules": RULES, "deny_out": [ALL_TRAFFIC], "allow_out": ["api.test"]}
    )
    assert sent_key(guest) == f"Bearer {VALUE}"
    assert guest.curl(f"--resolve other.test:443:{PUBLIC} https://other.test/echo") is None
    assert internet.tunnels == [("api.test", 443)]

    internet.forget()
    for broken in [
        proxy | {"password": "wrong"},
        proxy | {"address": "proxy.test:1"},
        secure | {"tls": {"ca_cert": guest.ours.read_text()}},
    ]:
        sandbox.update_network({"egress_proxy": broken, "rules": RULES})
        status, why = guest.curl("https://api.test/echo")
        assert status == 502 and "egress proxy" in why and "wrong" not in why
        assert guest.curl("http://other.test/echo") is None
    assert internet.requests == []
