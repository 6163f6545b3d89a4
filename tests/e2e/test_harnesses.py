"""The harnesses that people train with, each from its published package, with a scripted model."""

import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import quote

import pytest
from e2e import AENV, ROOT, eventually
from oci import FROM_NODE, Layout, like_alpine, like_ubuntu, sh, write
from scripted_model import WHEELS, ScriptedModel

pytestmark = [pytest.mark.full, pytest.mark.profile("online"), pytest.mark.timeout(2400)]
TARGET, SCRIPTS, TASK = AENV.parents[1], ROOT / "tests/e2e/harnesses", ROOT / "examples/software-task"
TOOLS = "base64 chmod chown cp dirname env find grep gzip install mkdir mv rm sed seq stat tar test timeout"
TOOLS += " touch xargs"
# Or they would call their makers, or fetch tables of prices and datasets.
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
    "MSWEA_COST_TRACKING": "ignore_errors",
}


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model
        model.shutdown()


@pytest.fixture
def harness(node, no_templates_left, model, tmp_path):
    """Runs a command in a harness's environment, and gives its last line."""

    def run(name, *command, **variables):
        settings = os.environ | OFFLINE | {"HOME": str(tmp_path), "OPENAI_API_KEY": "none"} | variables
        settings["OPENAI_BASE_URL"] = model.url
        settings["PATH"] = f"{TARGET}/harnesses/{name}/bin:{AENV.parent}:{settings['PATH']}"
        ran = subprocess.run(command, env=settings, cwd=tmp_path, input="", stdout=subprocess.PIPE, text=True)
        print(ran.stdout)
        assert ran.returncode == 0
        return ran.stdout.splitlines()[-1]

    return run


@pytest.fixture
def images(empty_registry, tmp_path):
    layout, path = Layout(tmp_path / "layout"), ["--config.env", "PATH=/usr/bin:/bin"]
    empty_registry.push(
        layout.add("v1", like_ubuntu(tmp_path / "debian", TOOLS), *path), "debian:bookworm-slim"
    )
    empty_registry.push(layout.add("v2", like_alpine(tmp_path / "busybox"), *path), "busybox:1")
    empty_registry.push(f"oci:{TARGET}/compose-images:engine", "engine:13")
    return empty_registry


def harbor_rewards(harness, jobs, *arguments):
    # Its limits are for real hardware.
    harness("harbor", *arguments, "--jobs-dir", jobs, "--timeout-multiplier", "3", HARBOR_TELEMETRY="0")
    trials = [json.loads(path.read_text()) for path in jobs.glob("*/*/result.json")]
    assert [trial["exception_info"] for trial in trials if trial["exception_info"]] == []
    return sorted((trial["task_name"], trial["verifier_result"]["rewards"]["reward"]) for trial in trials)


def test_harbor_builds_each_task_once_and_only_solutions_earn_rewards(node, harness, images, tmp_path):
    run = [ROOT / "examples/harbor/run", "--ek", "compose_image=engine:13"]
    tasks = ["ask-service", "count-failures", "mend-script", "restore-backup"]
    assert harbor_rewards(harness, tmp_path / "oracle", *run) == [(task, 1) for task in tasks]
    assert [path.read_text() for path in tmp_path.glob("oracle/*/ask-service*/**/price")] == ["42\n"]
    idle = harbor_rewards(
        harness, tmp_path / "nop", *run, "--agent", "nop", "--exclude-task-name", "ask-service"
    )
    assert idle == [(task, 0) for task in tasks[1:]]
    built = [quote(template["templateID"], safe="") for template in node.get("/templates")]
    assert [len(node.get(f"/templates/{name}/builds")) for name in built if name != "base"] == [1] * 4
    assert node.get("/v2/sandboxes") == []


def test_harbors_own_e2b_environment(node, harness, images, tmp_path):
    run = [
        "harbor",
        "run",
        "--path",
        ROOT / "examples/harbor/mend-script",
        "--env",
        "e2b",
        "--agent",
        "oracle",
    ]
    assert harbor_rewards(harness, tmp_path / "jobs", *run) == [("mend-script", 1)]
    assert node.get("/v2/sandboxes") == []


