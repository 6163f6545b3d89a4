"""A real server, natively. Its guests are bare metal, so a network namespace takes each one's place.

Programs run in that namespace, and what they send meets the sandbox's firewall, name server and gateway.
"""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx
import packages
from cluster import KEY
from e2e import AENV, ROOT, TIMEOUT, Node, answers, eventually
from internet import DNS_PORT

# The servers are at the first. Nothing listens at the second.
PUBLIC, OTHER = "203.0.113.10", "203.0.113.20"
ANY_LAYER = next(ROOT.glob("orchestrator/sandbox/fixtures/released/node/store/layers/*.lsmt"))


class NativeNode(Node):
    def __init__(self, internet, port=7800):
        # A socket's path must be short.
        super().__init__(directory := Path(tempfile.mkdtemp(prefix="aenv-")))
        self.url = f"http://127.0.0.1:{port}"
        self.internet, self.data, self.process = internet, directory / "data", None

    def use(self, settings):
        self.stop()
        kernel = max(AENV.parent.glob("build/aenv-baremetal-*/out/guest.elf"), key=os.path.getmtime)
        self.environment = {
            "PATH": os.environ["PATH"],
            "AENV_DATA_DIR": self.data,
            "AENV_LISTEN": self.url.removeprefix("http://"),
            "AENV_API_KEY": KEY,
            "AENV_KERNEL": kernel,
            "AENV_INITRAMFS": kernel,
            "AENV_BASE_DISK": ANY_LAYER,
            "AENV_DEFAULT_MEMORY": "128M",
            "AENV_DEFAULT_VCPUS": "1",
            "AENV_WARM_POOL": "1",
            "AENV_DISK_RESERVE": "64M",
            "AENV_LOG_LEVEL": "debug",
            "AENV_OPEN_RANGES": "203.0.113.0/24",
            "AENV_DNS_SERVERS": f"{PUBLIC}:{DNS_PORT}",
            "AENV_UPSTREAM_CA": self.internet.directory / "authority.pem",
            "AENV_PACKAGE_HOSTS": packages.HOST,
            **settings,
        }
        self.start_server()
        os.environ.update(E2B_API_URL=self.url, E2B_SANDBOX_URL=self.url, E2B_API_KEY=KEY)
        self.connect(settings)

    def start_server(self):
        with open(self.directory / "node.log", "a") as log:
            self.process = subprocess.Popen(AENV.with_name("aenv-server"), env=self.environment, stderr=log)
        eventually(lambda: self.process.poll() is not None or answers(f"{self.url}/health"))
        assert self.process.poll() is None, self.log()

    def stop_server(self):
        self.process.terminate()
        self.process.wait()

    def restart_server(self):
        self.process.kill()
        self.process.wait()
        self.start_server()

    def remove(self):
        with contextlib.suppress(httpx.TransportError):
            self.clear()
        self.stop()
        log = self.log()
        shutil.rmtree(self.directory)
        print(log[-10_000:])
        assert "panicked at" not in log

    def command(self, *arguments):
        return [AENV, *arguments]

    def gateway(self):
        """The ID of its egress gateway's process."""
        return int(subprocess.check_output(["pgrep", "-x", "-P", str(self.process.pid), "aenv-egress"]))

    def stored_bytes(self):
        """All that is in its data directory, but for the disk's reserve."""
        files = [path for path in self.data.rglob("*") if path.is_file() and path.name != "reserve"]
        return b"".join(path.read_bytes() for path in files)


class Guest:
    """Stands in for the guest of `sandbox`, until that is paused or replaced."""

    def __init__(self, node, sandbox):
        self.node, self.sandbox = node, sandbox
        self.home = Path(tempfile.mkdtemp(dir=node.directory))
        (self.home / "resolv.conf").write_text("nameserver 169.254.0.22\n")
        self.real, self.ours = (node.internet.directory / "authority.pem", self.home / "authority.pem")
        self.ours.write_text(node.api.get("/network/authority").text)
        (self.home / "bundle.pem").write_text(self.real.read_text() + self.ours.read_text())
        hold = f"mount --bind {self.home}/resolv.conf /etc/resolv.conf && echo && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = subprocess.Popen(["unshare", "--net", "--mount", "sh", "-c", hold], **pipes)
        assert self.holder.stdout.readline()
        journals = node.data.glob("vmms/*.books")
        (vmm,) = [
            path.stem for path in journals if f'"id":"{sandbox.sandbox_id}"'.encode() in path.read_bytes()
        ]
        (self.namespace,) = [
            fd for fd in Path(f"/proc/{vmm}/fd").iterdir() if os.readlink(fd).startswith("net:")
        ]
        swap = f"""link set tap0 down
            link set tap0 name unused
            address flush dev unused
            link add tap0 type veth peer name eth0 netns {self.holder.pid}
            address add 169.254.0.22/30 dev tap0
            link set tap0 up"""
        subprocess.run(
            ["nsenter", f"--net={self.namespace}", "ip", "-batch", "-"], input=swap.encode(), check=True
        )
        self.run("ip link set lo up; ip link set eth0 up; ip address add 169.254.0.21/30 dev eth0")
        self.run("ip route add default via 169.254.0.22")

    def start(self, script, **options):
        variables = {name: self.home / "bundle.pem" for name in ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"]}
        variables |= {name: self.home / "bundle.pem" for name in ["CURL_CA_BUNDLE", "GIT_SSL_CAINFO"]}
        variables |= {"NODE_EXTRA_CA_CERTS": self.home / "bundle.pem", "HOME": self.home}
        path = [AENV.parents[1] / "venv/bin", AENV.parents[1] / "nodejs/bin", os.environ["PATH"]]
        enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--mount", "bash", "-ec", f"cd; {script}"]
        options = {"stdout": subprocess.PIPE, "text": True} | options
        return subprocess.Popen(enter, env=variables | {"PATH": ":".join(map(str, path))}, **options)

    def run(self, script):
        output, errors = (process := self.start(script, stderr=subprocess.PIPE)).communicate(timeout=TIMEOUT)
        assert process.returncode == 0, output + errors
        return output

    def curl(self, arguments):
        """The status and the body, or None if the connection failed."""
        output = self.run(f"curl -sm 120 -w ' %{{http_code}}' {arguments} || echo \" failed $?\"")
        assert not output.endswith("failed 28\n"), "it hung"
        body, _, status = output.rpartition(" ")
        return None if body.endswith("failed") else (int(status), body)

    def echo(self, arguments):
        """What the server has seen."""
        status, body = self.curl(arguments)
        assert status == 200, body
        return json.loads(body)

    def log(self, kind):
        entries = self.node.get(f"/sandboxes/{self.sandbox.sandbox_id}/network/log")["entries"]
        return [entry for entry in entries if entry["kind"] == kind]
