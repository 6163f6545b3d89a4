"""Creates that name an image: as their template, in their metadata, or as a drive."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import aenv
import httpx
import pytest
from e2b import AsyncSandbox, Sandbox, SandboxException
from e2e import AENV, DATA, MIB, ROOT, TIMEOUT, error_of, eventually, fork, run
from leaks import at_rest, held
from oci import FROM_NODE, LOCAL, Layout, Registry, like_alpine, sh, write

pytestmark = pytest.mark.profile("images")


class Images:
    """A registry of images that each add a layer to `alpine`."""

    def __init__(self, directory):
        self.directory, self.layout = directory, Layout(directory / "layout")
        self.layout.add("alpine", like_alpine(directory / "alpine"), "--config.env", "FLAVOUR=musl")
        self.registry = Registry(directory)

    def push(self, name, text, *settings, bulk=0):
        """An image with `text` in /app/name."""
        tree = write(self.directory / text, {"app/name": text, "app/bulk": os.urandom(bulk)})
        self.registry.push(self.layout.add(text, tree, *settings, on="alpine"), name)

    def digest(self, name):
        inspect = ["skopeo", "inspect", "--tls-verify=false", "--format", "{{.Digest}}"]
        return sh(*inspect, f"docker://{LOCAL}/{name}").strip()

    def requests(self, kind):
        """How often the node has asked for `manifests` or for `blobs`."""
        return len(re.findall(rf'"GET \S+/{kind}/.*"aenv"', self.registry.log.read_text()))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    images = Images(tmp_path_factory.mktemp("images"))
    yield images
    images.registry.stop()


@pytest.fixture(autouse=True)
def empty_cache(node):
    node.api.delete("/build-cache")
    yield
    node.api.delete("/build-cache")


@pytest.fixture
def boots(node, empty_cache):
    """Gives the boots that have been cached during the test. Others may have left sizes of `base`."""

    def cached():
        return {
            item["id"] for item in node.get("/lineage") if item["kind"] == "template" and "name" not in item
        }

    earlier = cached()
    return lambda: cached() - earlier


def records(node):
    return node.shell(f"ls {DATA}/catalog/snapshots {DATA}/image-names")


async def test_a_burst_shares_one_pull_and_one_boot_and_later_creates_are_warm(node, images, create, boots):
    images.push("task:1", "one")
    empty, manifests, blobs = records(node), images.requests("manifests"), images.requests("blobs")
    with pytest.raises(SandboxException, match=r"image docker://task:2: .* 404 .*manifest unknown"):
        create("docker://task:2")
    for name, status in [("docker://", 400), ("docker://a b", 400), ("docker://127.0.0.1:1/task:1", 403)]:
        assert f"image {name}: " in error_of(
            node.api.post("/v2/sandboxes", json={"templateID": name}), status
        )
    assert records(node) == empty

    with ThreadPoolExecutor() as pool:
        first, _ = pool.map(create, ["docker://task:1", f"docker://{FROM_NODE}/task:1"])
    # Its configuration and its two layers.
    pulled = (manifests + 2, blobs + 3)
    assert (images.requests("manifests"), images.requests("blobs")) == pulled and len(boots()) == 1
    first.files.write("relative", "found")
    assert run(first, "echo $(whoami) $PWD $FLAVOUR $(cat relative)") == "root /root musl found\n"
    assert run(first, "echo $(whoami) $PWD", user="user") == "user /home/user\n"
    assert [listed["sandboxID"] for listed in node.get("/v2/sandboxes", template="docker://task:1")] == [
        first.sandbox_id
    ]

    # As slime creates a sandbox.
    metadata = {"image": "task:1", "size": "md"}
    routed = await AsyncSandbox.create(timeout=3600, metadata=metadata)
    assert (await routed.commands.run("cat /app/name", user="root", timeout=TIMEOUT)).stdout == "one"
    assert (await routed.get_info()).metadata == metadata

    # As verl does, here with the image that has been pulled.
    drive = {
        "driveID": "image_mount_0",
        "source": {"image": "task:1"},
        "mountPath": "/opt/tool",
        "readOnly": True,
    }
    request = {"timeout": 3600, "autoPause": False, "metadata": {}, "envVars": {}, "attachedDrives": [drive]}
    for template in ["base", "docker://task:1"]:
        made = node.api.post(
            "/sandboxes", json=request | {"templateID": template, "allow_internet_access": True}
        )
        assert "restore;" in made.headers["server-timing"]
        mounted = Sandbox.connect(made.json()["sandboxID"])
        assert run(mounted, "cat /opt/tool/app/name && ! touch /opt/tool/new", user="root") == "one"
    assert (images.requests("manifests"), images.requests("blobs")) == pulled and len(boots()) == 1


@pytest.mark.full
def test_the_work_of_a_caller_who_left_serves_the_next_even_after_a_restart(node, images, boots):
    images.push("left:1", "left", "--config.user", "7", "--config.workingdir", "/app")
    with pytest.raises(httpx.ReadTimeout):
        node.api.post("/v2/sandboxes", json={"templateID": "docker://left:1"}, timeout=1)
    made = eventually(boots)
    manifests = images.requests("manifests")
    assert node.get("/v2/sandboxes") == []

    node.restart_server()
    assert node.aenv("run", "docker://left:1", "--", "sh", "-c", "id -u; cat name").stdout == "7\nleft"
    assert (boots(), images.requests("manifests")) == (made, manifests)
    refusal = node.aenv("start", "-d", "docker://left:2", check=False).stderr
    assert "image docker://left:2: " in refusal and "manifest unknown" in refusal


@pytest.mark.full
def test_the_javascript_sdk_and_the_python_package_start_an_image(node, images):
    images.push("js:1", "js", "--config.workingdir", "/app")
    command = [AENV.parents[1] / "nodejs/bin/node", "--test", "--test-reporter=tap", "image.test.js"]
    settings = os.environ | {"IMAGE": "docker://js:1"}
    tap = subprocess.run(command, cwd=ROOT / "tests/e2e/js", env=settings, capture_output=True, text=True)
    assert "# pass 2\n" in tap.stdout, tap.stdout + tap.stderr
    assert aenv.Sandbox.from_image("js:1", request_timeout=TIMEOUT).files.read("/app/name") == "js"


@pytest.mark.full
def test_a_warm_drive_is_the_sandboxs_own_and_a_wrong_one_is_refused(node, images, create):
    images.push("data:1", "data")
    drive = {"driveID": "d", "source": {"image": "data:1"}, "readOnly": False, "subPath": "app"}

    def start():
        return Sandbox.connect(
            node.post("/v2/sandboxes", 201, templateID="base", attachedDrives=[drive])["sandboxID"]
        )

    writer = start()
    run(writer, "echo -n ' and more' >>/mnt/d/name", user="root")
    snapshot = writer.create_snapshot().snapshot_id
    # A snapshot is a template, so the image in its sandboxes' metadata is only a label.
    copies = [*fork(writer, 1), create(snapshot, metadata={"image": "data:1"}), start()]
    assert [run(copy, "cat /mnt/d/name") for copy in copies] == ["data and more", "data and more", "data"]

    for wrong, status, cause in [
        ({"source": {"image": "data:2"}}, 404, "image data:2: "),
        ({"mountPath": "/proc"}, 400, "cannot mount on"),
    ]:
        refusal = node.api.post(
            "/v2/sandboxes", json={"templateID": "base", "attachedDrives": [drive | wrong]}
        )
        assert cause in error_of(refusal, status)
    assert len(node.get("/v2/sandboxes")) == 4


@pytest.mark.full
@pytest.mark.profile("images-evicted")
def test_a_tag_is_followed_a_digest_is_not_and_a_silent_registry_stops_no_warm_start(node, images, create):
    def name_in(image):
        with create(f"docker://{image}") as sandbox:
            return sandbox.files.read("/app/name")

    images.push("moving:latest", "before")
    pinned = f"moving@{images.digest('moving')}"
    assert name_in(pinned) == "before"
    manifests = images.requests("manifests")
    assert name_in(pinned) == "before" and images.requests("manifests") == manifests

    assert name_in("moving") == "before"
    images.push("moving:latest", "after")
    # A node that is slow enough takes the registry for silent, once.
    eventually(lambda: name_in("moving") == "after")

    images.registry.process.send_signal(signal.SIGSTOP)
    try:
        assert name_in("moving") == "after"
    finally:
        images.registry.stop()
    try:
        assert name_in("moving") == "after"
        refusal = node.api.post("/v2/sandboxes", json={"templateID": "docker://moving:other"})
        assert "image docker://moving:other: cannot reach" in error_of(refusal, 502)
        assert name_in("moving") == "after"
    finally:
        images.registry = Registry(images.directory)


@pytest.mark.full
@pytest.mark.profile("images-evicted")
def test_an_evicted_image_takes_along_only_what_nothing_else_needs(node, images, create, boots):
    def stored():
        return int(node.shell(f"du -sB1 {DATA}/store/layers").split()[0])

    def attach(name):
        """Uses an image with no boot, so that its layers are all that it adds."""
        drives = [{"driveID": "d", "source": {"image": f"evicted:{name}"}}]
        made = node.post("/v2/sandboxes", 201, templateID="base", attachedDrives=drives)
        node.api.delete(f"/sandboxes/{made['sandboxID']}")

    for name, bulk in [("large", 32 * MIB), ("shared", 0), ("booted", 0), ("last", 0)]:
        images.push(f"evicted:{name}", name, bulk=bulk)
    layers = {file for file in at_rest(node)["files"] if "/store/layers/" in file}
    before = stored()
    attach("large")
    # It may evict a small image, whose pull an earlier test left under way.
    assert stored() > before + 24 * MIB
    # The bound holds across a restart: the next server knows which layers it may evict.
    eventually(lambda: node.shell(f"ls {DATA}/image-names"))
    node.restart_server()
    attach("shared")
    eventually(stored, lambda now: now < before + 16 * MIB)

    node.post("/volumes", 201, name="seeded", image="evicted:shared")
    sandbox = create("docker://evicted:booted")
    attach("last")
    eventually(lambda: not boots())
    assert run(fork(sandbox, 1)[0], "cat /app/name") == "booted"
    # Each fetches its configuration, and the second its own layer again too.
    for name, fetched in [("shared", 1), ("booted", 2)]:
        blobs = images.requests("blobs")
        attach(name)
        assert images.requests("blobs") == blobs + fetched

    node.clear()
    node.api.delete("/build-cache")
    eventually(
        lambda: {file for file in held(node)["files"] if "/store/layers/" in file} - layers,
        lambda left: not left,
    )
