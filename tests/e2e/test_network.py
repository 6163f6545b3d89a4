"""What sandboxes reach. Every target is `programs/world.py`, in a namespace that the test makes."""

import contextlib
import ipaddress
import subprocess

import pytest
from e2b import ALL_TRAFFIC, Sandbox
from e2e import PROGRAMS, error_of, eventually, fork, run, serve

NODE, PUBLIC, OTHER = "203.0.113.1", "203.0.113.10", "203.0.113.20"
PRIVATE = ["10.1.2.3", "100.64.0.7", "169.254.7.7", "172.16.0.7", "192.168.0.7"]
# The node's settings open the one, and close the other.
OPENED, CLOSED = "192.168.77.7", "198.51.100.7"
PUBLIC_V6 = "2001:db8:1::2"
ADDRESSES = [PUBLIC, OTHER, OPENED, CLOSED, *PRIVATE]
CURL_TIMED_OUT = "28"

BUILD_WORLD = f"""
ip netns add world
ip -batch - <<END
link add world type veth peer name node netns world
address add {NODE}/24 dev world
address add 2001:db8:1::1/64 dev world nodad
link set world up
{"".join(f"route add {address} dev world{chr(10)}" for address in ADDRESSES)}
END
ip -netns world -batch - <<END
{"".join(f"address add {address} dev node{chr(10)}" for address in ADDRESSES)}
address add {PUBLIC_V6}/64 dev node nodad
link set node up
route add default dev node
END
echo nameserver {PUBLIC} >/run/resolv.conf
mount --bind /run/resolv.conf /etc/resolv.conf
cat >/run/world.pem
"""


@contextlib.contextmanager
def servers(node, address, *prefix):
    program = ["python3", "-c", (PROGRAMS / "world.py").read_text(), address, NODE, "/run/world.pem"]
    command = node.command("debug", "shell", "--", *prefix, *program)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        yield


@pytest.fixture
def world(node, certificate):
    node.aenv(
        "debug", "shell", "--", "bash", "-ec", BUILD_WORLD, input="".join(p.read_text() for p in certificate)
    )
    try:
        # The node serves too, so that its being closed means something.
        with servers(node, PUBLIC, "ip", "netns", "exec", "world"), servers(node, NODE):
            yield
    finally:
        node.shell("umount /etc/resolv.conf; ip link delete world; ip netns delete world")


def curl(*targets):
    """A script that prints a line for each target: curl's status, and what it got."""
    return "".join(f'got=$(curl -sgm 60 {target}); echo "$? $got"\n' for target in targets)


def answers(output):
    """What each target answered, or None where it was refused. None of them may hang."""
    lines = [line.partition(" ") for line in output.splitlines()]
    assert CURL_TIMED_OUT not in [status for status, _, _ in lines], output
    return [body if status == "0" else None for status, _, body in lines]


def fetch(sandbox, *targets):
    return answers(run(sandbox, curl(*targets)))


def test_the_internet_is_open_and_the_node_its_neighbours_and_private_ranges_are_not(node, world, create):
    # Asking for a closed range does not open it.
    sandbox = create(network={"allow_out": [ALL_TRAFFIC, "::/0", *PRIVATE]})
    assert fetch(sandbox, "a.test", OTHER, OPENED) == [PUBLIC, OTHER, OPENED]
    whole = "python3 -c 'import sys; print(sys.stdin.buffer.read() == bytes(range(256)) * (1 << 15))'"
    assert run(sandbox, f"curl -s {PUBLIC}/big | {whole}") == "True\n"

    serve(create(), "connections.py", PUBLIC)
    listing = node.shell("ip -4 -brief address | grep ^aenv")
    links = [ipaddress.ip_interface(line.split()[2]).ip for line in listing.splitlines()]
    closed = [*PRIVATE, CLOSED, f"[{PUBLIC_V6}]", NODE, links[0]]
    assert None not in answers(node.shell(curl(*closed))), "the node itself reaches each"
    assert fetch(sandbox, *closed, "169.254.0.22") == [None] * (len(closed) + 1)

    # The far end of one of the links is the neighbour, which listens on 7001.
    ends = " ".join(f"{link + 1}/7001" for link in links)
    dial = f"for end in {ends} {PUBLIC}/80; do true 2>/dev/null >/dev/tcp/$end && echo $end; done"
    assert run(sandbox, dial) == f"{PUBLIC}/80\n"


