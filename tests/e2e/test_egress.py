"""The egress gateway, with Linux guests: that their programs trust it, and that no secret gets into them.

`tests/egress` has what needs no Linux. No guest here trusts the servers' own authority, so whatever it
fetches over TLS has come through the gateway.
"""

import os
import shutil
import subprocess
from pathlib import Path

import aenv
import packages
import pytest
from e2b import Secret
from e2e import AENV, DATA, TIMEOUT, error_of, eventually, fork, routing, run
from internet import HOST_FROM_NODE, Internet
from packages import HOST

pytestmark = pytest.mark.profile("egress")
VALUE = "sk-never-in-a-guest-64f0"
RULES = {"api.test": [{"transform": {"headers": {"Authorization": "Bearer ${e2b.secrets.model}"}}}]}
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
PIP = f"pip install -q --disable-pip-version-check --target /tmp/pip -i https://{HOST}/python greeting"
APT = f"""
    echo 'deb [trusted=yes] https://{HOST}/debian ./' >/tmp/sources.list
    apt='apt-get -qq -o Dir::Etc::SourceList=/tmp/sources.list -o Dir::Etc::SourceParts=/none'
    $apt update && $apt install greeting >/dev/null && cat /usr/share/greeting
"""


@pytest.fixture(scope="module")
def servers(internet_directory):
    internet = Internet(internet_directory, "127.0.0.1", HOST_FROM_NODE)
    packages.publish(internet.files)
    yield internet
    internet.stop()


@pytest.fixture
def internet(node, servers):
    servers.forget()
    Secret.create("model", VALUE)
    yield servers
    Secret.destroy("model")


def keys_seen(internet):
    return {seen.headers.get("authorization") for seen in internet.requests}


def test_a_guests_programs_trust_the_gateway_and_no_layer_holds_the_secret(node, internet, create):
    sandbox = create(allow_internet_access=False)
    sandbox.update_network({"rules": RULES})
    fetch = "import urllib.request as r; print(r.urlopen('https://api.test/count/guest').read().decode())"
    script = f"""set -e
        sudo curl -sS --http2 https://api.test/count/guest; python3 -c "{fetch}"
        git clone -q https://api.test/git/project; cat project/README; echo in-the-guest-$((6 * 7)) >note"""
    assert run(sandbox, script) == "12\nhello from git\n"
    checkpoint = node.post(f"/sandboxes/{sandbox.sandbox_id}/checkpoints", 201)["snapshotID"]
    node.post(f"/sandboxes/{sandbox.sandbox_id}/rewind", 200, snapshotID=checkpoint, timeout=3600)
    assert run(sandbox, "curl -sS https://api.test/count/guest") == "3"
    assert keys_seen(internet) == {f"Bearer {VALUE}"}
    log = aenv.Sandbox.connect(sandbox.sandbox_id, timeout=3600).network_log().entries
    assert {entry.kind for entry in log if entry.host == "api.test" and entry.allowed} == {
        "lookup",
        "connection",
        "request",
    }

    sandbox.pause()
    # Older files are from before the secret existed.
    newer = f"find {DATA} -type f ! -name reserve -newer {DATA}/egress/key.json -print0"
    found = node.shell(f"{newer} | xargs -0 grep -haoF -e {VALUE} -e in-the-guest-42 | sort -u")
    assert found == "in-the-guest-42\n" and VALUE not in node.log()


def test_the_proxy_speaks_tls_to_https_ports(node, internet, create):
    sandbox = create(network={"https_ports": [8443, 8444]})
    for name in ["server.pem", "server.key"]:
        sandbox.files.write(name, (internet.directory / name).read_text())
    serve = "socat OPENSSL-LISTEN:8443,fork,cert=server.pem,key=server.key,verify=0 TCP:127.0.0.1:49983"
    sandbox.commands.run(
        f"{serve} & socat TCP-LISTEN:8444,fork TCP:127.0.0.1:49983", background=True, timeout=0
    )
    (child,) = fork(sandbox, 1)
    eventually(lambda: node.anonymous.get("/health", headers=routing(child, 8443)).status_code == 204)
    assert child.get_info().network["https_ports"] == [8443, 8444]
    eventually(lambda: "TLS to it failed" in node.anonymous.get("/health", headers=routing(child, 8444)).text)


