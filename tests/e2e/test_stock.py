"""What a server's own daemons and defaults would do to a node."""

import pytest
from e2e import DATA, eventually, fork, run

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