@pytest.mark.parametrize(
    "request_body",
    [
        {"allow_internet_access": False},
        {"allowInternetAccess": False},
        {"network": {"denyOut": [ALL_TRAFFIC]}},
    ],
)
def test_every_way_of_saying_no_internet_holds(node, world, request_body):
    created = node.post("/v2/sandboxes", 201, templateID="base", timeout=3600, **request_body)
    assert fetch(Sandbox.connect(created["sandboxID"]), PUBLIC, OPENED, "a.test") == [None] * 3


def test_address_rules_change_live_and_last_through_pause_and_fork(node, world, create):
    sandbox = create(network={"deny_out": [OTHER]})
    assert fetch(sandbox, PUBLIC, OTHER) == [PUBLIC, None]
    for policy, expected in [
        ({"deny_out": ["203.0.113.0/28"]}, [None, OTHER]),
        ({"deny_out": [ALL_TRAFFIC, PUBLIC], "allow_out": ["203.0.113.0/28"]}, [PUBLIC, None]),
        ({"allow_internet_access": False}, [None, None]),
        ({}, [PUBLIC, OTHER]),
        ({"allow_internet_access": False, "allow_out": [OTHER]}, [None, OTHER]),
    ]:
        sandbox.update_network(policy)
        assert fetch(sandbox, PUBLIC, OTHER) == expected, policy

    for refused, cause in [
        ({"denyOut": ["a.test"]}, "domains can only be allowed"),
        ({"allowOut": ["a.test"]}, "0.0.0.0/0"),
        ({"allowOut": ["10.0.0.0/33"]}, "10.0.0.0/33"),
    ]:
        assert cause in error_of(node.api.put(f"/sandboxes/{sandbox.sandbox_id}/network", json=refused), 400)
        assert cause in error_of(
            node.api.post("/v2/sandboxes", json={"templateID": "base", "network": refused}), 400
        )

    child, sibling = fork(sandbox, 2)
    sibling.update_network({})
    sandbox.pause()
    sandbox.connect()
    assert [fetch(each, PUBLIC, OTHER) for each in [sandbox, child, sibling]] == [[None, OTHER]] * 2 + [
        [PUBLIC, OTHER]
    ]


def test_domains_are_allowed_by_name(world, create, certificate):
    sandbox = create(network={"deny_out": [ALL_TRAFFIC], "allow_out": ["a.test", "*.sbx.test"]})
    sandbox.files.write("ca.pem", certificate[0].read_text())
    (child,) = fork(sandbox, 1)
    # The second asks for an allowed name at another address, and gets the name's own.
    allowed = ["a.test", f"-H 'Host: a.test' {OTHER}", "--cacert ca.pem https://x.sbx.test"]
    refused = ["b.test", "sbx.test", "node.sbx.test", PUBLIC, f"-k https://{PUBLIC}"]
    refused += [f"-k --resolve b.test:443:{PUBLIC} https://b.test"]
    assert fetch(child, *allowed, *refused) == [PUBLIC] * len(allowed) + [None] * len(refused)
    assert run(child, "getent hosts b.test || echo unknown") == "unknown\n"

    child.update_network({"deny_out": [ALL_TRAFFIC], "allow_out": ["b.test"], "dns_servers": [OTHER]})
    assert fetch(child, "a.test", "b.test", OTHER) == [None, PUBLIC, OTHER]


def test_forged_sources_and_ipv6_go_nowhere(world, sandbox):
    forged = {NODE: PUBLIC, OPENED: PUBLIC, "192.0.2.77": PUBLIC, "2001:db8:1::77": PUBLIC_V6}
    sandbox.files.write(
        "send.py",
        f"""import socket
for source, target in {[*forged.items(), ("169.254.0.21", PUBLIC)]}:
    sender = socket.socket(socket.AF_INET6 if ":" in source else socket.AF_INET, socket.SOCK_DGRAM)
    sender.bind((source, 0))
    sender.sendto(source.encode(), (target, 9))
""",
    )
    script = f"""set -e; echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6; curl -s {PUBLIC}
        for address in {" ".join(forged)}; do ip address add $address dev eth0 nodad 2>/dev/null; done
        ip -6 route add {PUBLIC_V6} dev eth0; ip neighbour add {PUBLIC_V6} lladdr 02:ae:00:00:00:01 dev eth0
        python3 /home/user/send.py"""
    run(sandbox, script, user="root")
    assert eventually(lambda: fetch(sandbox, f"{PUBLIC}/datagrams")[0]) == "169.254.0.21"


