"""Volumes, through the SDK's `Volume` class and the CLI."""

import itertools
import json
import os

import pytest
from e2b import SandboxException, Volume
from e2b.exceptions import NotFoundException, VolumeException
from e2e import DATA, MIB, error_of, eventually, fork, run


def mount(node, **volumes):
    mounts = {f"/mnt/{path}": name for path, name in volumes.items()}
    return node.api.post("/v2/sandboxes", json={"templateID": "base", "volumeMounts": mounts})


def wait_until_free(node, volume):
    eventually(lambda: node.get(f"/volumes/{volume.name}")["mountedBy"] == [])


def test_a_volume_outlives_its_sandboxes_and_has_one_writer(node, create):
    volume, data = Volume.create("work"), os.urandom(MIB)
    volume.make_dir("/in", mode=0o750)
    assert volume.write_file("/in/data", data).size == MIB
    with pytest.raises(VolumeException, match="409"):
        volume.write_file("/in/data", "again")
    with pytest.raises(NotFoundException):
        volume.read_file("/missing")

    sandbox = create(volume_mounts={"/mnt/work": volume})
    assert sandbox.get_info().volume_mounts == [{"name": "work", "path": "/mnt/work"}]
    run(sandbox, "cd /mnt/work; cp in/data in/copy; echo -n live >note")
    assert volume.read_file("/note") == "live"
    volume.write_file("/reply", "seen")
    assert sandbox.files.read("/mnt/work/reply") == "seen"
    for refused in [mount(node, again="work"), node.api.delete(f"/volumes/{volume.volume_id}")]:
        assert sandbox.sandbox_id in error_of(refused, 409)
    sandbox.files.write("/mnt/work/last", "never synced")
    sandbox.kill()

    again = Volume.connect(volume.volume_id)
    assert [entry.path for entry in again.list("/")] == ["/in", "/last", "/note", "/reply"]
    assert (again.read_file("/in/copy", format="bytes"), again.read_file("/last")) == (data, "never synced")
    assert again.update_metadata("/in", uid=7).uid == 7 and again.get_info("/in").mode == 0o750
    again.remove("/in")
    assert not again.exists("/in/data")

    url = f"/volumecontent/{volume.volume_id}/path?path=/"
    for token in ["", Volume.create("other").token]:
        refused = node.anonymous.get(url, headers={"Authorization": f"Bearer {token}".strip()})
        assert (refused.status_code, refused.json()["code"]) == (401, "401")
    assert [listed.name for listed in Volume.list()] == ["other", "work"]
    assert Volume.destroy(volume.volume_id) and not Volume.destroy(volume.volume_id)


def test_forks_and_snapshots_copy_an_exclusive_volume_and_share_a_read_only_one(node, create):
    node.aenv("volume", "create", "work", "--size-mb", "64")
    first = create(volume_mounts={"/mnt/work": "work"})
    first.files.write("/mnt/work/file", "original")
    node.aenv("volume", "create", "data", "--from-volume", "work", "--mode", "ro")
    first.kill()

    parent = create(volume_mounts={"/mnt/work": "work", "/mnt/data": "data"})
    parent.files.write("/mnt/work/file", "parent")
    snapshot = parent.create_snapshot().snapshot_id
    (child,) = fork(parent, 1)
    assert run(child, "cat /mnt/{work,data}/file; echo child >/mnt/work/file; sync") == "parentoriginal"
    with pytest.raises(SandboxException, match="Read-only"):
        child.files.write("/mnt/data/file", "changed")
    listed = {volume["name"]: volume for volume in json.loads(node.aenv("volume", "list").stdout)}
    assert listed["work"]["mountedBy"] == [parent.sandbox_id] and len(listed["data"]["mountedBy"]) == 2
    assert "mounted by" in node.aenv("volume", "delete", "data", check=False).stderr
    child.kill()

    parent.files.write("/mnt/work/file", "later")
    parent.pause()
    work = Volume.connect(json.loads(node.aenv("volume", "inspect", "work").stdout)["volumeID"])
    assert work.read_file("/file") == "later"
    with pytest.raises(VolumeException, match="409"):
        work.write_file("/new", "")
    parent.kill()
    node.aenv("volume", "delete", "work", "data")
    restored = create(snapshot)
    assert [restored.files.read(f"/mnt/{name}/file") for name in ["work", "data"]] == ["parent", "original"]


def test_what_a_guest_has_flushed_survives_a_rewind_and_its_vmms_death(node, create):
    volume = Volume.create("work")
    sandbox = create(volume_mounts={"/data": volume})
    run(sandbox, "echo early >/data/early; echo old >/data/f; cat /data/early /data/f")
    snapshot = sandbox.create_snapshot().snapshot_id
    assert node.get("/volumes/work", wait="stored")["storage"] == "stored"
    run(sandbox, "echo result >/data/f; rm /data/early; echo later >later; sync")
    assert node.get("/volumes/work")["storage"] == "local"

    node.aenv("rewind", sandbox.sandbox_id, snapshot)
    assert run(sandbox, "ls; ls /data | grep -v lost; cat /data/f") == "f\nresult\n"
    run(sandbox, "echo kept >/data/g; sync")
    node.shell(f"kill -KILL {node.vmm_of(sandbox)}")
    wait_until_free(node, volume)
    assert [volume.read_file(name) for name in "fg"] == ["result\n", "kept\n"]


