"""A sandbox is the machine that tasks expect: a whole kernel, and what Docker and E2B supply."""

import pytest
from e2b import CommandExitException
from e2e import TIMEOUT, eventually, fork, run
from oci import Layout, like_ubuntu, write

MODULES = "cut -d' ' -f1 /proc/modules"
LOOP = """
truncate -s 4M /tmp/disk && mke2fs -qt ext4 /tmp/disk && mkdir /mnt/loop && mount -o loop /tmp/disk /mnt/loop
echo on a loop >/mnt/loop/file && cat /mnt/loop/file && losetup --noheadings --output BACK-FILE
"""
OVERLAY = """
mkdir -p /tmp/o/{lower,upper,work,merged} && cd /tmp/o && echo lower >lower/file
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged
echo upper >>merged/file && cat upper/file
"""
BRIDGE = """
ip netns add far && ip -batch - <<END
link add bridge0 up type bridge
link add near up master bridge0 type veth peer name far netns far
address add 192.0.2.1/24 dev bridge0
tuntap add tunnel0 mode tun
END
ip -n far address add 192.0.2.2/24 dev far && ip -n far link set far up
reach() { ping -c1 -w"$1" 192.0.2.2 >/dev/null 2>&1 && echo reached || echo dropped; }
reach 60
nft 'add table ip own; add chain ip own out { type filter hook output priority 0; policy drop; }' && reach 1
nft flush ruleset && iptables -A OUTPUT -p icmp -m conntrack --ctstate NEW -j REJECT && reach 1
iptables -F && iptables-legacy -t nat -A POSTROUTING -j MASQUERADE && reach 60
"""
# Answers the kernel's first request, and says that the root is a directory of user 4242.
FUSE = r"""
import array, os, socket, struct, subprocess, threading
ours, theirs = socket.socketpair()
os.mkdir("point")
settings = {"_FUSE_COMMFD": str(theirs.fileno())}
subprocess.run(["/usr/bin/fusermount3", "point"], env=settings, pass_fds=[theirs.fileno()], check=True)
device = socket.recv_fds(ours, 1, 1)[1][0]
def serve():
    while True:
        _, operation, unique = struct.unpack_from("IIQ", os.read(device, 1 << 20))
        started = struct.pack("4I2HI", 7, 22, 0, 0, 0, 0, 4096)
        root = struct.pack("Q2I6Q10I", 0, 0, 0, 1, *[0] * 8, 0o40755, 2, 4242, *[0] * 4)
        body = {26: started, 3: root}.get(operation, b"")
        os.write(device, struct.pack("IiQ", 16 + len(body), 0 if body else -38, unique) + body)
threading.Thread(target=serve, daemon=True).start()
print(os.stat("point").st_uid, flush=True)
os._exit(0)
"""


def as_root(sandbox, script):
    return run(sandbox, f"set -e\n{script}", user="root")


def test_drivers_load_on_demand_before_and_after_a_fork_a_restart_and_a_pause(node, sandbox):
    assert not {"loop", "overlay", "fuse", "bridge", "tun"} & set(run(sandbox, MODULES).split())
    sandbox.files.write("fuse.py", FUSE)
    assert run(sandbox, "python3 fuse.py") == "4242\n"
    [child] = fork(sandbox, 1)
    assert as_root(child, LOOP) == "on a loop\n/tmp/disk\n"
    node.restart_server()
    child.pause()
    child.connect()
    assert as_root(child, OVERLAY) == "lower\nupper\n"
    assert as_root(child, BRIDGE).split() == ["reached", "dropped", "dropped", "reached"]
    assert "dummy" in as_root(child, "modprobe dummy; lsmod")
    assert "loop" not in run(sandbox, MODULES).split()
    with pytest.raises(CommandExitException, match="Read-only file system"):
        as_root(child, "touch /lib/modules/$(uname -r)/mine")


def test_an_ordinary_account_finds_what_docker_and_e2b_supply(sandbox):
    checks = {
        "stat -c %a /dev/fuse /dev/net/tun /dev/mqueue /run/lock": "666 666 1777 1777",
        ": </dev/fuse && : </dev/net/tun && echo opened": "opened",
        "python3 -c 'import socket; print(socket.create_server((\"\", 80)).getsockname()[1])'": "80",
        "echo $LANG $SHELL $HOSTNAME $(locale charmap)": "C.UTF-8 /bin/bash sandbox UTF-8",
        "stat -fc %T /run /dev/mqueue": "tmpfs mqueue",
        "grep -cx '[0-9a-f]\\{32\\}' /etc/machine-id; readlink -f /etc/mtab | grep -c mounts": "1 1",
        "cat /run/e2b/.E2B_SANDBOX_ID": sandbox.sandbox_id,
        "ulimit -u; ulimit -n; ulimit -Hn": "unlimited 65536 1048576",
        "type -P mount losetup patch nano vi | wc -l": "5",
    }
    printed = run(sandbox, "\n".join(f"echo $({command})" for command in checks))
    assert dict(zip(checks, printed.splitlines(), strict=True)) == checks
    assert int(run(sandbox, "cat /proc/sys/fs/inotify/max_user_watches")) >= 65536
    [child] = fork(sandbox, 1)
    assert child.files.read("/run/e2b/.E2B_SANDBOX_ID") == child.sandbox_id


@pytest.mark.full
def test_nine_thousand_directories_are_watched(sandbox):
    run(sandbox, "mkdir tree && cd tree && mkdir -p {1..90}/{1..100}")
    watch = sandbox.files.watch_dir("tree", recursive=True, request_timeout=TIMEOUT)
    run(sandbox, "touch tree/1/1/first tree/90/100/last")
    names = set()
    eventually(lambda: names.update(event.name for event in watch.get_new_events()) or len(names) == 2)
    assert names == {"1/1/first", "90/100/last"}


@pytest.mark.full
def test_an_image_without_modprobe_gets_drivers_and_keeps_its_own_files(node, create, tmp_path):
    tree = like_ubuntu(tmp_path / "tree", "mount mkdir stat getent")
    write(tree, {"run/sshd/left": "by the image", "etc/hosts": "127.0.0.1 localhost\n192.0.2.7 db"})
    (tree / "run/sshd").chmod(0o1775)
    image = Layout(tmp_path / "layout").add("v1", tree, "--config.env", "LANG=de_DE.UTF-8")
    node.aenv("pull", image, "--name", "plain")
    try:
        sandbox = create("plain")
        assert as_root(sandbox, OVERLAY) == "lower\nupper\n"
        facts = "echo $LANG $SHELL $(stat -fc %T /run) $(stat -c %a /run/sshd) $(cat /run/sshd/left)"
        assert run(sandbox, facts) == "de_DE.UTF-8 /bin/sh tmpfs 1775 by the image\n"
        assert run(sandbox, "getent hosts db sandbox").split() == ["192.0.2.7", "db", "127.0.0.1", "sandbox"]
    finally:
        node.api.delete("/templates/plain")
        node.api.delete("/build-cache")
