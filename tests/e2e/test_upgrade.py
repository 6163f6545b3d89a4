"""What the last release has stored opens whole, and the guests that it runs are adopted."""

import subprocess

import pytest
from e2b import Sandbox, Template, Volume
from e2e import AENV, DATA, TIMEOUT, fork, run
from test_crash import until_serving
from test_repository import FAILPOINTS, connect, mark, marked, new_node, new_subject, s3  # noqa: F401

RELEASED = AENV.parents[1] / "released/bin/aenv"
BINARIES = "/opt/aenv/bin"

pytestmark = [pytest.mark.full, pytest.mark.timeout(2400)]


def replace_programs(node, scratch):
    """Puts this build's programs in a running node, linked as `aenv up` would have them."""
    for name in ["aenv-server", "aenv-storage", "aenv-vmm"]:
        program = AENV.with_name(name)
        if name != "aenv-vmm":
            relink = [
                "--set-interpreter",
                "/opt/aenv/lib/ld.so",
                "--force-rpath",
                "--set-rpath",
                "/opt/aenv/lib",
            ]
            subprocess.run(["patchelf", *relink, "--output", scratch / name, program], check=True)
            program = scratch / name
        install = f"cd {BINARIES}; cat >new; chmod +x new; mv new {name}"
        with program.open("rb") as contents:
            subprocess.run(
                node.command("debug", "shell", "--", "sh", "-ec", install), stdin=contents, check=True
            )


def create(template, **options):
    return Sandbox.create(template, timeout=3600, request_timeout=TIMEOUT, **options)


def assert_whole(node, paused, value):
    """Its snapshot, its template, and a paused sandbox with its volume."""
    with create("kept") as restored:
        assert marked(node, restored) == 1
    with create("built") as built:
        assert built.files.read("/tmp/step") == "ran\n"
    sandbox = connect(paused.sandbox_id)
    assert marked(node, sandbox) == value and sandbox.files.read("/mnt/file") == "written\n"
    return sandbox


@pytest.mark.parametrize("repository", ["", "s3://aenv/upgrade"], ids=["directory", "s3"])
def test_a_node_of_the_last_release_is_upgraded_while_its_guests_run(new_node, tmp_path, repository):  # noqa: F811
    node = new_node("upgraded", program=RELEASED, AENV_REPOSITORY=repository)
    Template.build(Template().from_template("base").run_cmd("echo ran >/tmp/step"), "built", memory_mb=256)
    running = new_subject(node)
    running.create_snapshot(name="kept")
    paused = create("kept", volume_mounts={"/mnt": Volume.create("work")})
    mark(node, paused, 2)
    run(paused, "echo written >/mnt/file", user="root")
    node.post(f"/sandboxes/{paused.sandbox_id}/pause?wait=stored", 204)
    for name in ["kept", "built"]:
        node.get(f"/snapshots/{name}", wait="stored")
    (unsent,) = fork(running, 1)
    unsent.pause()
    mark(node, running, 3)
    vmm = node.vmm_of(running)

    replace_programs(node, tmp_path)
    # The first new server dies in the middle of the migration.
    node.shell(f"echo 'kill 4' >{FAILPOINTS}/catalog.write")
    assert "exit code 137" in node.aenv("restart", check=False).stderr
    until_serving(node)
    node.shell(f"test -e {FAILPOINTS}/catalog.write.held -a -f {DATA}/store/snapshots -a ! -e {DATA}/paused")
    assert (node.vmm_of(running), marked(node, running)) == (vmm, 3)
    assert [node.get(f"/sandboxes/{s.sandbox_id}")["storage"] for s in [paused, unsent]] == [
        "stored",
        "local",
    ]
    assert marked(node, fork(running, 1)[0]) == 3 and marked(node, connect(unsent.sandbox_id)) == 1
    paused = assert_whole(node, paused, 2)
    mark(node, paused, 4)
    node.post(f"/sandboxes/{paused.sandbox_id}/pause?wait=stored", 204)

    settings = node.settings
    node.stop()
    refused = node.aenv("up", "--offline", "--port", "0", check=False)
    assert refused.returncode == 1 and "store/snapshots" in refused.stderr, (
        "the older release would delete every layer"
    )
    # With S3, a node with an empty disk takes its place.
    node.program = AENV
    if repository:
        node.directory = tmp_path / "replacement"
    node.use(settings)
    assert_whole(node, paused, 4)
    assert marked(node, connect(running.sandbox_id)) == 3
    assert node.aenv("repo", "check").returncode == 0
