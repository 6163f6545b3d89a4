import gzip
import io
import os
import tarfile
from pathlib import Path

import pytest
from e2b import (
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
)

OCTETS = {"Content-Type": "application/octet-stream"}


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}])
@pytest.mark.parametrize("size", [0, 5, 256 << 10, 3_000_001])
def test_every_upload_form_round_trips(sandbox, tmp_path, options, size):
    path, data = tmp_path / "new dir/é & ü.bin", os.urandom(size)
    written = sandbox.files.write(str(path), data, **options)
    assert (written.name, written.path, written.type) == (path.name, str(path), FileType.FILE)
    assert path.read_bytes() == data
    assert sandbox.files.read(str(path), format="bytes") == data


def test_a_form_carries_several_files_with_their_directories(sandbox, tmp_path):
    paths = [tmp_path / "a/one", tmp_path / "b/c/twö"]
    sandbox.files.write_files([{"path": str(path), "data": path.name} for path in paths])
    assert [path.read_text() for path in paths] == ["one", "twö"]


def test_a_form_keeps_the_names_that_it_had_to_escape(sandbox, tmp_path):
    names = ["a\\b", "two\\\\", 'say"hi', "line\r\nend", "a\tb; c=d", "100% a%20b"]
    written = sandbox.files.write_files([{"path": f"{tmp_path}/{name}", "data": name} for name in names])
    assert [entry.name for entry in written] == names
    assert {path.name: path.read_bytes().decode() for path in tmp_path.iterdir()} == {n: n for n in names}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_the_named_user_owns_what_is_created(sandbox, tmp_path):
    sandbox.files.write(f"{tmp_path}/made/file", "text", user="nobody")
    assert [(entry.owner, entry.mode) for entry in sandbox.files.list("", depth=2)] == [
        ("nobody", 0o755),
        ("nobody", 0o644),
    ]
    assert tmp_path.owner() == "root"


def test_metadata_is_replaced_with_the_file(sandbox, tmp_path):
    path = str(tmp_path / "file")
    sandbox.files.write(path, "first", metadata={"author": "agent", "step": "1"})
    assert sandbox.files.get_info(path).metadata == {"author": "agent", "step": "1"}
    sandbox.files.write(path, "second", metadata={"step": "2"})
    assert sandbox.files.get_info(path).metadata == {"step": "2"}


def test_errors_map_to_the_sdks_exceptions(sandbox, tmp_path):
    for call in [sandbox.files.read, sandbox.files.get_info, sandbox.files.list, sandbox.files.watch_dir]:
        with pytest.raises(FileNotFoundException):
            call(f"{tmp_path}/missing")
    with pytest.raises(InvalidArgumentException, match="is a directory"):
        sandbox.files.read(str(tmp_path))
    with pytest.raises(InvalidArgumentException):
        sandbox.files.write(str(tmp_path), b"x" * 20_000_000)
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write("/dev/full", "text")


