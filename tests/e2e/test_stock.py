"""What a server's own daemons and defaults would do to a node."""

import json
import subprocess
from pathlib import Path

import pytest
from e2e import AENV, DATA, ROOT, eventually, fork, run

pytestmark = pytest.mark.stock


def test_the_server_sets_up_what_the_host_lacks(node, sandbox):
    assert "guest memory is mapped from ublk devices" in node.log()
    assert node.shell("cat /sys/module/ublk_drv/parameters/ublks_max") == "65536\n"
    assert node.shell("sysctl -n net.netfilter.nf_conntrack_max") == f"{1 << 20}\n"
    assert "favordynmods" in node.shell("findmnt -no options /sys/fs/cgroup")
    assert "nsdelegate" in node.shell("findmnt -no options /sys/fs/cgroup")


def test_on_btrfs_disks_are_written_through_the_page_cache(node, profiles, create):
    node.stop()
    node.shell(f"truncate -s 8G /btrfs; mkfs.btrfs -q /btrfs; mount -o loop /btrfs {DATA}")
    try:
        node.use(profiles["ublk"])
        sandbox = create()
        run(
            sandbox,
            "head -c 4M /dev/urandom | tee /dev/shm/copy | dd of=file bs=1M oflag=direct iflag=fullblock",
        )
        flags = node.shell(f"""cd /proc/{node.vmm_of(sandbox)}
            for fd in $(find fd -lname '*/pending/*' -printf '%f\\n'); do grep flags fdinfo/$fd; done""")
        assert flags and not any(int(line.split()[1], 8) & 0o40000 for line in flags.splitlines())
        run(fork(sandbox, 1)[0], "dd if=file bs=1M iflag=direct | cmp - /dev/shm/copy")
        node.clear()
    finally:
        node.stop()
        eventually(lambda: node.aenv("debug", "shell", "--", "umount", DATA, check=False).returncode == 0)
        node.shell("rm /btrfs")
        node.use(profiles["ublk"])


def test_the_demo_gives_a_user_with_sudo_a_native_node(node, profiles):
    node.stop()
    # The host has no network, so root's cache gets the images that its first start would make.
    images = json.loads(subprocess.run([AENV, "debug", "images"], capture_output=True, check=True).stdout)
    kernel, modules, base = (Path(images[name]).parent for name in ["kernel", "modules", "base_disk"])
    for file in kernel.glob("guest-modules/**/*"):
        if file.is_file():
            node.upload(file, f"/root/.cache/aenv/{file.relative_to(kernel.parent)}")
    node.upload(ROOT / "examples/demo", "/opt/demo")
    node.shell(f"""cd /root/.cache/aenv; mkdir {modules.name} {base.name}
        ln -s /opt/aenv/images/vmlinux {kernel.name}
        ln -s /opt/aenv/images/modules.layer {modules.name}
        ln -s /opt/aenv/images/base.layer {base.name}
        useradd --create-home visitor
        echo 'visitor ALL=NOPASSWD: ALL' >/etc/sudoers.d/visitor
        printf '#!/bin/sh\\nid -un; aenv run base -- uname' >/opt/example; chmod +x /opt/example""")
    try:
        # The SDK is not installed there, so the command line stands in for the example.
        printed = node.shell("su --login visitor --command 'sh /opt/demo aenv /opt/example'")
        assert "visitor\nLinux\n" in printed and "sudo -H aenv down" in printed
        assert node.shell("ps -o user= -C aenv-server") == "root\n"
    finally:
        node.shell("aenv down")
        node.use(profiles["ublk"])
