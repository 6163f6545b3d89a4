"""Small images, assembled from the files of this machine's Debian packages, and a registry for them."""

import hashlib
import json
import re
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
from e2e import eventually

# An emulated node that is not offline finds this machine's loopback at 10.0.2.2.
PORT = 5071
LOCAL, FROM_NODE = f"127.0.0.1:{PORT}", f"10.0.2.2:{PORT}"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
ROOT_ACCOUNT = {"etc/passwd": "root:x:0:0:root:/root:/bin/sh\n", "etc/group": "root:x:0:\n"}


def sh(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def write(tree, files):
    for name, contents in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return tree


def install(tree, *paths):
    for path in paths:
        (tree / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tree / path.lstrip("/"))


def like_alpine(tree):
    """BusyBox and musl, with no bash, and a profile that resets PATH."""
    install(tree, "/bin/busybox", "/lib/ld-musl-x86_64.so.1")
    for applet in set(sh("/bin/busybox", "--list").split()) - {"busybox"}:
        (tree / "bin" / applet).symlink_to("busybox")
    profile = 'export PATH=/usr/bin:/bin\nfor s in /etc/profile.d/*.sh; do [ ! -r "$s" ] || . "$s"; done\n'
    return write(tree, ROOT_ACCOUNT | {"etc/profile": profile})


def like_ubuntu(tree, more=""):
    """bash, some of coreutils, the programs that `more` names, and Debian's own profile."""
    programs = [f"/bin/{name}" for name in "bash cat ln ls readlink run-parts sh sleep".split()]
    programs += ["/usr/bin/id", "/usr/bin/whoami", *(f"/usr/bin/{name}" for name in more.split())]
    install(tree, *programs, *set(re.findall(r"(/\S+) \(0x", sh("ldd", *programs))))
    defaults = Path("/usr/share/base-files")
    files = {"etc/profile": defaults / "profile", "etc/skel/.bashrc": defaults / "dot.bashrc"}
    return write(tree, ROOT_ACCOUNT | {name: path.read_text() for name, path in files.items()})


def without_shell(tree):
    """One static program, which prints its variables."""
    write(tree, {"app/env": Path("/bin/busybox").read_bytes()})
    (tree / "app/env").chmod(0o755)
    return tree


class Layout:
    """An OCI layout."""

    def __init__(self, directory):
        self.directory = directory
        sh("umoci", "init", "--layout", directory)

    def add(self, tag, tree, *settings, on=None):
        """An image with `tree`, a directory or a tar, on top. Gives its name for skopeo and aenv."""
        image = f"{self.directory}:{tag}"
        sh(
            *(
                ["umoci", "tag", "--image", f"{self.directory}:{on}", tag]
                if on
                else ["umoci", "new", "--image", image]
            )
        )
        layer = f"{tree}.tar" if tree.is_dir() else tree
        if tree.is_dir():
            sh("tar", "-cf", layer, "--owner=0", "--group=0", "--mode=go+rX", "-C", tree, ".")
        sh("umoci", "raw", "add-layer", "--image", image, layer)
        sh("umoci", "config", "--image", image, *settings)
        return f"oci:{image}"


class Registry:
    """Docker's registry, on loopback unless a test's own network has another address for it."""

    def __init__(self, directory, host="127.0.0.1"):
        self.log, self.host = directory / "log", host
        storage = f"storage: {{filesystem: {{rootdirectory: {directory}/blobs}}}}"
        write(directory, {"config.yml": f"version: 0.1\n{storage}\nhttp: {{addr: '{host}:{PORT}'}}\n"})
        command = ["docker-registry", "serve", directory / "config.yml"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=subprocess.DEVNULL)
        eventually(self.is_up)

    def is_up(self):
        assert self.process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex((self.host, PORT)) == 0

    def push(self, image, name, *options):
        sh(
            "skopeo",
            "copy",
            *options,
            "--src-tls-verify=false",
            "--dest-tls-verify=false",
            image,
            f"docker://{self.host}:{PORT}/{name}",
        )

    def manifest(self, repository, tag):
        return httpx.get(
            f"http://{LOCAL}/v2/{repository}/manifests/{tag}", headers={"Accept": MANIFEST}
        ).json()

    def blob(self, repository, descriptor):
        return httpx.get(f"http://{LOCAL}/v2/{repository}/blobs/{descriptor['digest']}").content

    def tag_with_layer(self, repository, tag, new_tag, layer):
        """Makes an image like another, which has one layer, with these bytes in that layer's place."""
        url, digest = f"http://{LOCAL}/v2/{repository}", f"sha256:{hashlib.sha256(layer).hexdigest()}"
        upload = httpx.post(f"{url}/blobs/uploads/").headers["location"]
        httpx.put(f"{upload}&digest={digest}", content=layer).raise_for_status()
        manifest = self.manifest(repository, tag)
        old = manifest["layers"][0]["digest"]
        manifest["layers"][0]["size"] = len(layer)
        text = json.dumps(manifest).replace(old, digest)
        httpx.put(
            f"{url}/manifests/{new_tag}", headers={"Content-Type": MANIFEST}, content=text
        ).raise_for_status()

    def bytes_served(self):
        return sum(map(int, re.findall(r'"GET \S+/blobs/\S+ \S+ 20\d (\d+)', self.log.read_text())))

    def stop(self):
        self.process.kill()
        self.process.wait()
