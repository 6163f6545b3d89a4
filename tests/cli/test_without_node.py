"""What `aenv` does while no node runs."""

import json
import re
import socket
import subprocess
from pathlib import Path

import pytest
from command_line import Cli
from e2e import AENV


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


@pytest.mark.full
def test_the_self_test_has_a_node_of_its_own_and_tells_no_secret(tmp_path):
    images = subprocess.run([AENV, "debug", "images"], capture_output=True, check=True).stdout
    cache = Path(json.loads(images)["kernel"]).parents[1]
    # A node with these settings would not start.
    secret = "never-shown"
    aenv = Cli(tmp_path, AENV_CACHE_DIR=str(cache), AENV_API_KEY=secret, AENV_REPOSITORY=f"{secret}://")
    printed = aenv("doctor", "--self-test", "--json")
    test = json.loads(printed.stdout)["selfTest"]
    assert {"create", "fork 4", "pause", "resume", "rewind"} <= {
        row["operation"] for row in test["operations"]
    }
    assert test["failure"] is None and test["bootSeconds"] > 0
    assert 0 < test["limits"][0]["sandboxes"] == min(limit["sandboxes"] for limit in test["limits"])
    assert secret.encode() not in printed.stdout + printed.stderr and list(tmp_path.iterdir()) == []


def test_a_self_test_that_fails_says_why(aenv):
    assert (
        "FAILED: error: cannot find the kernel"
        in aenv("doctor", "--self-test", "--kernel", "/none", code=1).stdout.decode()
    )
