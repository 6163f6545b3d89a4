"""Reading a snapshot's files from outside, whatever its guest has done."""

import io
import subprocess
import tarfile

import pytest
from aenv import AsyncSnapshot, Mount, Sandbox, Snapshot
from command_line import Cli
from e2b import CommandExitException, NotFoundException
from e2e import TIMEOUT, error_of, run

OPTIONS = {"timeout": 3600, "request_timeout": TIMEOUT}
BEFORE = """
mkdir -p /work/src; cd /work
seq 20 >src/edited; echo old >src/deleted; echo same >kept; echo true >tool; echo AAAA >same-size
"""
AFTER = """
cd /work
sed -i s/10/ten/ src/edited; rm src/deleted; chmod +x tool; printf '\\0\\1\\2' >'src/new file'
touch -r same-size /tmp/time; echo BBBB >same-size; touch -r /tmp/time same-size
touch kept; ln -s /work/kept link
"""


def files_of(saved):
    return Snapshot(saved, request_timeout=TIMEOUT)


def changes(saved, *arguments, **options):
    return [(change.change, change.path) for change in files_of(saved).diff(*arguments, **options)]


def unpack(saved, path, directory):
    with tarfile.open(fileobj=io.BytesIO(b"".join(files_of(saved).archive(path)))) as archive:
        archive.extractall(directory)
    return directory


def contents(directory):
    def state(path):
        return path.readlink() if path.is_symlink() else (path.read_bytes(), path.stat().st_mode)

    return {path.relative_to(directory): state(path) for path in directory.rglob("*") if not path.is_dir()}


@pytest.fixture
def steps(node):
    """Two checkpoints, with no sync asked for before either."""
    sandbox = Sandbox.create(**OPTIONS)
    sandbox.configure_checkpoints(after="command")
    for script in [BEFORE, AFTER]:
        run(sandbox, script, user="root")
    return sandbox.checkpoints()


def test_a_diff_names_what_changed_and_git_applies_its_patch(steps, tmp_path):
    before, after = steps
    assert changes(after, "/work") == [
        ("added", "/work/link"),
        ("modified", "/work/same-size"),
        ("deleted", "/work/src/deleted"),
        ("modified", "/work/src/edited"),
        ("added", "/work/src/new file"),
        ("modified", "/work/tool"),
    ]
    old, new = unpack(before, "/work", tmp_path / "old"), unpack(after, "/work", tmp_path / "new")
    assert (new / "same-size").read_text() == "BBBB\n"
    subprocess.run(["git", "apply"], input=files_of(after).patch("/work"), cwd=old, check=True)
    assert contents(old) == contents(new)


@pytest.mark.full
def test_files_and_listings_and_what_is_refused(node, steps):
    before, after = steps
    files, route = files_of(after), f"/snapshots/{after.snapshot_id}"
    assert files.read("/work/link") == b"same\n"
    assert [entry.path for entry in files.list("/work/src")] == ["/work/src/edited", "/work/src/new file"]
    (tool,) = node.api.get(f"{route}/diff", params={"path": "/work/tool"}).json()
    assert (tool["size"], tool["old"]["mode"], tool["mode"]) == (5, 0o644, 0o755)
    assert changes(before, "/work/src", since=after)[0] == ("added", "/work/src/deleted")
    assert ("added", "/work/kept") in changes(after, since="base")

    with pytest.raises(NotFoundException, match="/work/src/deleted"):
        files.read("/work/src/deleted")
    error_of(node.api.get(f"{route}/files", params={"path": "/work"}), 400)
    error_of(node.api.get(f"{route}/dir", params={"path": "/work/kept"}), 400)
    assert "absent" in error_of(node.api.get(f"{route}/diff", params={"from": "absent"}), 404)
    assert "no parent" in error_of(node.api.get("/snapshots/base/diff"), 400)
    assert len(node.get("/v2/sandboxes")) == 1


@pytest.mark.full
async def test_the_same_can_be_awaited(steps):
    files = AsyncSnapshot(steps[1], request_timeout=TIMEOUT)
    assert await files.read("/work/same-size") == b"BBBB\n"
    assert b"".join([piece async for piece in files.stream("/work/kept")]) == b"same\n"
    assert [change.path for change in await files.diff("/work/tool")] == ["/work/tool"]
    assert b"\n+ten\n" in await files.patch("/work")


