"""What a sandbox has contacted."""

import os
import subprocess

import aenv
from e2b import ALL_TRAFFIC
from e2e import MIB
from internet import GREETER_PORT
from native import OTHER, PUBLIC


def brief(entries, *fields):
    return [tuple(entry[field] for field in fields) for entry in entries]


def test_each_lookup_and_connection_is_there_with_its_verdict_and_bytes(native, internet, guest_with, plug):
    (internet.files / "answers").write_bytes(os.urandom(MIB))
    guest = guest_with(denyOut=[OTHER])
    guest.run("curl -s -o /dev/null https://other.test/answers")
    assert [guest.curl(target) for target in [f"{OTHER}:81", "private.test"]] == [None] * 2
    guest.run(f"echo >/dev/udp/{PUBLIC}/9")
    connections = guest.log("connection")
    assert brief(connections, "host", "address", "port", "protocol", "allowed") == [
        ("other.test", PUBLIC, 443, "tcp", True),
        (None, OTHER, 81, "tcp", False),
        ("private.test", "10.9.9.9", 80, "tcp", False),
        ("other.test", PUBLIC, 9, "udp", True),
    ]
    assert MIB < connections[0]["bytesReceived"] < 1.2 * MIB and 500 < connections[0]["bytesSent"] < MIB / 10
    assert ("other.test", "A", PUBLIC, True) in brief(
        guest.log("lookup"), "host", "recordType", "address", "allowed"
    )

    guest.sandbox.update_network(
        {"deny_out": [ALL_TRAFFIC], "allow_out": ["api.test"], "rules": {"api.test": []}}
    )
    guest.curl("https://api.test/count/log?token=hidden")
    assert [guest.curl(f"{flags} https://answers.test") for flags in ["", f"--connect-to ::{PUBLIC}"]] == [
        None
    ] * 2
    assert brief(guest.log("connection")[4:], "host", "allowed") == [
        ("api.test", True),
        ("answers.test", False),
    ]
    assert brief(guest.log("lookup")[-1:], "host", "allowed") == [("answers.test", False)]
    requests = brief(guest.log("request"), "host", "method", "path", "status", "source", "bytesReceived")
    assert requests == [("api.test", "GET", "/count/log", 200, "server", 1)]

    # The log lasts through a pause, and beyond the sandbox's end.
    guest.sandbox.pause()
    sandbox = aenv.Sandbox.connect(guest.sandbox.sandbox_id)
    plug(sandbox).curl(f"{OTHER}:82")
    sandbox.kill()
    log = sandbox.network_log()
    assert [entry.port for entry in log.entries if entry.kind == "connection"] == [
        443,
        81,
        80,
        9,
        443,
        443,
        82,
    ]
    assert log.dropped == 0 and log.since <= log.entries[0].time <= log.entries[-1].time
    assert (
        "denied" in native.aenv("contacts", sandbox.sandbox_id, "--output", "table").stdout.splitlines()[-1]
    )


def test_lookups_over_tcp_meet_the_same_policy_and_log(guest_with):
    guest = guest_with(denyOut=[ALL_TRAFFIC], allowOut=["api.test"])
    found = guest.run("RES_OPTIONS=use-vc getent ahostsv4 api.test answers.test || true")
    assert {line.split()[0] for line in found.splitlines()} == {PUBLIC}
    lookups = brief(guest.log("lookup"), "host", "allowed")
    assert set(lookups) == {("api.test", True), ("answers.test", False)}
    assert guest.log("connection") == []


def test_a_flood_is_bounded_and_says_so(native, guest_with):
    guest = guest_with()
    guest.curl("https://other.test/count/flood")
    guest.run(f"for _ in $(seq 5000); do echo >/dev/udp/{OTHER}/9; done")
    log = native.get(f"/sandboxes/{guest.sandbox.sandbox_id}/network/log")
    assert len(log["entries"]) <= 2000 and log["dropped"] > 0
    assert ("other.test", 443) in brief(log["entries"], "host", "port")


def test_a_namespace_of_an_earlier_release_gets_todays_rules(native, guest_with):
    guest = guest_with(denyOut=[OTHER])
    earlier = "flush ruleset; table inet aenv { set open { type ipv4_addr; flags interval; }; }"
    subprocess.run(["nsenter", f"--net={guest.namespace}", "nft", earlier], check=True)
    native.restart_server()
    assert guest.run(f"head -1 </dev/tcp/{PUBLIC}/{GREETER_PORT}") == "hello\n" and guest.curl(OTHER) is None
    assert brief(guest.log("connection"), "address", "allowed") == [(PUBLIC, True), (OTHER, False)]
