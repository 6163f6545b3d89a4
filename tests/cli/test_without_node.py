"""What `aenv` does while no node runs."""

import re
import socket
import subprocess

import pytest
from command_line import Cli


@pytest.fixture
def aenv(tmp_path):
    return Cli(tmp_path, AENV_DATA_DIR=str(tmp_path / "node"))


def test_commands_say_how_to_start_one(aenv):
    for arguments in [["env"], ["debug", "shell", "--", "true"]]:
        result = aenv(*arguments, code=1)
        assert result.stdout == b"" and b"aenv up" in result.stderr
    assert b"No node is running" in aenv("down").stderr


def test_up_names_a_taken_port_and_a_missing_kernel(aenv):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is not available" in aenv.error("up", "--offline", "--port", str(port))
    assert "/no/such/kernel" in aenv.error("up", "--port", "0", "--offline", "--kernel", "/no/such/kernel")


def test_doctor_finds_that_this_host_can_run_a_node(aenv):
    report = aenv.json("doctor", "--json")
    assert report["ready"]
    assert {"Linux", "KVM", "ublk", "cgroups"} <= {check["name"] for check in report["checks"]}


def test_a_node_that_is_away_is_named(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert re.search(f"{url}.*aenv up", Cli(tmp_path, E2B_API_URL=url, E2B_API_KEY="key").error("list"))


def test_bash_completes_commands(tmp_path):
    script = Cli(tmp_path).text("completion", "bash")
    script += '\nCOMP_WORDS=(aenv rew) COMP_CWORD=1; _aenv aenv rew aenv; echo "${COMPREPLY[@]}"'
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout == "rewind\n"
