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


def test_udev_networkd_and_docker_leave_a_sandbox_its_network(node, sandbox):
    assert "-P FORWARD DROP" in node.shell("iptables -S FORWARD")
    node.shell("udevadm trigger --action add --subsystem-match net; udevadm settle")
    node.shell("systemctl restart systemd-networkd docker")
    links = [line.split() for line in node.shell("networkctl --no-legend list 'aenv*'").splitlines()]
    assert links and {link[-1] for link in links} == {"unmanaged"}
    for _, name, *_ in links:
        assert node.shell(f"cat /sys/class/net/{name}/address").replace(":", "") == f"02ae{name[4:]}\n"
        assert " inet " in node.shell(f"ip address show {name}")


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