def outcomes(tree):
    command, settings = [sys.executable, "-B", "-m", "unittest", "-v"], os.environ | {"PYTHONPATH": "src"}
    report = subprocess.run(command, cwd=tree, env=settings, capture_output=True, text=True).stderr
    return dict(re.findall(r"^(test.*) \.\.\. (\w+)$", report, re.M))


def make_instance(docker, context):
    """An instance of SWE-bench: cachetools with a bug, and the tests that it breaks."""
    context.mkdir()
    sh("tar", "--no-same-owner", "-xf", TASK / "cachetools-5.5.2.tar.gz", "-C", context)
    tree = context / "cachetools-5.5.2"
    for command in [
        ["init", "--quiet"],
        ["apply", "--unidiff-zero", TASK / "bug.patch"],
        ["add", "."],
        [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@localhost",
            "commit",
            "--quiet",
            "--message",
            "A bug",
        ],
    ]:
        subprocess.run(["git", *command], cwd=tree, check=True)
    write(
        context, {"Dockerfile": f"FROM e2bdev/base\nCOPY {tree.name} /testbed\nENV PYTHONPATH=/testbed/src"}
    )
    docker("build", "-t", "cachetools-bug", context)
    tests, script = (
        outcomes(tree),
        ": '>>>>> Start Test Output'\npython3 -m unittest -v\n: '>>>>> End Test Output'",
    )
    # A few print warnings between their name and their outcome.
    assert len(tests) > 200 and "FAIL" in tests.values()
    return {
        "instance_id": "tkem__cachetools-1",
        "repo": "tkem/cachetools",
        "version": "5.5.2",
        "problem_statement": "A cache grows past its limit.",
        "image": "cachetools-bug",
        "image_name": "cachetools-bug",
        "FAIL_TO_PASS": [name for name, outcome in tests.items() if outcome != "ok"],
        "PASS_TO_PASS": [name for name, outcome in tests.items() if outcome == "ok"],
        "log_parser": "parse_log_django",
        "eval_type": "pass_and_fail",
        "eval_script": f"#!/bin/bash\nset -uxo pipefail\ncd /testbed\n{script}\n",
    }


def test_swe_bench_accepts_mini_swe_agents_fix_and_no_other(node, harness, docker, model, tmp_path):
    instance = make_instance(docker, tmp_path / "context")
    dataset = write(tmp_path / "dataset", {"test.json": json.dumps([instance])})
    fix = "sed -i '78s/__currsize >/__currsize + size >/' src/cachetools/__init__.py"
    submit = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff"
    model.script = [("bash", {"command": fix}), ("bash", {"command": submit})]
    agent = ["mini-extra", "swebench", "--subset", dataset, "--split", "test", "--model", "openai/scripted"]
    harness("swe", *agent, "--output", "agent", **docker.environment)
    predicted = (tmp_path / "agent/preds.json").read_text()
    assert "+ size >" in predicted
    write(tmp_path, {"wrong.json": predicted.replace("+ size >", "- size >")})

    def resolved(run, predictions):
        evaluate = [
            "python",
            "-m",
            "swebench.harness.run_evaluation",
            "--dataset_name",
            dataset / "test.json",
        ]
        harness("swe", *evaluate, "--predictions_path", predictions, "--run_id", run, **docker.environment)
        report = json.loads(next(tmp_path.glob(f"*.{run}.json")).read_text())
        assert report["completed_instances"] == 1
        return report["resolved_instances"]

    assert (resolved("right", "agent/preds.json"), resolved("wrong", "wrong.json")) == (1, 0)
    # The agent's clean-up goes on after it has ended.
    eventually(lambda: node.get("/v2/sandboxes") == [])


