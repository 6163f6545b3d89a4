"""The tuned guest kernel, which `make test-full` builds first."""

import pytest
from e2e import AENV, PATIENCE, fork, run

pytestmark = [pytest.mark.full, pytest.mark.profile("tuned")]

START_DOCKER = """
set -e
tar -xf /docker.tar --keep-directory-symlink -C /
for name in iptables ip6tables; do ln -s xtables-nft-multi /usr/sbin/$name; done
containerd >/var/log/containerd.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do kill -0 $!; sleep 1; done
dockerd --containerd /run/containerd/containerd.sock >/var/log/dockerd.log 2>&1 &
until grep -q 'API listen' /var/log/dockerd.log; do
    kill -0 $! || { cat /var/log/dockerd.log >&2; exit 1; }
    sleep 1
done
mkdir /tmp/image
cp /bin/busybox /tmp/image
echo served >/tmp/image/index.html
tar -c -C /tmp/image . | docker import - web
docker run --detach --memory 64m --publish 8080:80 web /busybox httpd -f -h /
"""


def test_it_runs_forks_and_resumes_with_no_modules(sandbox):
    assert not sandbox.files.exists("/proc/modules")
    run(sandbox, "echo kept | tee file >/dev/shm/memory")
    [child] = fork(sandbox, 1)
    child.pause()
    child.connect()
    assert run(child, "cat file /dev/shm/memory; python3 -c 'print(6 * 7)'") == "kept\nkept\n42\n"
    assert "169.254.0.21" in run(child, "ip address show eth0")


@pytest.mark.timeout(1800)
def test_docker_serves_a_published_port_also_in_a_fork(sandbox):
    with open(AENV.parents[1] / "docker.tar", "rb") as archive:
        sandbox.files.write("/docker.tar", archive, user="root", request_timeout=PATIENCE)
    run(sandbox, START_DOCKER, user="root")
    assert run(sandbox, "docker info --format '{{.Driver}}'", user="root") == "overlay2\n"
    fetch = "curl --silent --retry 20 --retry-all-errors 169.254.0.21:8080"
    assert [run(each, fetch) for each in [sandbox, *fork(sandbox, 1)]] == ["served\n"] * 2
