import base64
import os
import pwd
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    SandboxException,
    TimeoutException,
)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_both_streams_and_the_exit_code(sandbox):
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run("echo héllo; echo oops >/dev/stderr; exit 3")
    result = raised.value
    assert (result.stdout, result.stderr, result.exit_code) == ("héllo\n", "oops\n", 3)
    assert result.error == "exit status 3"


def test_request_variables_override_the_sandboxs(sandbox, tmp_path):
    script = 'echo "$FROM_SANDBOX $E2B_SANDBOX $E2B_SANDBOX_ID $PWD"'
    assert sandbox.commands.run(script).stdout == f"sandbox true thisone {tmp_path}\n"
    result = sandbox.commands.run(script, envs={"FROM_SANDBOX": "request"}, cwd="/usr")
    assert result.stdout == "request true thisone /usr\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_user_by_name_or_number(sandbox):
    uid = pwd.getpwnam("nobody").pw_uid
    for user in ["nobody", str(uid)]:
        result = sandbox.commands.run('echo "$(id -u) $USER" >/dev/stdout', user=user, cwd="/")
        assert result.stdout == f"{uid} nobody\n"


def test_refusals_name_their_cause(sandbox, daemon):
    with pytest.raises(AuthenticationException, match="invalid username: 'root123'"):
        sandbox.commands.run("true", user="root123")
    with pytest.raises(InvalidArgumentException, match="/no/such/place"):
        sandbox.commands.run("true", cwd="/no/such/place")
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(999_999_999)
    [end] = daemon.stream("/process.Process/Start", {"process": {"cmd": "no-such-program"}})
    assert "no-such-program" in end["error"]["message"]


def test_stdin_is_null_unless_asked_for(sandbox):
    assert sandbox.commands.run("cat").stdout == ""
    closed = sandbox.commands.run("sleep 600", background=True)
    with pytest.raises(SandboxException, match="stdin is not enabled"):
        sandbox.commands.send_stdin(closed.pid, "text")
    assert closed.kill()

    counter = sandbox.commands.run("wc -c", background=True, stdin=True)
    sandbox.commands.send_stdin(counter.pid, "x" * 3_000_000)
    sandbox.commands.close_stdin(counter.pid)
    assert counter.wait().stdout == "3000000\n"


def test_streamed_input_to_a_tag(daemon):
    events = daemon.start("head -c 6", tag="reader")
    next(events)
    data = [{"data": {"input": {"stdin": base64.b64encode(text).decode()}}} for text in [b"one", b"two"]]
    messages = [{"start": {"process": {"tag": "reader"}}}, data[0], {"keepalive": {}}, data[1]]
    assert list(daemon.stream("/process.Process/StreamInput", *messages)) == [{}, {}]
    assert b"".join(daemon.stdout(events)) == b"onetwo"


def test_list_and_kill(sandbox):
    command = sandbox.commands.run("exec sleep 600", background=True, envs={"A": "b"})
    [listed] = sandbox.commands.list()
    assert (listed.pid, listed.envs, listed.args[-1]) == (command.pid, {"A": "b"}, "exec sleep 600")
    assert command.kill()
    assert not Path(f"/proc/{command.pid}").exists()
    with pytest.raises(CommandExitException) as raised:
        command.wait()
    assert (raised.value.exit_code, raised.value.error) == (-1, "signal: killed")
    assert sandbox.commands.list() == []
    assert not command.kill()


def test_a_timeout_kills_the_leader_and_spares_its_children(daemon, wait_until):
    events = list(daemon.start("sleep 600 & echo $!; wait", headers={"Connect-Timeout-Ms": "2000"}))
    child = int(b"".join(daemon.stdout(events)))
    assert events[-1]["error"]["code"] == "deadline_exceeded"
    wait_until(lambda: not is_alive(events[0]["event"]["start"]["pid"]))
    assert is_alive(child)
    os.kill(child, 9)


def test_a_timeout_on_connect_ends_only_the_stream(sandbox):
    command = sandbox.commands.run("exec sleep 600", background=True, timeout=0)
    with pytest.raises(TimeoutException):
        sandbox.commands.connect(command.pid, timeout=0.3).wait()
    assert command.kill()


def test_a_child_that_holds_the_pipes_neither_hangs_the_command_nor_dies(sandbox, tmp_path, wait_until):
    script = "(until [ -e go ]; do sleep 0.05; done; head -c 5000000 /dev/zero && touch done) & echo started"
    assert sandbox.commands.run(script).stdout == "started\n"
    (tmp_path / "go").touch()
    wait_until((tmp_path / "done").exists)


def test_output_and_exit_code_wait_for_a_client_that_was_away(sandbox, daemon, tmp_path, wait_until):
    events = daemon.start("until [ -e go ]; do sleep 0.05; done; echo unheard; exit 4")
    pid = next(events)["event"]["start"]["pid"]
    events.close()
    assert [process.pid for process in sandbox.commands.list()] == [pid]
    (tmp_path / "go").touch()
    wait_until(lambda: not sandbox.commands.list())
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.connect(pid).wait()
    assert (raised.value.stdout, raised.value.exit_code) == ("unheard\n", 4)


def test_a_subscriber_that_stopped_reading_does_not_block_another(daemon, tmp_path):
    stalled = daemon.start("until [ -e go ]; do sleep 0.05; done; head -c 100000000 /dev/zero")
    pid = next(stalled)["event"]["start"]["pid"]
    reading = daemon.stream("/process.Process/Connect", {"process": {"pid": pid}})
    next(reading)
    (tmp_path / "go").touch()
    assert sum(map(len, daemon.stdout(reading))) == 100_000_000
    assert list(stalled)[-1]["error"]["code"] == "data_loss"


def test_an_idle_stream_gets_keepalives_after_its_start(daemon):
    events = daemon.start("cat", headers={"Keepalive-Ping-Interval": "1"})
    assert [list(next(events)["event"]) for _ in range(2)] == [["start"], ["keepalive"]]


def test_a_terminal_has_a_size_and_job_control(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; sh -c 'echo asle\"\"ep; exec sleep 600'\n")
    screen = b""
    for _, _, output in terminal:
        was_asleep = b"asleep" in screen
        screen += output
        if not was_asleep and b"asleep" in screen:
            sandbox.pty.send_stdin(terminal.pid, b"\x03")
            sandbox.pty.send_stdin(terminal.pid, b"echo status=$?; exit 0\n")
    assert b"30 100" in screen and b"status=130" in screen


def test_concurrent_commands_keep_their_own_output_and_leave_no_descriptor(daemon, wait_until):
    def descriptors():
        links = [os.path.realpath(path) for path in Path(f"/proc/{daemon.pid}/fd").iterdir()]
        return sum("pipe:" in link for link in links)

    before = descriptors()
    with ThreadPoolExecutor(32) as pool:
        outputs = pool.map(lambda n: b"".join(daemon.stdout(daemon.start(f"echo {n}"))), range(300))
    assert list(outputs) == [b"%d\n" % n for n in range(300)]
    wait_until(lambda: descriptors() == before)


def test_a_gibibyte_of_output_takes_constant_memory(daemon):
    assert sum(map(len, daemon.stdout(daemon.start("head -c 1G /dev/zero")))) == 1 << 30
    assert daemon.status("VmHWM") < 24 << 10
