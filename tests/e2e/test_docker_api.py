"""`aenv docker`, with Debian's `docker` command and with docker-py."""

import json
import subprocess

import httpx
import pytest
from e2e import AENV, PROGRAMS, answers, eventually
from oci import Layout, like_alpine, write

pytestmark = [pytest.mark.full, pytest.mark.profile("online"), pytest.mark.timeout(1800)]


@pytest.fixture(autouse=True)
def alpine(empty_registry, tmp_path):
    image = Layout(tmp_path / "layout").add("v1", like_alpine(tmp_path / "tree"), "--config.cmd", "sh")
    empty_registry.push(image, "alpine:3")


def test_a_run_pulls_its_image_and_passes_streams_and_codes(node, docker):
    script = 'cat; echo "$WHO in $PWD" >&2; exit 3'
    options = ["--rm", "-i", "-e", "WHO=a b", "-w", "/new"]
    ran = docker("run", *options, "alpine:3", "sh", "-c", script, input="text", code=3)
    assert ran.stdout == "text" and ran.stderr.endswith("a b in /new\n")
    assert docker.text("images", "--format", "{{.Repository}}:{{.Tag}}") == "alpine:3"
    assert "absent" in docker("run", "--rm", "alpine:3", "absent", code=127).stderr
    assert "absent" in docker("pull", "absent:1", code=1).stderr

    for arguments, named in [
        (["run", "-v", "/tmp:/tmp", "alpine:3"], "HostConfig.Binds"),
        (["run", "--network", "host", "alpine:3"], "the network host"),
        (["run", "--cap-drop", "ALL", "alpine:3"], "HostConfig.CapDrop"),
        (["volume", "ls"], "GET /volumes"),
    ]:
        assert named in docker(*arguments, code=125 if arguments[0] == "run" else 1).stderr
    assert docker.text("ps", "-aq") == "" and node.get("/v2/sandboxes") == []
    docker("rmi", "alpine:3")
    assert "docker/" not in node.api.get("/templates").text


def test_a_built_container_serves_copies_commits_and_outlives_its_server(node, docker, tmp_path):
    dockerfile = """
        FROM alpine:3
        ARG WORD
        COPY page /site/
        RUN echo $WORD >/site/word
        WORKDIR /site
        CMD ["sh", "-c", "echo started; httpd -f -p 80 & trap 'exit 7' TERM; wait"]
    """
    context = write(tmp_path / "context", {"Dockerfile": dockerfile, "page": "hello"})
    docker("build", "-t", "site", "--build-arg", "WORD=built", context)
    assert docker.text("image", "inspect", "-f", "{{.Config.WorkingDir}}", "site") == "/site"
    docker("run", "-d", "--name", "web", "-p", "80", "site")
    address = docker.text("port", "web", "80")
    assert address.startswith("127.0.0.1:")
    eventually(lambda: answers(f"http://{address}/page"))
    assert httpx.get(f"http://{address}/word").text == "built\n"
    assert "already in use" in docker("create", "--name", "web", "site", code=1).stderr

    docker("cp", write(tmp_path / "more", {"deep/file": "copied"}), "web:/site")
    ran = docker(
        "exec", "-i", "web", "sh", "-c", "cat more/deep/file - >both; echo no >&2; exit 4", input="!", code=4
    )
    assert ran.stderr == "no\n"
    docker("cp", "web:/site", tmp_path / "out")
    assert (tmp_path / "out/both").read_text() == "copied!"
    docker("commit", "--change", "ENV ADDED=1", "web", "saved")
    assert "docker-commit/" in node.api.get("/snapshots").text
    assert docker.text("run", "--rm", "saved", "sh", "-c", "cat both; echo $ADDED") == "copied!1"

    assert "is running" in docker("rm", "web", code=1).stderr
    docker("stop", "--time", "600", "web")
    assert (docker.text("wait", "web"), docker.text("logs", "web")) == ("7", "started")
    docker("start", "web")
    docker("exec", "web", "sh", "-c", "echo unsynced >late")
    docker.server.kill()
    docker.stop()
    docker.start()
    assert json.loads(docker.text("inspect", "web"))[0]["State"]["Status"] == "exited"
    docker("cp", "web:/site/late", tmp_path / "late")
    assert (tmp_path / "late").read_text() == "unsynced\n"
    docker("rm", "web")
    assert node.get("/v2/sandboxes") == []


def test_docker_py(node, docker):
    python = AENV.parents[1] / "harnesses/swe/bin/python"
    subprocess.run([python, PROGRAMS / "docker_tour.py"], env=docker.environment, check=True)
    assert node.get("/v2/sandboxes") == []
