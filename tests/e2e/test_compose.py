"""Compose projects as templates, on the images that `make test-full` makes for the example."""

import json
import os
import subprocess
import sys

import pytest
from e2b import Sandbox, Template
from e2e import AENV, DATA, ROOT, error_of, eventually, routing, run
from oci import FROM_NODE, LOCAL, PORT, sh, write

pytestmark = [pytest.mark.full, pytest.mark.profile("online"), pytest.mark.timeout(2400)]
pytestmark += [pytest.mark.usefixtures("no_templates_left")]
EXAMPLE = ROOT / "examples/compose"


@pytest.fixture(scope="module", autouse=True)
def registry():
    command = [EXAMPLE / "serve-images", AENV.parents[1] / "compose-images", str(PORT)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline().startswith("Serving")
            yield
        finally:
            server.terminate()


def build(node, *arguments, **options):
    return node.aenv("build", "--name", "app", "--image", "engine:13", *arguments, **options)


def test_the_example_forks_an_open_transaction_and_its_template_boots_at_another_size(node):
    settings = os.environ | {"PATH": f"{AENV.parent}:{os.environ['PATH']}", "REGISTRY": FROM_NODE}
    command = [sys.executable, EXAMPLE / "transactions.py"]
    printed = subprocess.run(command, env=settings, stdout=subprocess.PIPE, text=True)
    print(printed.stdout)
    assert printed.returncode == 0
    for item in ["apples", "butter", "cheese", "dates"]:
        assert f"shows ['bread', 'milk', '{item}']." in printed.stdout
    assert node.get("/v2/sandboxes") == []

    sandbox = Sandbox.connect(node.post("/sandboxes", 201, templateID="shop", memoryMB=1024)["sandboxID"])
    assert node.get(f"/sandboxes/{sandbox.sandbox_id}")["memoryMB"] == 1024
    assert node.anonymous.get("/orders", headers=routing(sandbox, 8080)).json() == ["bread"]


def test_a_project_works_as_it_lies_and_a_second_build_is_cached(node, create, tmp_path):
    inspected = sh("skopeo", "inspect", "--tls-verify=false", f"docker://{LOCAL}/python:3.13")
    compose = f"""
services:
  site:
    image: python:3.13@{json.loads(inspected)["Digest"]}
    pull_policy: always
    command: sh -c 'echo $$GREETING $$PLACE >/site/made; sleep 5; exec httpd -f -h /site'
    environment: [GREETING, "PLACE=${{PLACE:-nowhere}}"]
    volumes: [../site:/site]
    networks: [shared]
  debugger: {{image: unknown, profiles: [debug]}}
networks: {{shared: {{external: true}}}}
"""
    files = {
        "deploy/docker-compose.yml": "\ufeff" + compose.replace("\n", "\r\n"),
        "deploy/docker-compose.override.yml": "services: {site: {ports: ['127.0.0.1:81:80']}}",
        "deploy/.env": "PLACE=world\r\n",
        "site/kept": "from the project",
        ".dockerignore": "*",
    }
    project = write(tmp_path / "my project", files)
    arguments = [project, "--compose", project / "deploy"]
    arguments += ["--start-cmd", "ls ../site >~/listed", "--ready-cmd", "test -s ~/listed"]
    settings = os.environ | {"GREETING": "hello", "UNNAMED": "secret"}
    assert "Taking from this shell: GREETING." in build(node, *arguments, env=settings).stderr

    sandbox = create("app")
    served = [node.anonymous.get(path, headers=routing(sandbox, 81)).text for path in ["/made", "/kept"]]
    assert served == ["hello world\n", "from the project"]
    script = "whoami; pwd; echo ${UNNAMED-unset}; cat ~/listed; docker compose ps --format '{{.Name}}'"
    expected = ["user", "/project/my project/deploy", "unset", "kept", "made", "deploy-site-1"]
    assert run(sandbox, script).splitlines() == expected

    # The image is below the project's files, so a change to those does not fetch it again.
    write(project, {"deploy/docker-compose.override.yml": "services: {site: {command: sh -c 'exit 3'}}"})
    failed = build(node, *arguments, check=False).stderr
    assert "service site: pulling" in failed and "layer sha256" not in failed
    assert "service site exited with status 3" in failed
    assert Template.exists("app")


UNHEALTHY = """
services:
  db:
    image: python:3.13
    command: sh -c 'echo the disk is missing; sleep 9999'
    healthcheck: {test: echo no answer; exit 1, interval: 1s, retries: 2}
  web: {image: python:3.13, depends_on: {db: {condition: service_healthy}}}
"""


@pytest.mark.parametrize(
    ("compose", "causes"),
    [
        ("services: {web: {image: python:3.13, ports: 80}}", ["services.web.ports must be a list"]),
        ("services: {web: {image: pyhton:3}}", ["service web: finding pyhton:3", "manifest unknown"]),
        (
            'services: {web: {build: {dockerfile_inline: "FROM python:3.13\\nRUN echo no luck; exit 4"}}}',
            ["service web: building its image", "no luck", "exit code: 4"],
        ),
        (UNHEALTHY, ["service db is unhealthy", "no answer", "the disk is missing"]),
    ],
    ids=["invalid", "unknown", "unbuildable", "unhealthy"],
)
def test_a_failure_names_the_service_and_the_cause_and_leaves_nothing(node, tmp_path, compose, causes):
    failed = build(node, "--compose", write(tmp_path, {"compose.yaml": compose}), check=False)
    print(failed.stderr)
    [latest, *_] = node.get("/templates/app/builds")
    message = node.get(f"/templates/app/builds/{latest['buildID']}/status")["reason"]["message"]
    assert failed.returncode == 1 and [cause for cause in causes if cause not in message] == []
    assert not Template.exists("app") and node.get("/v2/sandboxes") == []
    eventually(lambda: node.python("inventory.py", DATA), lambda found: found["vmms"] == found["idle_vmms"])


def test_a_request_that_cannot_be_a_project_is_refused(node):
    for request, cause in [
        ({"compose": {"files": ["compose.yaml"]}}, "contextHash"),
        ({"compose": {"files": ["../compose.yaml"]}, "contextHash": "a"}, "not a path in the project"),
        ({"compose": {"files": ["compose.yaml"]}, "dockerfile": "FROM a"}, "without a dockerfile"),
    ]:
        build_id = node.post("/v3/templates", 202, name="app")["buildID"]
        assert cause in error_of(node.api.post(f"/v2/templates/app/builds/{build_id}", json=request), 400)