def test_swe_rex_keeps_a_shell_behind_a_published_port(node, harness, docker, tmp_path):
    # Installing it in an emulated guest would take minutes.
    install = [
        "install",
        "--no-index",
        "--find-links",
        WHEELS,
        "--target",
        tmp_path / "context/rex",
        "swe-rex",
    ]
    sh(sys.executable, "-m", "pip", *install, "--python-version", "3.11", "--only-binary", ":all:")
    dockerfile = """
        FROM e2bdev/base
        COPY rex /rex
        ENV PYTHONPATH=/rex PATH=/rex/bin:/usr/bin
        RUN sed -i '1c#!/usr/bin/python3' /rex/bin/swerex-remote
    """
    docker("build", "-t", "rex", write(tmp_path / "context", {"Dockerfile": dockerfile}))
    settings = docker.environment | {"SWE_REX_LOG_STREAM_LEVEL": "ERROR"}
    printed = harness("swe", "python", SCRIPTS / "with_swe_rex.py", "rex", **settings)
    assert json.loads(printed) == "kept in /etc"
    eventually(lambda: node.get("/v2/sandboxes") == [])


def test_inspect_with_one_service(node, harness, images, model, tmp_path):
    compose = "services: {default: {image: 'debian:bookworm-slim', environment: {PRICE: '42'}}}"
    task = write(tmp_path / "task", {"compose.yaml": compose + "\nx-e2b: {cpu_count: 1}"})
    model.script = [("bash", {"command": "echo total $(($(cat given) + PRICE))"})]
    assert harness("inspect", "python", SCRIPTS / "with_inspect.py", task / "compose.yaml") == "1.0"
    assert node.get("/v2/sandboxes") == []


def test_inspect_with_two_services(node, harness, images, model, tmp_path):
    # Inspect installs Docker on Ubuntu from the internet. This image has it already, and installs nothing.
    tree = write(
        tmp_path / "ubuntu", {"etc/docker/daemon.json": json.dumps({"insecure-registries": [FROM_NODE]})}
    )
    for name, script in {"apt-get": "", "curl": "", "gpg": "touch /etc/apt/keyrings/docker.gpg"}.items():
        (write(tree, {f"usr/local/bin/{name}": f"#!/bin/sh\n{script}\n"}) / "usr/local/bin" / name).chmod(
            0o755
        )
    layout = Layout(tmp_path / "engine")
    shutil.copytree(TARGET / "compose-images", layout.directory, dirs_exist_ok=True)
    images.push(layout.add("ubuntu", tree, on="engine"), "ubuntu:24.04")
    compose = f"""
services:
  default: {{image: "{FROM_NODE}/debian:bookworm-slim", command: sleep infinity, init: true}}
  prices: {{image: "{FROM_NODE}/busybox:1", command: sh -c 'echo 42 >/price; exec httpd -f -h /'}}
x-e2b: {{cpu_count: 1, memory_mb: 1024}}
"""
    ask = r"exec 3<>/dev/tcp/prices/80; printf 'GET /price HTTP/1.0\r\n\r\n' >&3"
    model.script = [("bash", {"command": ask + "; echo total $(($(cat given) + $(sed -n '$p' <&3)))"})]
    task = write(tmp_path / "task", {"compose.yaml": compose})
    assert harness("inspect", "python", SCRIPTS / "with_inspect.py", task / "compose.yaml") == "1.0"
    assert node.get("/v2/sandboxes") == []


def test_openai_agents(node, harness, model):
    add = "echo $(($(paste -sd+ numbers))) | tee sum"
    model.script = [("exec_command", {"cmd": add, "yield_time_ms": 600_000})]
    found = json.loads(harness("agents", "python", SCRIPTS / "with_agents.py"))
    assert found["answer"].endswith("\n42\n") and found["kept"] == "42\n"
    assert [sandbox["state"] for sandbox in node.get("/v2/sandboxes")] == ["paused"]


def test_verifiers(node, harness, model):
    model.script = [("bash", {"command": "echo $((6 * 7)) >answer"})]
    assert harness("verifiers", "python", SCRIPTS / "with_verifiers.py", model.index) == "1.0"
    assert node.get("/v2/sandboxes") == []