@pytest.mark.full
def test_a_rewind_to_any_kind_of_snapshot_keeps_a_volume_unless_it_is_asked_not_to(node, create):
    volume = Volume.create("work")
    sandbox = create(volume_mounts={"/data": volume})
    path = f"/sandboxes/{sandbox.sandbox_id}"
    # A process that has a file open on the volume, and keeps writing to it.
    writer = "exec 3>/data/open; while :; do echo stale >&3; sleep .1; done"
    sandbox.commands.run(writer, background=True, timeout=0).disconnect()
    run(sandbox, "echo 0 >/data/f")
    snapshots = [node.post(f"{path}/snapshots", 201, memory=kept)["snapshotID"] for kept in [True, False]]
    for number, (snapshot, pauses) in enumerate(itertools.product(snapshots, [False, True]), 1):
        run(sandbox, f"echo {number} >/data/f; rm -f /data/open")
        if pauses:
            sandbox.pause()
        node.post(f"{path}/rewind", 200, snapshotID=snapshot)
        assert run(sandbox, "sleep 1; sync; ls /data | grep -v lost; cat /data/f") == f"f\n{number}\n"
    node.aenv("rewind", "--volumes", sandbox.sandbox_id, snapshots[0])
    assert volume.read_file("/f") == "0\n"
    assert "EXT4-fs error" not in run(sandbox, "dmesg", user="root")


def test_bad_requests_are_refused_by_name(node):
    node.post("/volumes", 201, name="taken", sizeMB=16)
    for body, status, fault in [
        ({"name": "taken"}, 409, "exists already"),
        ({"name": "../x"}, 400, "name"),
        ({"name": "x", "sizeMB": 1}, 400, "sizeMB"),
        ({"name": "x", "mode": "shared"}, 400, "mode"),
        ({"name": "x", "fromVolume": "missing"}, 404, "missing"),
        ({"name": "x", "fromVolume": "taken", "sizeMB": 32}, 400, "its origin"),
    ]:
        assert fault in error_of(node.api.post("/volumes", json=body), status)
    assert "missing" in error_of(mount(node, a="missing"), 404)


@pytest.mark.full
def test_a_volume_is_saved_however_its_sandbox_ends(node, create):
    volume = Volume.create("work")

    def writing(name):
        sandbox = create(volume_mounts={"/mnt": volume})
        run(sandbox, f"echo -n whole >/mnt/{name}; sync")
        return sandbox

    writing("expired").set_timeout(1)
    wait_until_free(node, volume)
    with pytest.raises(SandboxException, match="panic"):
        run(writing("panicked"), "echo c >/proc/sysrq-trigger", user="root")
    wait_until_free(node, volume)

    manifest = f"cksum {DATA}/catalog/volumes/*.record"
    before = node.shell(manifest)
    sandbox = writing("checkpointed")
    eventually(lambda: node.shell(manifest) != before)
    node.restart_server()
    run(sandbox, "echo -n whole >/mnt/adopted; sync")
    node.shell(f"kill -KILL {node.vmm_of(sandbox)}")
    wait_until_free(node, volume)

    assert node.get("/volumes/work", wait="stored")["storage"] == "stored"
    node.restart_server()
    for name in ["expired", "panicked", "checkpointed", "adopted"]:
        assert volume.read_file(name) == "whole"


@pytest.mark.full
def test_volumes_stay_through_a_rewind_a_reboot_and_many_writes(node, create):
    names = [f"v{number:02}" for number in range(13)]
    for name in names:
        node.post("/volumes", 201, name=name, sizeMB=16)
    volume = Volume.connect(node.get("/volumes/v12")["volumeID"])
    # Each is a layer, so these are compacted on the way.
    for number in range(40):
        volume.write_file(f"/{number}", str(number))
    sandbox = create(volume_mounts={f"/mnt/{name}": name for name in names})
    count = "ls /mnt/v12 | grep -c '^[0-9]'"
    snapshot = sandbox.create_snapshot().snapshot_id

    run(sandbox, "rm /mnt/v12/3?")
    node.post(f"/sandboxes/{sandbox.sandbox_id}/rewind", 200, snapshotID=snapshot, volumes=True)
    assert run(sandbox, f"{count}; rm /mnt/v12/2?") == "40\n"
    node.post(f"/sandboxes/{sandbox.sandbox_id}/rewind", 200, snapshotID="base")
    sandbox.pause(keep_memory=False)
    assert run(sandbox.connect(), f"{count}; grep -c /mnt/v /proc/mounts") == "30\n13\n"
    sandbox.kill()
    assert len(volume.list("/")) == 30
    assert node.aenv("run", "base", "--volume", "/v=v12", "--", "cat", "/v/39").stdout == "39"
