"""The client commands, against a node with real sandboxes."""

import json
import os
import re
import signal
import subprocess
import termios

import pytest
from command_line import Cli, Terminal
from e2e import eventually


@pytest.fixture
def aenv(node, tmp_path):
    return Cli(tmp_path, **node.variables())


@pytest.fixture
def sandbox(aenv):
    return aenv.text("start", "base", "--detach")


def test_exec_passes_streams_arguments_and_the_exit_code(aenv, sandbox):
    data = os.urandom(1_000_000)
    result = aenv("exec", sandbox, "sh", "-c", "cat; echo complaint >&2; exit 7", input=data, code=7)
    assert (result.stdout == data, result.stderr) == (True, b"complaint\n")
    assert aenv.text("exec", sandbox, "printf", "%s|", "a b", "$HOME", "-u") == "a b|$HOME|-u|"
    options = ["--user", "root", "--workdir", "/etc", "--env", "A=b=c"]
    assert aenv.text("exec", *options, sandbox, "--", "sh", "-c", 'echo "$USER $PWD $A"') == "root /etc b=c"
    aenv("exec", sandbox, "sh", "-c", "kill -9 $$", code=137)
    aenv("exec", sandbox, "true", input=data)
    assert "no-such-program" in aenv.error("exec", sandbox, "no-such-program")


def test_exec_keeps_its_sandbox_alive_and_passes_ctrl_c_on(aenv, sandbox):
    script = "trap 'echo interrupted; exit 5' INT; sh -c 'echo started; exec sleep 600'"
    with aenv.spawn("exec", sandbox, "sh", "-c", script) as command:
        assert command.stdout.readline() == b"started\n"
        aenv("timeout", sandbox, "40")
        deadlines = set()
        eventually(lambda: deadlines.add(aenv.describe(sandbox)["endAt"]) or len(deadlines) >= 3)
        command.send_signal(signal.SIGINT)
        assert (command.stdout.read(), command.wait()) == (b"interrupted\n", 5)


def test_exec_ends_when_its_reader_or_its_sandbox_does(aenv, sandbox):
    with aenv.spawn("exec", sandbox, "yes") as command:
        command.stdout.readline()
        command.stdout.close()
        assert command.wait() == 141
    aenv.sh(sandbox, "while pgrep -x yes; do sleep 0.2; done")

    with aenv.spawn("exec", sandbox, "sh", "-c", "echo started; cat", stderr=subprocess.PIPE) as command:
        command.stdout.readline()
        aenv("delete", sandbox)
        assert command.wait() == 1
        assert b"not found" in command.stderr.read()


def test_run_deletes_its_sandbox_however_the_command_ends(aenv):
    result = aenv("run", "base", "-e", "A=b", "--", "sh", "-c", "echo $E2B_SANDBOX_ID $A; exit 3", code=3)
    sandbox, variable = result.stdout.decode().split()
    assert variable == "b" and aenv.describe(sandbox) is None

    with aenv.spawn("run", "base", "sh", "-c", "echo $E2B_SANDBOX_ID; exec sleep 600") as command:
        sandbox = command.stdout.readline().decode().strip()
        command.terminate()
        assert command.wait() == 143
    assert aenv.describe(sandbox) is None


def test_start_gives_a_real_terminal(aenv):
    with Terminal(aenv, "start", "base") as terminal:
        sandbox = terminal.expect(r"Started sandbox (\w+)")[1].decode()
        terminal.expect(r"user@sandbox.*\$ ")
        terminal.type("stty size\r")
        terminal.expect("24 200")
        terminal.resize(40, 120)
        terminal.type("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo resi''zed\r")
        terminal.expect("resized")
        terminal.type("sh -c 'echo asle\"\"ep; exec sleep 600'\r")
        terminal.expect("asleep")
        terminal.type("\x03")
        terminal.expect(r"\$ ")
        terminal.type("echo status=$?; exit 4\r")
        terminal.expect("status=130")
        terminal.expect(f"aenv connect {sandbox}")
        assert terminal.process.wait() == 4
        assert termios.tcgetattr(terminal.device) == terminal.settings

    aenv("pause", sandbox)
    assert aenv("connect", sandbox[:8], input=b"echo $E2B_SANDBOX_ID").stdout.decode().strip() == sandbox
    aenv("delete", sandbox)


