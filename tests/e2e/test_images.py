"""Images from a registry. The node reaches that alone, and it is the default for names without a host."""

import hashlib
import os
import subprocess

import pytest
from e2b import Sandbox, Template
from e2e import AENV, DATA, MIB, error_of, eventually, fork, run
from oci import FROM_NODE, LOCAL, Layout, Registry, like_alpine, like_ubuntu, without_shell, write

pytestmark = pytest.mark.profile("images")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


@pytest.fixture(scope="module")
def layout(images):
    return Layout(images / "layout")


@pytest.fixture(scope="module", autouse=True)
def registry(images, layout):
    registry = Registry(images)
    try:
        path = ["--config.env", "PATH=/opt/bin:/usr/bin:/bin"]
        registry.push(layout.add("ubuntu", like_ubuntu(images / "ubuntu"), *path), "ubuntu:22.04")
        registry.push(layout.add("alpine", like_alpine(images / "alpine"), *path), "alpine:latest")
        yield registry
    finally:
        registry.stop()


def cold(node, image, **fields):
    return Sandbox.connect(
        node.post("/sandboxes-cold", 201, image=image, timeout=3600, **fields)["sandboxID"]
    )


@pytest.mark.full
def test_the_sdk_builds_on_an_image_as_user_with_its_variables(node, create):
    Template.build(Template().from_image("ubuntu:22.04").run_cmd('echo "$PATH" >seen'), "task")
    report = "echo $(whoami) $PWD $PATH $(<seen) $(ls -A); : >/usr/local/writable"
    assert (
        run(create("task"), report)
        == "user /home/user /opt/bin:/usr/bin:/bin /opt/bin:/usr/bin:/bin .bashrc seen\n"
    )
    assert "404" in error_of(node.api.post("/sandboxes-cold", json={"image": "ubuntu:none"}), 404)


@pytest.mark.full
def test_a_pulled_image_runs_its_start_command(node, create):
    server = "echo served >/tmp/index.html; httpd -f -p 81 -h /tmp"
    node.aenv("pull", "alpine", "--start-cmd", server, "--probe", "81", "--memory", "256")
    assert run(create("alpine"), "wget -qO- 127.0.0.1:81") == "served\n"
    assert '"templateID": "alpine"' in node.aenv("template", "ls").stdout


@pytest.mark.full
def test_an_image_without_a_shell_boots_from_a_local_layout(node, images, layout):
    image = layout.add("bare", without_shell(images / "bare"), "--config.env", "A=b c", "--config.user", "9")
    assert {"A=b c", "USER=9"} <= set(node.aenv("run", "--cold", image, "--", "/app/env").stdout.splitlines())


@pytest.mark.full
def test_drives_and_volumes_come_from_images(node, images, layout, registry, create):
    many = {f"set/many/{number:0200}": "" for number in range(300)}
    registry.push(layout.add("data", write(images / "data", many | {"set/file": "data"})), "data:v1")
    source = {"source": {"image": "data:v1"}}
    drives = [
        source | {"driveID": "in"},
        source | {"driveID": "out", "readOnly": False, "mountPath": "/out", "subPath": "set"},
    ]
    sandbox = cold(node, "alpine", diskSizeMB=1024, attachedDrives=drives)
    run(
        sandbox,
        "! touch /mnt/in/new && echo ' more' >>/out/file && touch /out/many/new && cat /out/many/*299",
    )
    report = "cat /mnt/in/set/file /out/file; ls /out/many | wc -l; df -m / | awk 'END { print $2 }'"
    first, count, size = run(fork(sandbox, 1)[0], report).splitlines()
    assert (first, count) == ("datadata more", "301") and 950 < int(size) <= 1024

    node.aenv("volume", "create", "seeded", "--image", "data:v1", "--size-mb", "64")
    with create(volume_mounts={"/data": "seeded"}) as reader:
        assert run(reader, "cat /data/set/file") == "data"
    node.aenv("volume", "delete", "seeded")


