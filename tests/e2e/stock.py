"""The package's service on an emulated stock Debian, in the shared node's place.

`tests/install/stock-host` makes the server. Commands reach it over SSH.
"""

import json
import os
import shlex
import socket
import subprocess
from pathlib import Path

import pytest
from e2e import AENV, DATA, Node, answers, eventually

TARGET = AENV.parents[1]
HOST = TARGET / "stock-host"
IMAGES = {"KERNEL": "vmlinux", "MODULES": "modules.layer", "BASE_DISK": "base.layer"}
# The link that test_network.py makes is no business of networkd's either.
INSTALL = """
dpkg --install /root/aenv.deb
mkdir -p /opt/aenv/images
echo '/dev/vdb /opt/aenv/images ext4 ro 0 0' >>/etc/fstab
mount /opt/aenv/images
printf '[Match]\\nName=world\\n[Link]\\nUnmanaged=yes\\n' >/etc/systemd/network/10-world.network
networkctl reload
systemctl start docker
sync
"""


def free_port():
    """One whose next two are free too."""
    while True:
        with socket.socket() as first, socket.socket() as second, socket.socket() as third:
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            if all(other.connect_ex(("127.0.0.1", port + n)) for n, other in [(1, second), (2, third)]):
                return port


class StockNode(Node):
    def __init__(self, directory):
        super().__init__(directory)
        self.port, self.journal, self.cursor = free_port(), "", ""
        listing = subprocess.run([AENV, "debug", "images"], capture_output=True, check=True).stdout
        images = {name: Path(path) for name, path in json.loads(listing).items()}
        (directory / "images").mkdir()
        for path in [images["kernel"], images["modules"], images["base_disk"]]:
            subprocess.run(["cp", "--reflink=auto", path, directory / "images"], check=True)
        subprocess.run(
            ["mke2fs", "-qt", "ext4", "-d", "images", "images.ext4", "1G"], cwd=directory, check=True
        )
        subprocess.run(["cp", "--sparse=always", HOST / "root.ext4", directory / "data.ext4"], check=True)
        self.boot()
        self.upload(TARGET / "dist/aenv-amd64.deb", "/root/aenv.deb")
        self.upload(images["initramfs"], "/opt/aenv/initramfs")
        self.shell(INSTALL)

    def boot(self):
        forwards = [(self.port, self.port), (self.port + 1, self.port + 1), (self.port + 2, 22)]
        network = "user,id=net" + "".join(f",hostfwd=tcp:127.0.0.1:{near}-:{far}" for near, far in forwards)
        command = (
            "qemu-system-x86_64 -accel tcg,tb-size=1024 -cpu max,-erms,-fsrm -machine q35,sata=off -m 6G"
        )
        command += " -nodefaults -display none -no-reboot -device virtio-net-pci,netdev=net,romfile="
        command = [*command.split(), "-device", "virtio-rng-pci", "-netdev", network]
        command += ["-serial", f"file:{self.directory}/console.log"]
        command += ["-d", "cpu_reset", "-D", f"{self.directory}/resets.log"]
        command += ["-kernel", HOST / "vmlinuz", "-initrd", HOST / "initrd"]
        command += [
            "-append",
            "root=/dev/vda console=ttyS0 quiet mitigations=off no5lvl no_timer_check tsc=reliable",
        ]
        for disk in ["data.ext4", "images.ext4"]:
            command += ["-drive", f"file={self.directory}/{disk},format=raw,if=virtio,discard=unmap"]
        self.machine = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        eventually(lambda: subprocess.run(self.ssh("true"), capture_output=True).returncode == 0)
        self.batch_timers()
        self.aenv("debug", "shell", "--", "systemctl", "is-system-running", "--wait", check=False)

    def ssh(self, *command):
        options = "StrictHostKeyChecking=no UserKnownHostsFile=/dev/null LogLevel=error ConnectTimeout=60"
        options += f" ControlMaster=auto ControlPersist=yes ControlPath={self.directory}/ssh"
        ssh = ["ssh", "-F", "none", "-i", HOST / "key", "-p", str(self.port + 2)]
        return [*ssh, *(f"-o{option}" for option in options.split()), "root@127.0.0.1", shlex.join(command)]

    def upload(self, file, path):
        with file.open("rb") as source:
            subprocess.run(self.ssh("install", "-Dm644", "/dev/stdin", path), stdin=source, check=True)

    def command(self, *arguments):
        if arguments[:3] == ("debug", "shell", "--"):
            return self.ssh(*map(str, arguments[3:]))
        return [self.program, *arguments]

    def variables(self):
        return {"E2B_API_URL": self.url, "E2B_API_KEY": self.key}

    def use(self, settings):
        if (status := self.machine.poll()) is not None:
            logs = [(self.directory / name).read_text()[-4000:] for name in ["console.log", "resets.log"]]
            pytest.exit("\n".join([f"The stock host's QEMU has ended with {status}.", *logs]))
        if settings == self.settings:
            return
        self.stop()
        own = {f"AENV_{name}": f"/opt/aenv/images/{file}" for name, file in IMAGES.items()}
        own |= {"AENV_INITRAMFS": "/opt/aenv/initramfs", "AENV_DEFAULT_VCPUS": "1"}
        own |= {"AENV_LISTEN": f"0.0.0.0:{self.port},0.0.0.0:{self.port + 1}"}
        text = "".join(f"{name}='{value}'\n" for name, value in (own | settings).items())
        script = "cat >/etc/aenv/environment; sync; systemctl start aenv"
        self.aenv("debug", "shell", "--", "sh", "-ec", script, input=text)
        self.url = f"http://127.0.0.1:{self.port}"
        self.wait()
        key = (settings.get("AENV_API_KEY") or self.shell(f"cat {DATA}/api-key")).split(",")[0].strip()
        os.environ.update(E2B_API_URL=self.url, E2B_VOLUME_API_URL=self.url, E2B_API_KEY=key)
        os.environ.update(E2B_SANDBOX_URL=f"http://127.0.0.1:{self.port + 1}", E2B_DOMAIN="localhost")
        os.environ.update(E2B_MAX_CONNECTIONS="4096")
        self.connect(settings)

    def wait(self):
        eventually(lambda: answers(f"{self.url}/health"))

    def stop_server(self):
        self.shell("systemctl stop aenv")

    def restart_server(self):
        self.shell("systemctl restart aenv")
        self.wait()

    def cut_power(self):
        settings, self.settings = self.settings, None
        self.power_off()
        self.boot()
        self.use(settings)

    def power_off(self):
        subprocess.run(
            ["ssh", "-F", "none", "-S", self.directory / "ssh", "-O", "exit", "any"], capture_output=True
        )
        self.machine.kill()
        self.machine.wait()

    def log(self):
        """Fetches only what is new, since the emulator takes long over the whole."""
        after = f"--after-cursor '{self.cursor}'" if self.cursor else ""
        printed = self.shell(f"journalctl --quiet --all --output cat --unit aenv --show-cursor {after}")
        entries, _, cursor = printed.rpartition("-- cursor: ")
        self.journal, self.cursor = self.journal + entries, cursor.strip() or self.cursor
        return self.journal