def test_pause_resume_timeout_and_logs(aenv, sandbox):
    aenv("pause", sandbox[:8].upper())
    assert b"already" in aenv("pause", sandbox).stderr
    assert sandbox in aenv.text("list", "--state", "paused", "--quiet").split()
    assert "aenv resume" in aenv.error("timeout", sandbox, "60")
    aenv("resume", sandbox, "--timeout", "10m")
    with aenv.spawn("logs", "--follow", sandbox) as follower:
        aenv("timeout", sandbox, "0")
        eventually(lambda: aenv.describe(sandbox)["state"] == "paused")
        assert b"aenv list" in aenv("delete", "nosuchsandbox", sandbox, code=1).stderr
        assert aenv.describe(sandbox) is None
        followed = [json.loads(line) for line in follower.stdout]
    assert followed == [json.loads(line) for line in aenv.text("logs", sandbox).splitlines()]
    assert "pause" in aenv.text("logs", sandbox, "--output", "table").lower()


def test_snapshot_fork_rewind_and_tree(aenv, sandbox):
    aenv.sh(sandbox, "echo before >state")
    snapshot = aenv.text("snapshot", "create", sandbox, "--name", "cli-test")
    [listed] = aenv.json("snapshot", "list", "--sandbox-id", sandbox[:8])
    assert (listed["snapshotID"], listed["names"]) == (snapshot, ["cli-test:default"])

    aenv.sh(sandbox, "echo after >state")
    children = aenv.text("fork", sandbox, "--count", "2").split()
    assert [aenv.sh(child, "cat state") for child in children] == ["after", "after"]
    tree = aenv.text("tree", "--output", "table")
    assert re.search(rf"─ {snapshot} +snapshot +cli-test", tree)
    assert all(re.search(rf"─ {child} +running sandbox", tree) for child in children)
    assert set(children) < {member["id"] for member in aenv.json("tree")}

    aenv("rewind", sandbox, "cli-test")
    assert aenv.sh(sandbox, "cat state") == "before"
    assert aenv.text("run", snapshot[:8], "cat", "state") == "before"
    aenv("delete", *children)
    aenv("snapshot", "delete", snapshot[:8])
    assert "aenv tree" in aenv.error("rewind", sandbox, "cli-test")


def test_a_terminal_gets_a_table_that_labels_cannot_drive(aenv):
    label = "a&b %41\x1b]0;title\x07\x9b2J\nend"
    sandbox = aenv.text("start", "base", "--detach", "--metadata", f"note={label}")
    [listed] = aenv.json("list", "--metadata", f"note={label}")
    assert listed["metadata"] == {"note": label}
    for arguments in [["list"], ["list", "--output", "json"]]:
        with Terminal(aenv, *arguments, "--metadata", f"note={label}") as terminal:
            shown = terminal.expect(r"note.*nend")[0].decode()
            assert shown.isprintable()
    with Terminal(aenv, "list") as terminal:
        terminal.expect(f"ID +TEMPLATE +STATE.*{sandbox} +base +running")
    aenv("delete", sandbox)


@pytest.mark.full
def test_bench_times_each_operation_and_leaves_nothing(aenv):
    snapshots = aenv.json("snapshot", "list")
    rows = {
        row["operation"]: row for row in aenv.json("bench", "--runs", "2", "--forks", "2", "--dirty", "1")
    }
    assert list(rows) == ["create", "first command", "snapshot", "fork 2", "pause", "resume", "rewind"]
    assert all(row["runs"] == 2 and 0 < row["medianMs"] <= row["p99Ms"] for row in rows.values())
    assert 0 < dict(rows["create"]["stagesMs"])["total"] <= rows["create"]["medianMs"]
    assert aenv.json("list") == [] and aenv.json("snapshot", "list") == snapshots