def upload_programs(sandbox, tmp_path, *paths):
    """Puts this machine's files, with the libraries that they need besides libc's own, under `/opt/host`."""
    listed = subprocess.run(["ldd", paths[0]], capture_output=True, text=True, check=True).stdout.split()
    libraries = {Path(word) for word in listed if word.startswith("/")}
    own = ("libc.", "libm.", "libdl.", "libpthread.", "librt.", "ld-linux")
    (tree := tmp_path / "host").mkdir()
    for path in [*paths, *(library for library in libraries if not library.name.startswith(own))]:
        (shutil.copytree if path.is_dir() else shutil.copy)(path, tree / path.name)
    archive = subprocess.run(["tar", "-c", "-C", tmp_path, "host"], capture_output=True, check=True).stdout
    sandbox.files.write("/opt/host.tar", archive, user="root", request_timeout=TIMEOUT)
    run(sandbox, "tar -xf /opt/host.tar -C /opt && rm /opt/host.tar", user="root")


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_forks_install_packages_as_ever_and_each_is_fetched_once(internet, sandbox, tmp_path):
    search = f"{AENV.parents[1]}/nodejs/bin:{os.environ['PATH']}"
    node, npm = (Path(shutil.which(name, path=search)).resolve() for name in ["node", "npm"])
    upload_programs(sandbox, tmp_path, node, npm.parents[1])
    script = f"""set -e
        {PIP}; python3 /tmp/pip/greeting.py; {APT}
        cd /tmp; node='env LD_LIBRARY_PATH=/opt/host /opt/host/{node.name}'
        $node /opt/host/npm/bin/npm-cli.js install --silent --no-audit --registry https://{HOST}/npm greeting
        $node node_modules/greeting"""
    for child in fork(sandbox, 2):
        assert run(child, script, user="root") == "hello from pip\nhello from apt\nhello from npm\n"
    downloads = [seen.path for seen in internet.requests if seen.method == "GET"]
    assert [downloads.count(path) for path in [packages.WHEEL, packages.DEB, packages.TARBALL]] == [1, 1, 1]


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_containers_trust_the_gateway_and_their_images_gain_nothing(internet, create):
    sandbox = create(network={"rules": RULES})
    with open(AENV.parents[1] / "docker.tar", "rb") as archive:
        sandbox.files.write("/docker.tar", archive, user="root", request_timeout=TIMEOUT)
    script = """set -e
        tar -xf /docker.tar --keep-directory-symlink -C /
        containerd >/var/log/containerd.log 2>&1 &
        until [ -S /run/containerd/containerd.sock ]; do kill -0 $!; sleep 1; done
        dockerd --containerd /run/containerd/containerd.sock >/var/log/dockerd.log 2>&1 &
        until grep -q 'API listen' /var/log/dockerd.log; do kill -0 $!; sleep 1; done
        libraries=$(ldd /usr/bin/curl | grep -o '/[^ ]*')
        tar -ch /bin/busybox /usr/bin/curl $libraries | docker import - curl >/dev/null
        docker run --rm curl curl -sS https://api.test/count/container
        docker run --detach --name idle curl /bin/busybox sleep 9999 >/dev/null
        docker exec idle curl -sS https://api.test/count/container
        docker diff idle; docker inspect idle | grep -c aenv-trust || true"""
    assert run(sandbox, script, user="root") == "120\n"
    assert keys_seen(internet) == {f"Bearer {VALUE}"}


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_build_is_recorded_and_replayed_and_its_layers_lack_the_authority(
    node, internet, create, no_templates_left, tmp_path
):
    (tmp_path / "Dockerfile").write_text(f"""
FROM template://base AS fetched
RUN curl -sS https://other.test/count/built >/answer
# The next step finds an image without authorities.
RUN cp {BUNDLE} /during && rm {BUNDLE}
RUN curl -sS https://other.test/count/rootless >>/answer
FROM template://base
COPY --from=fetched /answer /during /fetched/
COPY --from=fetched /etc/ssl/certs /fetched/certs
COPY --from=fetched /usr/local /fetched/local
""")
    authority = node.api.get("/network/authority").text.splitlines()[1]
    for name, flag in [("recorded", "--record"), ("replayed", "--replay")]:
        internet.forget()
        # The second time, no step may come from the cache.
        node.aenv("build", tmp_path, "--name", name, flag, "built", "--no-cache")
        assert (internet.requests == internet.lookups == []) == (name == "replayed")
        sandbox = create(name)
        assert "recording" not in node.get(f"/sandboxes/{sandbox.sandbox_id}")["network"]
        report = f"cd /fetched; cat answer; grep -rlF -- {authority}; find -name '*aenv*' -o -name runc"
        assert run(sandbox, report) == "11during\n"

    (tmp_path / "Dockerfile").write_text(
        "FROM template://base\nRUN curl -sS --fail-with-body https://other.test/new\n"
    )
    failed = node.aenv("build", tmp_path, "--name", "other", "--replay", "built", check=False)
    assert (
        failed.returncode
        and "GET https://other.test/new is not in the recording built" in failed.stdout + failed.stderr
    )
    node.aenv("recording", "rm", "built")
    error_of(node.api.get("/recordings/built"), 404)