@pytest.mark.full
def test_twenty_tasks_cost_their_base_once(node, images, layout, registry):
    layout.add("base", write(images / "base", {"bulk": os.urandom(16 * MIB)}), on="alpine")
    for number in range(20):
        registry.push(
            layout.add(f"t{number}", write(images / f"t{number}", {"task": str(number)}), on="base"),
            f"task:{number}",
        )

    def stored():
        for volume in node.get("/volumes"):
            node.get(f"/volumes/{volume['volumeID']}", wait="stored")
        # The first upload makes the repository's directory.
        measure = "if [ -d {0} ]; then du -sB1 {0}; else echo 0; fi"
        places = [f"{DATA}/store/layers", f"{DATA}/repository"]
        return [int(node.shell(measure.format(place)).split()[0]) for place in places]

    # What earlier tests left to upload must not count.
    eventually(lambda: node.metrics()["aenv_upload_backlog",] == 0)
    before, served = stored(), registry.bytes_served()
    volumes = [
        node.post("/volumes", 201, name=f"task{number}", image=f"task:{number}") for number in range(20)
    ]
    for grown in [after - then for after, then in zip(stored(), before, strict=True)] + [
        registry.bytes_served() - served
    ]:
        assert 16 * MIB < grown < 26 * MIB
    assert run(cold(node, "task:7"), "cat /task") == "7"
    for volume in volumes:
        node.api.delete(f"/volumes/{volume['volumeID']}")


def test_an_exported_snapshot_has_its_files_alone_and_starts_on_demand(node, registry, tmp_path):
    source = cold(node, "alpine", envVars={"KEY": "given-at-create"}, diskSizeMB=256)
    run(source, "yes deleted-$((6 * 7)) | head -c 1m >/gone; echo deleted-$((6 * 7)) >/small; sync")
    source.create_snapshot()
    digest = run(
        source, "head -c 24m /dev/urandom >/bulk; rm /gone /small; echo unsynced >/note; md5sum /bulk"
    )
    snapshot = source.create_snapshot().snapshot_id
    name = node.aenv("snapshot", "export", snapshot, "exported:v1").stdout.strip()
    assert name.startswith(f"{FROM_NODE}/exported:v1@sha256:")
    manifest = registry.manifest("exported", "v1")
    config = registry.blob("exported", manifest["config"])
    assert b"PATH=/opt/bin" in config and b"given-at-create" not in config
    (layer,) = manifest["layers"]
    (tmp_path / "layer").write_bytes(registry.blob("exported", layer))
    disk = subprocess.run([AENV, "layer", "cat", tmp_path / "layer"], capture_output=True, check=True).stdout
    assert (b"unsynced" in disk, b"deleted-42" in disk) == (True, False)

    served = registry.bytes_served()
    copy = cold(node, name, diskSizeMB=512)
    assert run(copy, "echo $KEY $(cat /note) $(df -m / | awk 'END { print ($2 > 450) }')") == "unsynced 1\n"
    assert registry.bytes_served() - served < 12 * MIB
    assert run(copy, "md5sum /bulk") == digest and registry.bytes_served() - served > 24 * MIB

    # What is read on demand is not checked against its digest, so another repository's image does not get it.
    registry.push(f"docker://{LOCAL}/exported:v1", "other:v1", "--preserve-digests")
    assert registry.manifest("other", "v1")["layers"] == [layer]
    served = registry.bytes_served()
    cold(node, "other:v1")
    assert registry.bytes_served() - served >= layer["size"]

    # A header and a trailer give the disk's size at their byte 48. Only a layer under others may state 2 TiB.
    huge = bytearray.fromhex(node.shell(f"od -An -v -tx1 $(ls -S {DATA}/store/layers/*.lsmt | tail -1)"))
    huge[48:56] = huge[48 - 4096 : 56 - 4096] = (2 << 40).to_bytes(8, "little")
    registry.tag_with_layer("exported", "v1", "unfinished", bytes(huge))
    for size in [{}, {"diskSizeMB": 512}]:
        refusal = node.api.post("/sandboxes-cold", json={"image": "exported:unfinished"} | size)
        assert "a disk of at most 1024 GiB" in error_of(refusal, 400)


@pytest.mark.full
def test_add_downloads_in_a_guest(node, create, tmp_path):
    add = "FROM alpine\nADD --checksum=sha256:{} http://{}/v2/ /answer\n"
    checksum = hashlib.sha256(b"{}").hexdigest()
    write(tmp_path, {"Dockerfile": add.format(checksum, FROM_NODE)})
    node.aenv("build", tmp_path, "--name", "added")
    assert run(create("added"), "cat /answer") == "{}"
    write(tmp_path, {"Dockerfile": add.format("0" * 64, FROM_NODE)})
    refused = node.aenv("build", tmp_path, "--name", "added", check=False)
    assert refused.returncode == 1 and f"its checksum is sha256:{checksum}, not sha256:000" in refused.stderr