def describe_tree(root):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()

    return {path.relative_to(root): (path.lstat().st_mode, content(path)) for path in root.rglob("*")}


def test_a_directory_round_trips_with_modes_and_links(aenv, sandbox, tmp_path):
    project = tmp_path / "project"
    (project / "empty").mkdir(0o700, parents=True)
    (project / ("long name é " * 12)).write_bytes(os.urandom(700_000))
    (project / "tool").write_text("#!/bin/sh\necho ran\n")
    (project / "tool").chmod(0o750)
    (project / "inside").symlink_to("tool")
    (project / "outside").symlink_to("/etc/passwd")

    aenv("upload", sandbox, "project", "work/")
    assert aenv.sh(sandbox, "work/project/inside; stat -c %U work work/project/tool") == "ran\nuser\nuser"
    aenv("download", sandbox, "work/project", "copy")
    assert describe_tree(tmp_path / "copy") == describe_tree(project)

    (tmp_path / "copy/tool").write_text("edited")
    assert "--force" in aenv.error("download", sandbox, "work/project/.", "copy")
    assert (tmp_path / "copy/tool").read_text() == "edited"
    aenv("download", "--force", sandbox, "work/project/.", "copy")
    assert describe_tree(tmp_path / "copy") == describe_tree(project)


def test_single_files_go_where_cp_would_put_them(aenv, sandbox, tmp_path):
    (tmp_path / "note").write_text("text")
    aenv("upload", sandbox, "note", "renamed")
    aenv("upload", "--user", "root", sandbox, "note", "/tmp")
    assert aenv.sh(sandbox, "cat ~/renamed; stat -c %U /tmp/note") == "textroot"
    aenv("download", sandbox, "renamed")
    aenv("download", sandbox, "/tmp/note", "new/")
    assert [(tmp_path / path).read_text() for path in ["renamed", "new/note"]] == ["text", "text"]
    assert "--force" in aenv.error("download", sandbox, "renamed")
    assert "does not exist" in aenv.error("download", sandbox, "/no/such/file")
    assert "missing" in aenv.error("upload", sandbox, "missing", "/tmp")
    assert "Not a directory" in aenv.error("upload", sandbox, "note", "/tmp/note/below")


def test_a_node_is_found_by_the_sdks_variables_or_by_auth(node, tmp_path):
    url, key = node.url, node.key
    Cli(tmp_path, E2B_API_URL=url, E2B_API_KEY=key)("list")

    unconfigured = Cli(tmp_path)
    assert re.search("aenv up.*aenv auth", unconfigured.error("list"))
    assert b"refuses the API key" in unconfigured("auth", input=f"{url}\nwrong\n".encode(), code=1).stderr
    with Terminal(unconfigured, "auth") as terminal:
        terminal.expect("URL.*: ")
        terminal.type(f"{url}/\r")
        terminal.expect("key: ")
        eventually(lambda: not termios.tcgetattr(terminal.device)[3] & termios.ECHO)
        terminal.type(f" {key}\r")
        assert key.encode() not in terminal.expect(".*Saved")[0]
    assert (tmp_path / ".config/aenv/credentials").stat().st_mode & 0o777 == 0o600
    unconfigured("list")


@pytest.mark.profile("operated")
def test_https_needs_a_trusted_certificate(node, certificate, tmp_path):
    variables = {"E2B_API_URL": f"https://127.0.0.1:{node.port}", "E2B_API_KEY": node.key}
    assert "certificate" in Cli(tmp_path, **variables).error("list")
    assert Cli(tmp_path, **variables, SSL_CERT_FILE=str(certificate[0])).json("list") == []
