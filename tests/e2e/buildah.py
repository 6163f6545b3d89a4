"""Another builder of Dockerfiles, and the images and files that both it and aenv are given."""

import io
import json
import os
import subprocess
import tarfile

from e2e import AENV
from oci import Layout, like_alpine, write

PROGRAM = AENV.parents[1] / "buildah/bin/buildah"
ACCOUNTS = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n",
    "etc/group": "root:x:0:\nstaff:x:50:app\napp:x:1001:\n",
}
# Prints an archive of all but what a runtime supplies.
PACK_ROOT = "cd / && tar -c $(ls -A | grep -vxE 'dev|etc|lib|lost.found|proc|run|sys|tmp') etc/passwd"


def base_images(directory):
    """An OCI layout with the images `base` and `other`."""
    layout, tree = Layout(directory / "layout"), write(like_alpine(directory / "base"), ACCOUNTS)
    settings = ["--config.env=PATH=/bin", "--config.env=FLAVOUR=musl", "--config.cmd=sh"]
    layout.add("base", tree, *settings, "--config.label=inherited=yes", "--config.label=kept=yes")
    layout.add("other", write(directory / "other", {"etc/flavour": "other\n"}), "--config.cmd=none")
    return layout.directory


def make_context(directory):
    names = ["a.txt", "b.md", "with space.txt", "arr[0].txt", "not-an-archive.tar", "left.log", "kept.log"]
    names += ["src/main.c", "src/run.sh", "src/sub/util.c", "src/sub/util.h", "src/sub/notes", "junk/a"]
    write(directory, {name: f"{name}\n" for name in names} | {".dockerignore": "*.log\n!kept.log\njunk\n"})
    (directory / "src/run.sh").chmod(0o700)
    (directory / "src/sub").chmod(0o750)
    (directory / "src/empty").mkdir()
    (directory / "src/relative").symlink_to("sub//./notes")
    (directory / "link-to-file").symlink_to("b.md")
    (directory / "link-to-src").symlink_to("src")
    with tarfile.open(directory / "bundle.tar.gz", "w:gz") as bundle:
        for name, fields in {
            "inner": {"type": tarfile.DIRTYPE, "mode": 0o711},
            "inner/file": {"uid": 12, "gid": 13, "mode": 0o2755},
            "inner/hard": {
                "type": tarfile.LNKTYPE,
                "linkname": "inner/file",
                "uid": 12,
                "gid": 13,
                "mode": 0o2755,
            },
            "inner/soft": {"type": tarfile.SYMTYPE, "linkname": "/etc/passwd"},
        }.items():
            bundle.addfile(member(name, fields))
    return directory


def member(name, fields):
    info = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def listing(archive):
    """Each path's type, mode, owner and contents or target, and its file's other names."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        names = {}
        for entry in tar:
            names.setdefault(entry.linkname if entry.islnk() else entry.name, []).append(entry.name)
        files = {}
        for first, all_names in names.items():
            entry = tar.getmember(first)
            contents = tar.extractfile(entry).read().decode("latin-1") if entry.isfile() else entry.linkname
            kind = {b"0": "file", b"2": "link", b"3": "device", b"5": "directory", b"6": "fifo"}[entry.type]
            for name in all_names:
                others = sorted(set(all_names) - {name})
                files[name] = (f"{kind} {entry.mode & 0o7777:o} {entry.uid}:{entry.gid}", contents, *others)
        return files


class Buildah:
    """It keeps its images in a directory of its own, and asks no registry."""

    def __init__(self, directory):
        assert PROGRAM.exists(), "`make test-full` installs buildah"
        policy = json.dumps({"default": [{"type": "insecureAcceptAnything"}]})
        network = f'[network]\nnetwork_config_dir = "{directory}"\n'
        files = {"policy.json": policy, "registries.conf": "", "containers.conf": network}
        self.directory = write(directory, files)

    def __call__(self, verb, *arguments):
        command = [PROGRAM, "--root", self.directory / "root", "--runroot", self.directory / "run"]
        command += ["--storage-driver", "vfs", "--registries-conf", self.directory / "registries.conf", verb]
        if verb in ("build", "from", "pull", "push"):
            command += ["--signature-policy", self.directory / "policy.json"]
        if verb in ("build", "from"):
            # By default it asks for more than a container's root may have.
            command += ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"]
        environment = {"PATH": f"{PROGRAM.parent}:{os.environ['PATH']}", "HOME": self.directory}
        environment |= {"BUILDAH_ISOLATION": "chroot", "CONTAINERS_CONF": self.directory / "containers.conf"}
        result = subprocess.run([*command, *arguments], capture_output=True, env=environment)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout

    def load(self, image, name):
        self("tag", self("pull", "--quiet", image).decode().strip(), name)

    def build(self, name, dockerfile, context, *options):
        # Only Docker's format has SHELL, ONBUILD and HEALTHCHECK.
        settings = ["--format=docker", "--pull=never", "--identity-label=false", "--layers"]
        self("build", *settings, "--tag", name, "--file", dockerfile, *options, context)

    def result(self, name):
        """An image's files and its configuration."""
        container = self("from", "--pull=never", name).decode().split()[-1]
        files = listing(self("run", "--user=0", container, "sh", "-c", PACK_ROOT))
        return files, json.loads(self("inspect", "--type=image", name))["Docker"]["config"]
