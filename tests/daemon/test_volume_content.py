"""The daemon's half of the volume content API. A directory stands for the disk."""

import os

import pytest

OWNER = {"uid": os.geteuid(), "gid": os.getegid()}


@pytest.fixture
def disk(daemon, tmp_path):
    (tmp_path / "disk").mkdir()
    daemon.init(mounts=[{"path": f"{tmp_path}/disk"}])
    return tmp_path / "disk"


@pytest.fixture
def call(daemon, disk):
    def call(method, resource, path, content=None, json=None, **params):
        url = f"/drives/0/{resource}"
        return daemon.http.request(
            method, url, params=OWNER | params | {"path": path}, content=content, json=json
        )

    return call


def test_force_makes_parents_and_replaces(call, disk):
    assert call("PUT", "file", "/a/b/é", b"one").status_code == 404
    assert call("PUT", "file", "a/b/é", b"one", force=True, mode=0o4750).json()["mode"] == 0o4750
    assert call("PUT", "file", "/a/b/é", b"two").status_code == 409
    assert call("PUT", "file", "/a/b", b"two", force=True).status_code == 409
    data = os.urandom(3_000_001)
    assert call("PUT", "file", "/a/b/é", data, force=True).json()["size"] == len(data)
    assert call("GET", "file", "/a/./b//é").content == data
    assert [call("POST", "dir", "/a", force=force).status_code for force in [False, True]] == [409, 201]
    assert call("POST", "dir", "/a/b/é", force=True).status_code == 409
    assert call("PATCH", "path", "/a/b", json={"mode": 0o700}).json()["mode"] == 0o700

    (disk / "lost+found").mkdir()
    listed = [(entry["path"], entry["type"]) for entry in call("GET", "dir", "/", depth=3).json()]
    assert listed == [("/a", "directory"), ("/a/b", "directory"), ("/a/b/é", "file")]
    assert [call("DELETE", "path", path).status_code for path in ["/", "/a", "/a"]] == [400, 204, 404]


def test_no_path_or_link_leads_out_of_the_disk(call, disk):
    (secret := disk.with_name("secret")).write_text("outside")
    (disk / "absolute").symlink_to(secret)
    (disk / "up").symlink_to("..")
    mode = secret.stat().st_mode
    for path in ["../secret", "/absolute", "/up/secret"]:
        assert call("GET", "file", path).status_code == 404
        assert call("PATCH", "path", path, json={"mode": 0}).status_code == 404
    assert call("GET", "path", "/absolute").json()["target"] == str(secret)
    assert "secret" not in [entry["name"] for entry in call("GET", "dir", "/up", depth=5).json()]
    for path in ["/absolute", "/up/secret"]:
        assert call("PUT", "file", path, b"inside", force=True).status_code == 201
    assert (secret.read_text(), secret.stat().st_mode, (disk / "secret").read_text()) == (
        "outside",
        mode,
        "inside",
    )


def test_an_upload_that_breaks_off_leaves_the_old_file(call, disk):
    def broken():
        yield b"half"
        raise InterruptedError

    (disk / "file").write_text("whole")
    with pytest.raises(InterruptedError):
        call("PUT", "file", "/file", broken(), force=True)
    assert call("GET", "file", "/file").text == "whole" and os.listdir(disk) == ["file"]


def test_bad_requests_are_refused_by_cause(daemon, call, disk):
    os.mkfifo(disk / "pipe")
    assert "is not a file" in call("GET", "file", "/pipe").text
    assert "is not a directory" in call("GET", "dir", "/pipe").text
    assert "mode must be" in call("POST", "dir", "/new", mode="rwx").text
    assert "no path" in call("GET", "path", "").text
    assert daemon.http.get("/drives/1/path?path=/").status_code == 404
    assert daemon.http.get("/drives/0/path?path=/", headers={"X-Access-Token": "other"}).status_code == 401
