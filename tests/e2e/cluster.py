"""A real cluster on one machine.

etcd, S3 and two gateways are on a bridge. Two emulated nodes each have a network namespace of their own.
"""

import json
import os
import secrets
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
from e2e import AENV, ROOT, TIMEOUT, Node, answers, eventually
from oci import PORT

HUB, BRIDGE = "10.9.0.1", "aenv-hub"
ETCD = f"http://{HUB}:2379"
KEY = "e2b_" + "c" * 40
CAPACITY = 3


def ip(*commands, inside=()):
    subprocess.run([*inside, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Service:
    """A process on the bridge, which can be killed and started again."""

    def __init__(self, log, health, command, settings=None):
        self.log, self.health, self.command, self.settings = log, health, command, settings or {}

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stderr=log, env=os.environ | self.settings)

    def wait(self):
        eventually(lambda: answers(self.health) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()


class Gateway(Service):
    def __init__(self, directory, port, settings):
        self.url = f"http://127.0.0.1:{port}"
        command = [AENV.with_name("aenv-server"), "gateway", "--listen", f"127.0.0.1:{port}"]
        settings = settings | {"AENV_API_KEY": KEY}
        super().__init__(directory / f"gateway-{port}.log", f"{self.url}/livez", command, settings)
        self.api = httpx.Client(base_url=self.url, headers={"X-API-Key": KEY}, timeout=TIMEOUT)
        self.anonymous = httpx.Client(base_url=self.url, timeout=TIMEOUT)
        self.options = {"api_url": self.url, "sandbox_url": self.url, "request_timeout": TIMEOUT}

    get, post, clear = Node.get, Node.post, Node.clear


class Member(Node):
    def __init__(self, directory, name, number, settings):
        super().__init__(directory / name, offline=False)
        self.name, self.link, self.address = name, f"aenv-{name}", f"10.9.0.{number}"
        self.own = settings | {"AENV_NODE_ID": name, "AENV_ADVERTISE": self.address}
        self.history = []
        # It holds the namespace until its input closes, and says when it has one.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], **pipes)
        self.holder.stdout.readline()
        self.inside = ["nsenter", "--net", "--target", str(self.holder.pid)]
        ip(f"link add {self.link} type veth peer eth0 netns {self.holder.pid}")
        ip(
            "link set lo up",
            f"address add {self.address}/24 dev eth0",
            "link set eth0 up",
            inside=self.inside,
        )
        self.reconnect()

    def command(self, *arguments):
        return [*self.inside, *super().command(*arguments)]

    def start(self):
        self.aenv("up", "--expose", "--node-memory", "4", env=os.environ | self.own)
        self.batch_timers()

    def cut_off(self):
        """Its packets vanish, with no word to either side."""
        ip(f"link set {self.link} nomaster")

    def reconnect(self):
        ip(f"link set {self.link} master {BRIDGE} up")

    def die(self):
        os.kill(self.emulator(), signal.SIGKILL)
        self.aenv("down")
        self.history += [*self.events(), (datetime.now(UTC), "", "died")]
        (self.directory / "node.log").write_text("")

    def events(self):
        """When what happened to which sandbox, by the node's own log."""
        lines = [
            json.loads(line)
            for line in self.log().splitlines()
            if line.startswith('{"') and line.endswith("}")
        ]
        return [
            (datetime.fromisoformat(line["timestamp"]), line["fields"]["sandbox"], line["fields"]["message"])
            for line in lines
            if "sandbox" in line["fields"]
        ]


class Cluster:
    def __init__(self, directory, cleanup):
        ip(f"link add {BRIDGE} type bridge", f"address add {HUB}/24 dev {BRIDGE}", f"link set {BRIDGE} up")
        cleanup.callback(ip, f"link delete {BRIDGE}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        s3 = cleanup.enter_context(subprocess.Popen([ROOT / "tests/support/s3/serve", HUB], **pipes))
        shared = {"AENV_ETCD": ETCD, "AENV_CLUSTER_SECRET": secrets.token_hex(32)}
        settings = shared | {
            "AENV_REPOSITORY": "s3://aenv/cluster",
            "AWS_ENDPOINT_URL": f"http://{HUB}:{int(s3.stdout.readline().split()[0])}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "aenv-test",
            "AWS_SECRET_ACCESS_KEY": "aenv-test-secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AENV_UPLOAD_DELAY": "3600",
            "AENV_GUEST_TIMEOUT": str(TIMEOUT),
            "AENV_MAX_SANDBOXES": str(CAPACITY),
            "AENV_WARM_POOL": "1",
            "AENV_CPU_BASELINE": "x86-64-v3",
            "AENV_PEERS": "true",
            "AENV_LOG_FORMAT": "json",
            "AENV_LOG_LEVEL": "debug",
            "AENV_DEFAULT_REGISTRY": f"{HUB}:{PORT}",
            "AENV_INSECURE_REGISTRIES": f"{HUB}:{PORT}",
            "AENV_IMAGE_METADATA_KEY": "image",
        }
        etcd = ["etcd", "--data-dir", directory / "etcd", "--listen-client-urls", ETCD]
        self.etcd = Service(
            directory / "etcd.log", f"{ETCD}/health", [*etcd, "--advertise-client-urls", ETCD]
        )
        self.gateways = [Gateway(directory, port, shared) for port in [8080, 8081]]
        for service in [self.etcd, *self.gateways]:
            service.start()
            cleanup.callback(service.kill)
            service.wait()
        self.nodes = {name: Member(directory, name, 11 + at, settings) for at, name in enumerate("ab")}
        for node in self.nodes.values():
            cleanup.enter_context(node.holder)
            cleanup.callback(node.aenv, "down")
        with ThreadPoolExecutor() as pool:
            list(pool.map(Member.start, self.nodes.values()))
        self.wait_for("a", "b")

    def wait_for(self, *names):
        """Waits until each gateway has just these nodes, and has heard from them."""
        for gateway in self.gateways:
            eventually(
                lambda gateway=gateway: gateway.api.get("/metrics").text,
                lambda text: f'"answering"}} {len(names)}\naenv_nodes{{state="silent"}} 0\n' in text,
            )
            assert [node["id"] for node in gateway.get("/nodes")] == list(names)

    def logs(self):
        return [node.log() for node in self.nodes.values()] + [each.log.read_text() for each in self.gateways]

    def assert_no_sandbox_ran_twice_at_once(self):
        """Gives the number of times that one went on on another node."""
        events = sorted(
            (*event, node.name) for node in self.nodes.values() for event in node.history + node.events()
        )
        running, last, moves = {}, {}, 0
        for time, sandbox, what, node in events:
            if what.startswith(("created", "forked", "resumed", "rewound")):
                assert running.setdefault(sandbox, node) == node, f"{sandbox} ran on both nodes at {time}"
                moves, last[sandbox] = moves + (last.get(sandbox, node) != node), node
            elif what == "died":
                running = {other: place for other, place in running.items() if place != node}
            elif what.startswith(("paused", "it was killed", "its timeout")) and running.get(sandbox) == node:
                del running[sandbox]
        return moves
