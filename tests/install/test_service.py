"""The package's units under a real systemd, with real guests.

An emulated node lends its KVM, devices and network to a small Debian, which boots in namespaces of its own.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from e2e import AENV, TIMEOUT, Node, eventually
from guides import Guide

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]
TARGET = AENV.parents[1]
ROOT = "/srv/host"

BOOT = f"""
echo $BASHPID >$(mktemp --directory /sys/fs/cgroup/host.XXXX)/cgroup.procs
mount --bind {ROOT} {ROOT}
cd {ROOT}
mount --rbind /dev dev
mount --bind /opt/aenv/images mnt
mount -t proc proc proc
mount -t sysfs sysfs sys
pivot_root . media
umount --lazy /media
container=test exec unshare --cgroup /sbin/init
"""
ENTER = 'exec nsenter --target "$(pgrep --oldest --exact systemd)" --all env -i PATH=/usr/sbin:/usr/bin "$@"'
CLIENT = "export E2B_API_URL=http://127.0.0.1:8000 E2B_API_KEY=$(cat /var/lib/aenv/api-key)\n"
BOUNDS = "cat /sys/fs/cgroup/aenv*/*/{cpu,memory,pids}.max"


class Host:
    def __init__(self, node):
        self.node = node

    def unpack(self, archive, directory=ROOT):
        script = f"mkdir -p {directory}; tar -x -C {directory}"
        self.node.aenv("debug", "shell", "--", "sh", "-ec", script, stdin=archive, input=None)

    def copy(self, directory, *names, to):
        with subprocess.Popen(["tar", "-c", "-C", directory, *names], stdout=subprocess.PIPE) as tar:
            self.unpack(tar.stdout, ROOT + to)

    def boot(self):
        command = ["debug", "shell", "--", *"unshare --fork --pid --mount --uts bash -ec".split(), BOOT]
        self.machine = subprocess.Popen(self.node.command(*command), stdin=subprocess.DEVNULL)
        state = eventually(
            lambda: self.run("systemctl is-system-running", check=False).strip(),
            lambda state: state in ("running", "degraded") or self.machine.poll() is not None,
        )
        assert self.machine.poll() is None, state

    def power_off(self):
        self.run("systemctl poweroff", check=False)
        self.machine.wait(TIMEOUT)

    def run(self, script, check=True):
        command = ["debug", "shell", "--", "sh", "-c", ENTER, "sh", "bash", "-ec", script]
        return self.node.aenv(*command, check=check).stdout

    def aenv(self, arguments):
        return self.run(f"{CLIENT} aenv {arguments}").strip()

    def wait_for(self, unit, port):
        """Until it serves, without having had to be started again."""
        probe = (
            f"exec 3<>/dev/tcp/127.0.0.1/{port}; printf 'GET /livez HTTP/1.0\\r\\n\\r\\n' >&3; head -1 <&3"
        )
        while " 20" not in self.run(probe, check=False):
            assert (self.show(unit, "NRestarts"), self.show(unit, "ActiveState")) == ("0", "active")

    def show(self, unit, name):
        return self.run(f"systemctl show --value --property {name} {unit}").strip()

    def states(self):
        return [sandbox["state"] for sandbox in json.loads(self.aenv("list"))]


@pytest.fixture
def host(tmp_path):
    """A Debian with the package installed, and the images that its first start would make."""
    node = Node(tmp_path / "node")
    node.aenv("up", "--port", "0", "--offline", "--no-server")
    node.batch_timers()
    host = Host(node)
    try:
        with (TARGET / "debian-host.tar").open("rb") as archive:
            host.unpack(archive)
        host.copy(TARGET / "dist", "aenv-amd64.deb", to="/root")
        images = json.loads(node.aenv("debug", "images").stdout)
        kernel, modules, base = (Path(images[name]).parent for name in ["kernel", "modules", "base_disk"])
        host.copy(kernel.parent, f"{kernel.name}/guest-modules", to="/var/cache/aenv")
        node.shell(f"""cd {ROOT}/var/cache/aenv; mkdir {modules.name} {base.name}
            ln -s /mnt/modules.layer {modules.name}
            ln -s /mnt/vmlinux {kernel.name}; ln -s /mnt/base.layer {base.name}""")
        host.boot()
        host.run("dpkg --install /root/aenv-amd64.deb")
        yield host
    finally:
        print(host.run("journalctl --no-pager --lines 200", check=False))
        node.aenv("down")
        shutil.rmtree(tmp_path)


def test_a_sandbox_outlives_all_that_an_operator_does_to_the_service(host):
    host.run("systemctl enable --now aenv")
    host.wait_for("aenv", 8000)
    assert host.aenv("run base -- python3 -V").startswith("Python 3.")
    sandbox = host.aenv("start base --detach --timeout 1h")
    host.aenv(f"exec {sandbox} -- sh -c 'echo kept >/dev/shm/memory'")
    bounds = host.run(BOUNDS)

    def finds_it(state):
        host.wait_for("aenv", 8000)
        assert host.states() == [state]
        assert host.aenv(f"exec {sandbox} -- cat /dev/shm/memory") == "kept"

    server = host.show("aenv", "MainPID")
    host.run("systemctl reload aenv")
    finds_it("running")
    assert host.show("aenv", "MainPID") == server

    for restart in ["systemctl restart aenv", "dpkg --install /root/aenv-amd64.deb"]:
        host.run(restart)
        finds_it("running")
        assert host.show("aenv", "MainPID") != server
        server = host.show("aenv", "MainPID")
        assert set(bounds.split()) == set(host.run(BOUNDS).split())

    host.run("systemctl stop aenv")
    assert host.show("aenv", "Result") == "success"
    assert "aenv-" not in host.node.shell("ps -e -o comm")
    host.run("systemctl start aenv")
    finds_it("paused")

    host.power_off()
    host.boot()
    finds_it("paused")

    host.run("dpkg --remove aenv")
    assert "aenv-" not in host.node.shell("ps -e -o comm")
    host.run("dpkg --install /root/aenv-amd64.deb; systemctl start aenv")
    finds_it("paused")


def test_the_gateway_serves_as_a_user_of_its_own(host):
    key = "e2b_" + "a" * 40
    secrets = f"AENV_ETCD=http://127.0.0.1:2379\nAENV_CLUSTER_SECRET={'s' * 32}\nAENV_API_KEY={key}"
    host.run(f"umask 077; echo '{secrets}' >/etc/aenv/environment")
    host.run("systemctl start etcd; systemctl enable --now aenv-gateway")
    host.wait_for("aenv-gateway", 8080)
    host.run("systemctl reload aenv-gateway")
    assert json.loads(host.run(f"E2B_API_URL=http://127.0.0.1:8080 E2B_API_KEY={key} aenv node list")) == []
    assert host.run(f"stat -c %u /proc/{host.show('aenv-gateway', 'MainPID')}") != "0\n"


@pytest.mark.parametrize("name", ["node", "cluster"])
def test_the_guide_works_as_it_is_written(host, name):
    guide = Guide(name)
    guide.assert_printed(host.run(f"cd /root\n{guide.script()}"))
