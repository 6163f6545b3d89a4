"""How a Compose template's start command judges containers, from what `docker inspect` says."""

import json
import subprocess
import time
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[1] / "resources/recipes/compose/aenv-compose.jq"
SINCE = 1_700_000_000
CHECKS = [{"ExitCode": 1, "Output": "first"}, {"ExitCode": 2, "Output": "no\nanswer\n"}]


def container(service="web", restarts=0, ports=None, started=SINCE + 1, **state):
    at = time.strftime("%Y-%m-%dT%H:%M:%S.123456789Z", time.gmtime(started))
    usual = {"Running": True, "Restarting": False, "Error": "", "ExitCode": 0, "Pid": 7, "StartedAt": at}
    return {
        "Id": "id",
        "State": usual | state,
        "RestartCount": restarts,
        "Config": {"Labels": {"com.docker.compose.service": service}},
        "HostConfig": {"PortBindings": ports},
    }


def judge(*containers):
    command = ["jq", "-r", "--argjson", "since", str(SINCE), "-f", PROGRAM]
    printed = subprocess.run(command, input=json.dumps(containers), capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    return [line.split(";", 4) for line in printed.stdout.splitlines()]


@pytest.mark.parametrize(
    ("facts", "verdict", "message"),
    [
        ({}, "ready", ""),
        ({"Running": False}, "ready", ""),
        ({"Health": {"Status": "healthy"}, "ports": {"80/tcp": []}}, "ready", ""),
        ({"restarts": 3}, "ready", ""),
        ({"restarts": 3, "started": time.time() + 3600}, "waiting", "keeps restarting"),
        ({"Health": {"Status": "starting", "Log": None}}, "waiting", "is not yet healthy"),
        ({"Restarting": True, "ExitCode": 1, "Health": {"Status": "unhealthy"}}, "waiting", "is restarting"),
        ({"Restarting": True, "ExitCode": 1, "restarts": 10}, "failed", "status 1, after 10 restarts"),
        ({"Health": {"Status": "unhealthy", "Log": CHECKS}}, "failed", "gave status 2: no answer"),
        ({"Running": False, "ExitCode": 3}, "failed", "service web exited with status 3"),
        ({"Running": False, "ExitCode": 137, "OOMKilled": True}, "failed", "ran out of memory"),
        ({"Running": False, "Error": "no such file", "started": 0}, "failed", "not start: no such file"),
        ({"Running": False, "StartedAt": "0001-01-01T00:00:00Z"}, "unstarted", "has not started"),
        # It ran when the disk was captured, and this boot has not started it yet.
        ({"Running": False, "ExitCode": 255, "started": SINCE - 60}, "unstarted", "has not started"),
    ],
)
def test_each_state_has_its_verdict(facts, verdict, message):
    [line] = judge(container(**facts))
    assert line[0] == verdict and message in line[4]


def test_without_a_health_check_the_published_tcp_ports_tell():
    [line] = judge(container(ports={"53/udp": [], "80/tcp": [], "443/tcp": []}))
    assert line[:4] == ["unchecked", "id", "7", "443 80"]


def test_the_cause_comes_before_what_waits_for_it():
    waiting = container("web", Running=False, started=0)
    lines = judge(container("cache"), waiting, container("db", Health={"Status": "starting"}))
    assert [line[4].split()[1] for line in lines] == ["db", "web", "cache"]
