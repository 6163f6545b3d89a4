"""A small package `greeting` for each package manager, laid out as its registry would be."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
import zipfile

HOST = "packages.test"
# The paths of the packages themselves.
WHEEL = "/python/greeting/greeting-1.0-py3-none-any.whl"
TARBALL = "/npm/greeting-1.0.0.tgz"
CRATE = "/cargo/files/greeting-1.0.0.crate"
DEB = "/debian/greeting_1.0_all.deb"


def publish(files):
    def put(path, content):
        (file := files / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    with zipfile.ZipFile(put(WHEEL, b""), "w") as wheel:
        wheel.writestr("greeting.py", "print('hello from pip')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "greeting.py,,\n",
        }.items():
            wheel.writestr(f"greeting-1.0.dist-info/{name}", text)
    put("python/greeting/index.html", f'<!DOCTYPE html><a href="{WHEEL}">{WHEEL.rpartition("/")[2]}</a>')

    manifest = {"name": "greeting", "version": "1.0.0"}
    tarball = archive(
        "package", {"package.json": json.dumps(manifest), "index.js": "console.log('hello from npm')"}
    )
    put(TARBALL, tarball)
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode()
    version = manifest | {"dist": {"tarball": f"https://{HOST}{TARBALL}", "integrity": integrity}}
    put(
        "npm/greeting",
        json.dumps(manifest | {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}),
    )

    crate = archive(
        "greeting-1.0.0", {"Cargo.toml": '[package]\nname="greeting"\nversion="1.0.0"', "src/lib.rs": ""}
    )
    put(CRATE, crate)
    put("cargo/config.json", json.dumps({"dl": f"https://{HOST}/cargo/files/{{crate}}-{{version}}.crate"}))
    release = {"name": "greeting", "vers": "1.0.0", "deps": [], "features": {}, "cksum": sha256(crate)}
    put("cargo/gr/ee/greeting", json.dumps(release))

    control = "Package: greeting\nVersion: 1.0\nArchitecture: all\nMaintainer: tests\nDescription: greets\n"
    put("deb/usr/share/greeting", "hello from apt\n")
    put("deb/DEBIAN/control", control)
    subprocess.run(
        ["dpkg-deb", "--build", files / "deb", deb := put(DEB, b"")], check=True, capture_output=True
    )
    content = deb.read_bytes()
    put(
        "debian/Packages", f"{control}Filename: {deb.name}\nSize: {len(content)}\nSHA256: {sha256(content)}\n"
    )

    put("project/README", "hello from git\n")
    git = "git init -q && git add . && git -c user.name=tests -c user.email=tests@test commit -qm first"
    subprocess.run(git, shell=True, cwd=files / "project", check=True)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def archive(top, texts):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        for name, text in texts.items():
            (member := tarfile.TarInfo(f"{top}/{name}")).size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()
