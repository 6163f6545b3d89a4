"""The tuned guest kernel, which `make test-full` builds first."""

import pytest
from e2b import Sandbox
from e2e import TIMEOUT, fork, run

pytestmark = [pytest.mark.full, pytest.mark.profile("tuned")]


def test_it_runs_forks_and_resumes_with_no_modules(sandbox):
    assert not sandbox.files.exists("/proc/modules")
    run(sandbox, "echo kept | tee file >/dev/shm/memory")
    [child] = fork(sandbox, 1)
    child.pause()
    child.connect()
    assert run(child, "cat file /dev/shm/memory; python3 -c 'print(6 * 7)'") == "kept\nkept\n42\n"
    assert "169.254.0.21" in run(child, "ip address show eth0")


def test_a_paused_sandbox_keeps_its_kernels_modules_when_the_node_changes_kernel(node, create, profiles):
    node.use(profiles["ublk"])
    sandbox = create()
    sandbox.pause()
    node.use(profiles["tuned"])
    assert not create().files.exists("/proc/modules")
    sandbox = Sandbox.connect(sandbox.sandbox_id, timeout=3600, request_timeout=TIMEOUT)
    assert "dummy" in run(sandbox, "sudo modprobe dummy; lsmod")
