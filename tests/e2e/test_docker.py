"""Debian's Docker in a sandbox, on each kernel; and a sandbox beside one of its containers."""

import re
import shlex

import pytest
from e2e import AENV, TIMEOUT, fork, run

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

START_DOCKER = """
set -e
tar -xf /docker.tar --keep-directory-symlink -C /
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
docker run --detach --name web --memory 64m --publish 8080:80 web /busybox httpd -f -h /
"""
# One line for each thing that a runtime supplies. The masks over /proc and /sys only confine a container.
SURVEY = r"""
stat -Lc 'device %n %F %a' /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/shm
for name in /dev/* /etc/*; do echo "file $name"; done
awk '$2 !~ "^/(proc|sys|etc)/" && $2 != "/" && $2 != "/dev" { print "mount", $2, $3 }' /proc/mounts
env | sed 's/=.*//; s/^/variable /'
grep -s '' /proc/sys/net/ipv4/* /proc/sys/net/core/* /proc/sys/fs/mqueue/* | sed 's/^/sysctl /'
sed -E 's/^/limit /; s/(open files) +[0-9]+ +/\1 at most /' /proc/self/limits
echo "umask $(umask)"
"""
# Each network namespace has its own key, and shows the size of a table that it shares as negative.
INCOMPARABLE = re.compile("tcp_fastopen_key|hash_entries")


@pytest.mark.parametrize(
    "_", [pytest.param(name, marks=pytest.mark.profile(name)) for name in ["ublk", "tuned"]]
)
def test_docker_serves_a_published_port_also_in_a_fork_and_supplies_nothing_that_a_sandbox_lacks(sandbox, _):
    with open(AENV.parents[1] / "docker.tar", "rb") as archive:
        sandbox.files.write("/docker.tar", archive, user="root", request_timeout=TIMEOUT)
    run(sandbox, START_DOCKER, user="root")
    assert run(sandbox, "docker info --format '{{.Driver}}'", user="root") == "overlay2\n"
    fetch = "curl --silent --retry 20 --retry-all-errors 169.254.0.21:8080"
    assert [run(each, fetch) for each in [sandbox, *fork(sandbox, 1)]] == ["served\n"] * 2

    container, own = (
        set(run(sandbox, f"{shell} sh -c {shlex.quote(SURVEY)}", user="root").splitlines())
        for shell in ["docker exec web /busybox", "busybox"]
    )
    kinds = {"device", "file", "mount", "variable", "sysctl", "limit", "umask"}
    assert {line.split()[0] for line in container} == kinds
    assert sorted(line for line in container - own if not INCOMPARABLE.search(line)) == []