def test_a_broken_upload_is_refused_and_spares_the_old_file(daemon, tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    for body in [b"this is not gzip at all", gzip.compress(b"new")[:-4]]:
        headers = OCTETS | {"Content-Encoding": "gzip"}
        response = daemon.http.post("/files", params={"path": str(path)}, content=body, headers=headers)
        assert (response.status_code, response.json()["code"]) == (400, 400)
    assert path.read_text() == "old"


def test_files_that_misstate_their_size_are_read_whole(sandbox):
    for path in ["/proc/version", "/sys/devices/system/cpu/online"]:
        assert sandbox.files.read(path) == Path(path).read_text()


def test_a_fifo_does_not_hang_a_read(sandbox, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert sandbox.files.read(f"{tmp_path}/fifo") == ""


def test_ranges(daemon, tmp_path):
    data = os.urandom(1_000_000)
    (tmp_path / "file").write_bytes(data)

    def get(span):
        response = daemon.http.get("/files", params={"path": f"{tmp_path}/file"}, headers={"Range": span})
        return response.status_code, response.headers["Content-Range"], response.content

    assert get("bytes=10-19") == (206, "bytes 10-19/1000000", data[10:20])
    assert get("bytes=100-") == (206, "bytes 100-999999/1000000", data[100:])
    assert get("bytes=1000000-") == (416, "bytes */1000000", b"")


def test_directories_are_made_listed_moved_and_removed(sandbox, tmp_path):
    assert sandbox.files.make_dir(f"{tmp_path}/b/inner/deep")
    assert not sandbox.files.make_dir(f"{tmp_path}/b")
    for name in ["a", "b.txt"]:
        (tmp_path / name).touch()
    with pytest.raises(InvalidArgumentException):
        sandbox.files.make_dir(f"{tmp_path}/a")
    assert [entry.name for entry in sandbox.files.list(str(tmp_path), depth=2)] == [
        "a",
        "b",
        "inner",
        "b.txt",
    ]
    assert sandbox.files.rename(f"{tmp_path}/b", f"{tmp_path}/new/place").type == FileType.DIR
    for _ in range(2):
        sandbox.files.remove(f"{tmp_path}/new")
    assert sorted(os.listdir(tmp_path)) == ["a", "b.txt"]


def test_a_link_is_described_by_its_target_and_removed_alone(sandbox, tmp_path):
    (tmp_path / "directory").mkdir(0o700)
    (tmp_path / "link").symlink_to("directory")
    (tmp_path / "dangling").symlink_to("nowhere")
    link = sandbox.files.get_info(f"{tmp_path}/link")
    assert (link.type, link.mode, link.symlink_target) == (FileType.DIR, 0o700, f"{tmp_path}/directory")
    sandbox.files.remove(f"{tmp_path}/link")
    assert [entry.name for entry in sandbox.files.list(str(tmp_path))] == ["dangling", "directory"]


def test_a_polled_watcher_sees_new_subdirectories_at_once(sandbox, tmp_path):
    watcher = sandbox.files.watch_dir(str(tmp_path), recursive=True, include_entry=True)
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/file").write_text("text")
    written = [event for event in watcher.get_new_events() if event.type == FilesystemEventType.WRITE]
    assert (written[-1].name, written[-1].entry.size) == ("a/b/file", 4)

    (tmp_path / "a").rename(tmp_path / "moved")
    assert ("a", FilesystemEventType.RENAME) in [
        (event.name, event.type) for event in watcher.get_new_events()
    ]
    (tmp_path / "moved/b/file").unlink()
    [removed] = watcher.get_new_events()
    assert (removed.name, removed.type, removed.entry) == ("moved/b/file", FilesystemEventType.REMOVE, None)
    watcher.stop()


def test_a_streamed_watch_stays_in_its_directory(daemon, tmp_path):
    (tmp_path / "below").mkdir()
    events = daemon.stream("/filesystem.Filesystem/WatchDir", {"path": str(tmp_path)})
    assert next(events) == {"start": {}}
    (tmp_path / "below/unseen").write_text("text")
    (tmp_path / "seen").mkdir()
    (tmp_path / "seen").chmod(0o700)
    assert [next(events)["filesystem"] for _ in range(2)] == [
        {"name": "seen", "type": "EVENT_TYPE_CREATE"},
        {"name": "seen", "type": "EVENT_TYPE_CHMOD"},
    ]


def test_an_archive_keeps_modes_and_links(daemon, tmp_path):
    (tmp_path / "from/empty").mkdir(parents=True)
    (tmp_path / "from/tool").write_text("#!/bin/sh\n")
    (tmp_path / "from/tool").chmod(0o750)
    (tmp_path / "from/link").symlink_to("../elsewhere")
    archive = daemon.http.get("/archive", params={"path": f"{tmp_path}/from"}).content
    daemon.http.post("/archive", params={"path": f"{tmp_path}/to"}, content=archive).raise_for_status()
    assert (tmp_path / "to/tool").stat().st_mode & 0o777 == 0o750
    assert os.readlink(tmp_path / "to/link") == "../elsewhere"
    assert (tmp_path / "to/empty").is_dir()


def test_an_archive_stays_inside_its_directory(daemon, tmp_path):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as writer:
        writer.addfile(tarfile.TarInfo("../outside"))
    response = daemon.http.post("/archive", params={"path": f"{tmp_path}/to"}, content=archive.getvalue())
    assert response.status_code == 400
    assert not (tmp_path / "outside").exists()


@pytest.mark.parametrize("form", ["octets", "multipart", "gzip"])
@pytest.mark.parametrize("mebibytes", [256, pytest.param(2048, marks=pytest.mark.full)])
def test_huge_files_take_constant_memory(daemon, tmp_path, form, mebibytes):
    chunks = [bytes(1 << 20)] * mebibytes
    headers = OCTETS
    if form == "gzip":
        chunks, headers = [gzip.compress(chunks[0])] * mebibytes, OCTETS | {"Content-Encoding": "gzip"}
    elif form == "multipart":
        chunks = [
            b'--edge\r\nContent-Disposition: form-data; name="file"\r\n\r\n',
            *chunks,
            b"\r\n--edge--\r\n",
        ]
        headers = {"Content-Type": "multipart/form-data; boundary=edge"}
    params = {"path": f"{tmp_path}/huge"}
    daemon.http.post("/files", params=params, content=iter(chunks), headers=headers).raise_for_status()
    with daemon.http.stream("GET", "/files", params=params) as response:
        assert sum(map(len, response.iter_raw())) == mebibytes << 20
    (tmp_path / "huge").unlink()
    assert daemon.status("VmHWM") < 24 << 10


def test_a_listing_that_would_fill_the_memory_is_refused(sandbox, tmp_path):
    for directory in range(201):
        (tmp_path / str(directory)).mkdir()
        (first := tmp_path / f"{directory}/file").touch()
        for number in range(998):
            os.link(first, f"{first}{number}")
    with pytest.raises(InvalidArgumentException, match="at most 200000 entries"):
        sandbox.files.list(str(tmp_path), depth=2)
    assert len(sandbox.files.list(str(tmp_path))) == 201