def test_a_restore_resets_outbound_connections_and_keeps_those_inside(world, sandbox):
    def ended(each):
        return sorted(each.files.read("/tmp/ended").split())

    serve(sandbox, "connections.py", PUBLIC)
    (child,) = fork(sandbox, 1)
    eventually(lambda: ended(child), lambda names: names == ["outbound", "outbound-mapped"])
    assert fetch(child, "a.test") == [PUBLIC] and ended(sandbox) == []
    sandbox.pause()
    sandbox.connect()
    eventually(lambda: ended(sandbox), lambda names: names == ["outbound", "outbound-mapped"])
    assert fetch(sandbox, "a.test") == [PUBLIC]


def test_a_rewind_in_place_breaks_outbound_connections_and_takes_on_the_targets_policy(node, world, sandbox):
    path, vmm = f"/sandboxes/{sandbox.sandbox_id}", node.vmm_of(sandbox)
    serve(sandbox, "connections.py", PUBLIC)
    start = sandbox.create_snapshot().snapshot_id
    tracked = (
        f"nsenter --net=$(find /proc/{vmm}/fd -lname 'net:*') cat /proc/sys/net/netfilter/nf_conntrack_count"
    )
    assert node.shell(tracked) == "2\n"
    node.post(f"{path}/rewind", 200, snapshotID=start)
    eventually(lambda: sorted(sandbox.files.read("/tmp/ended").split()) == ["outbound", "outbound-mapped"])
    assert node.shell(tracked) == "0\n" and fetch(sandbox, "a.test") == [PUBLIC]

    node.api.put(f"{path}/network", json={"denyOut": [PUBLIC]}).raise_for_status()
    closed = sandbox.create_snapshot().snapshot_id
    node.api.put(f"{path}/network", json={}).raise_for_status()
    assert fetch(sandbox, PUBLIC) == [PUBLIC]
    node.post(f"{path}/rewind", 200, snapshotID=closed)
    assert fetch(sandbox, PUBLIC, OTHER) == [None, OTHER] and node.vmm_of(sandbox) == vmm


def test_it_works_beside_a_firewall_that_drops_and_leaves_its_rules_alone(node, world, sandbox):
    rule = f"ip daddr {OTHER} reject"
    node.shell(
        "nft 'flush ruleset; add table ip filter\n"
        "add chain ip filter FORWARD { type filter hook forward priority filter; policy drop; }\n"
        f"add rule ip filter FORWARD {rule}'"
    )
    try:
        chain = eventually(
            lambda: node.shell("nft list chain ip filter FORWARD"), lambda text: "aenv" in text
        )
        assert "policy drop;" in chain and chain.index(rule) < chain.index("aenv")
        assert fetch(sandbox, PUBLIC, OTHER, PRIVATE[0]) == [PUBLIC, None, None]
    finally:
        node.shell("nft delete table ip filter")


def test_sandboxes_take_no_room_in_the_hosts_table_of_neighbours(node, world, sandbox):
    # A table with no room to spare stands for the default one with a thousand sandboxes.
    assert fetch(sandbox, PUBLIC) == [PUBLIC]
    limit = "/proc/sys/net/ipv4/neigh/default/gc_thresh3"
    before = node.shell(f"cat {limit}; echo 0 >{limit}")
    try:
        assert fetch(fork(sandbox, 1)[0], PUBLIC) == [PUBLIC]
    finally:
        node.shell(f"echo {before.strip()} >{limit}")


@pytest.mark.stock
def test_udev_networkd_and_docker_leave_a_sandbox_its_network(node, world, sandbox):
    # Other tests flush its rules, and Docker closes the chain only when it turns forwarding on.
    node.shell("sysctl -qw net.ipv4.ip_forward=0; systemctl restart docker")
    assert "-P FORWARD DROP" in node.shell("iptables -S FORWARD")
    node.shell("udevadm trigger --action add --subsystem-match net; udevadm settle")
    node.shell("systemctl restart systemd-networkd")
    # networkd counts as started before it has looked at every link.
    listing = eventually(
        lambda: node.shell("networkctl --no-legend list 'aenv*'"),
        lambda text: "pending" not in text and "initialized" not in text,
    )
    links = [line.split() for line in listing.splitlines()]
    assert links and {link[-1] for link in links} == {"unmanaged"}
    for _, name, *_ in links:
        assert node.shell(f"cat /sys/class/net/{name}/address").replace(":", "") == f"02ae{name[4:]}\n"
        assert " inet " in node.shell(f"ip address show {name}")
    eventually(lambda: "aenv" in node.shell("iptables -S FORWARD"))
    assert fetch(sandbox, PUBLIC) == [PUBLIC]