@pytest.mark.full
def test_the_command_line_shows_a_diff_and_downloads(node, steps, tmp_path):
    cli, after = Cli(tmp_path, **node.variables()), steps[1].snapshot_id
    assert [change["change"] for change in cli.json("diff", after, "/work/src")] == [
        "deleted",
        "modified",
        "added",
    ]
    assert "\n-10\n+ten\n" in cli.text("diff", after, "/work", "--patch")
    cli("download", after, "/work/src")
    cli("download", after, "/work/tool")
    assert (tmp_path / "src/new file").read_bytes() == b"\0\1\2"
    assert (tmp_path / "tool").stat().st_mode & 0o777 == 0o755
    assert "/absent" in cli.error("download", after, "/absent")


@pytest.mark.full
def test_a_rollout_that_replaces_its_tools_and_misleads_its_daemon_changes_no_answer(node):
    sandbox = Sandbox.create(**OPTIONS)
    start = sandbox.checkpoint()
    forge = r"""
        mkdir /work; echo real >/work/answer; echo forged >/tmp/forged; mount --bind /tmp/forged /work/answer
        for path in /usr/bin/{cat,git,python3,tar,diff,ls,aenv-guest} /init /sbin/init; do
            printf '#!/bin/sh\necho forged\n' >/tmp/tool; chmod +x /tmp/tool; mv /tmp/tool $path
        done
        ln -s /etc/hostname /work/absolute; ln -s ../../../../proc/version /work/up; ln -s loop /work/loop
        ln -s / /work/root; mknod /work/disk b 254 0; mkfifo /work/pipe; echo rollout >/etc/marker
    """
    run(sandbox, forge, user="root")
    assert sandbox.files.read("/work/answer") == run(sandbox, "cat /etc/marker") == "forged\n"
    saved = sandbox.create_snapshot()
    files, route = files_of(saved), f"/snapshots/{saved.snapshot_id}/files"

    assert files.read("/work/answer") == b"real\n"
    assert files.read("/work/root/../../etc/marker") == b"rollout\n"
    for path, status in [
        ("up", 404),
        ("root/proc/version", 404),
        ("loop", 400),
        ("disk", 400),
        ("pipe", 400),
    ]:
        error_of(node.api.get(route, params={"path": f"/work/{path}"}), status)
    assert {("modified", f"/usr/bin/{name}") for name in ["cat", "git", "python3"]} <= set(
        changes(saved, "/usr/bin", since=start)
    )
    with tarfile.open(fileobj=io.BytesIO(b"".join(files.archive("/work")))) as archive:
        assert archive.getmember("root").issym() and archive.extractfile("answer").read() == b"real\n"
        assert not [name for name in archive.getnames() if "/" in name]

    with Sandbox.with_mounts("base", {"/rollout": Mount(saved, "/work")}, **OPTIONS) as grader:
        assert isinstance(grader, Sandbox) and run(grader, "cat /rollout/answer") == "real\n"
        for command, complaint in [
            ("touch /rollout/new", "Read-only"),
            ("cat /rollout/absolute", "symbolic links"),
            ("head -c1 /rollout/disk", "Permission denied"),
        ]:
            with pytest.raises(CommandExitException, match=complaint):
                run(grader, command, user="root")


@pytest.mark.full
def test_a_damaged_file_system_is_an_error_and_harms_nothing(node):
    sandbox = Sandbox.create(**OPTIONS)
    # With the file system frozen, its kernel writes nothing over the damage.
    damage = """
import fcntl, os, struct, sys
os.sync()
block = struct.unpack("Q", fcntl.ioctl(os.open("/work/victim", os.O_RDONLY), 0xC020660B,
    struct.pack("QQIIII", 0, 4096, 1, 0, 1, 0) + bytes(56))[40:48])[0]
root, disk = os.open("/", os.O_RDONLY), os.open("/dev/vda", os.O_WRONLY | os.O_SYNC)
fcntl.ioctl(root, 0xC0045877)
os.pwrite(disk, b"\\xff" * 4096, block if sys.argv[1] == "directory" else 0)
"""
    sandbox.files.write("/damage.py", damage, user="root")
    run(sandbox, "mkdir -p /work/victim; echo 1 >/work/victim/file; echo sound >/work/other", user="root")
    sound = sandbox.checkpoint()
    for part in ["directory", "superblock"]:
        run(sandbox, f"python3 -B /damage.py {part}", user="root")
        route = f"/snapshots/{sandbox.create_snapshot().snapshot_id}"
        error_of(node.api.get(f"{route}/dir", params={"path": "/work/victim"}), 422)
        error_of(node.api.get(f"{route}/diff", params={"from": sound.snapshot_id}), 422)
        sandbox.rewind(sound)
    assert files_of(sound).read("/work/victim/file") == b"1\n"
    assert len(node.get("/v2/sandboxes")) == 1
