"""Each way of installing gives a node that works with the checkout gone.

Each goes into a mount namespace, where this machine's directories take writes that are thrown away.
"""

import functools
import http.server
import os
import shutil
import subprocess
import threading

import pytest
from e2e import AENV, ROOT

pytestmark = pytest.mark.full
TARGET = AENV.parents[1]

PRELUDE = """
for top in usr etc var; do
    mkdir "$top" "$top.work"
    mount -t overlay -o "lowerdir=/$top,upperdir=$top,workdir=$top.work" overlay "/$top"
done
for checkout in "$@"; do mount -t tmpfs gone "$checkout"; done
export PATH=/usr/local/bin:/usr/bin:/usr/sbin AENV_DATA_DIR=$PWD/node
[ -z "$(command -v aenv)" ]
"""
USE = """
trap 'aenv down' EXIT
aenv up --port 0 --offline
aenv run base -- python3 -V
"""


def after(installation, directory, then=""):
    script = PRELUDE + installation + USE + then
    command = ["unshare", "--mount", "bash", "-ec", script, "bash", TARGET.resolve(), ROOT]
    result = subprocess.run(command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0 and "Python 3." in result.stdout, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def release(tmp_path):
    yield shutil.copytree(TARGET / "dist", tmp_path / "release")
    shutil.rmtree(tmp_path)


def test_the_debian_package(release):
    # Saved on Windows, and read by a node that is emulated.
    installation = """dpkg --install release/aenv-amd64.deb
        printf 'node-id = "from-the-file"\\r\\n' >>/etc/aenv/aenv.toml"""
    checks = """aenv node list
        zcat /usr/share/man/man1/aenv{,-fork,-server,-server-gateway}.1.gz | grep -c '^.TH'
        bash -n /usr/share/bash-completion/completions/aenv
        systemd-analyze verify --man=false aenv.service aenv-gateway.service 2>&1 | (! grep aenv)"""
    printed = after(installation, release.parent, checks)
    assert '"id": "from-the-file"' in printed and printed.endswith("\n4\n")


def test_the_tarball_by_the_install_script(release):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=release)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert "Installed aenv" in after(f"curl --silent {url}/install.sh | sh -s {url}", release.parent)
        server.shutdown()

    with (release / "aenv-x86_64-linux.tar.gz").open("ab") as tarball:
        tarball.write(b"x")
    settings = os.environ | {"PREFIX": str(release / "prefix")}
    refused = subprocess.run(
        ["sh", release / "install.sh", release], env=settings, capture_output=True, text=True
    )
    assert "does not match its checksum" in refused.stderr and not list(release.glob("prefix/bin/*"))


def test_cargo_install_from_git(tmp_path):
    """`make` has run cargo, which needs the network, on a clone that it then removed."""
    shutil.copytree(TARGET / "from-git/bin", tmp_path / "bin")
    after("PATH=$PWD/bin:$PATH", tmp_path)
    shutil.rmtree(tmp_path)
