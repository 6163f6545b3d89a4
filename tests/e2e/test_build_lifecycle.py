"""Builds that are refused, cancelled, or interrupted by a restart."""

import signal
import subprocess

import pytest
from e2b import BuildException, Template
from e2e import DATA, TIMEOUT, error_of, eventually, run
from oci import write

ENDLESS = "FROM e2bdev/base\nRUN echo step-$((6 * 7)); sleep 100000\n"


def register(node, name):
    """The path of a new build."""
    build = node.post("/v3/templates", 202, name=name)
    return f"/templates/{build['templateID']}/builds/{build['buildID']}"


def outcome(node, path):
    report = node.get(f"{path}/status")
    return report["status"], report.get("reason", {}).get("message")


def messages(node, path, **query):
    return [entry["message"] for entry in node.get(f"{path}/logs", **query)["logs"]]


def busy_vmms(node):
    inventory = node.python("inventory.py", DATA)
    return set(inventory["vmms"]) - set(inventory["idle_vmms"])


def build_until_its_step_runs(node, directory, name):
    command = node.command("build", write(directory, {"Dockerfile": ENDLESS}), "--name", name)
    client = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert any("step-42" in line for line in client.stderr)
    return client, f"/templates/{name}/builds/{node.get(f'/templates/{name}/builds')[0]['buildID']}"


def test_a_refused_or_cancelled_build_has_failed(node):
    for request, cause in [
        ({"dockerfile": "FROM scratch\nNONSENSE 1\n"}, "line 2"),
        ({"steps": [{"type": "NONSENSE"}]}, "step 1"),
        ({"fromImageRegistry": "me:hunter22"}, "not JSON of the right shape"),
    ]:
        path = register(node, "refused")
        error_of(node.api.post(f"/v2{path}", json=request), 400)
        status, reason = outcome(node, path)
        assert status == "error" and cause in reason and messages(node, path) == [reason]
    assert "hunter22" not in node.shell(f"cat {DATA}/builds/*")

    path = register(node, "unstarted:v1")
    assert "no build under way" in node.aenv("template", "cancel", "unstarted:v2", check=False).stderr
    assert "Cancelled unstarted:" in node.aenv("template", "cancel", "unstarted:v1").stderr
    node.post(f"{path}/cancel", 204)
    assert outcome(node, path) == ("error", "the build was cancelled")
    assert "has ended already" in error_of(node.api.post(f"/v2{path}", json={}), 409)
    error_of(node.api.post(f"{path}0/cancel"), 404)


def test_ctrl_c_ends_a_builds_guest_and_leaves_no_name(node, tmp_path):
    client, path = build_until_its_step_runs(node, tmp_path, "interrupted")
    assert busy_vmms(node)
    client.send_signal(signal.SIGINT)
    assert "Cancelled interrupted:" in client.communicate(timeout=TIMEOUT)[1] and client.returncode == 130
    assert outcome(node, path) == ("error", "the build was cancelled\n  step-42")
    assert not Template.exists("interrupted")
    eventually(lambda: not busy_vmms(node))


@pytest.mark.full
def test_a_cancelled_build_leaves_the_template_that_it_was_to_replace(node, create):
    first = Template.build(Template().from_template("base").set_envs({"WHICH": "first"}), "replaced")

    def cancel_once_it_starts(entry):
        if entry.message.strip() == "started":
            node.aenv("template", "cancel", "replaced")

    never_ready = Template().from_template("base").set_start_cmd("echo started; sleep 100000", "false")
    with pytest.raises(BuildException, match="the build was cancelled"):
        Template.build(never_ready, "replaced", on_build_logs=cancel_once_it_starts)
    eventually(lambda: not busy_vmms(node))
    assert run(create("replaced"), "echo $WHICH") == "first\n"

    path = f"/templates/replaced/builds/{first.build_id}"
    assert "has succeeded already" in error_of(node.api.post(f"{path}/cancel"), 409)
    assert Template.delete("replaced")
    error_of(node.api.get(f"{path}/status"), 404)
    assert first.build_id not in node.shell(f"ls {DATA}/builds")


@pytest.mark.full
def test_statuses_and_logs_outlive_a_restart_which_says_what_it_cut_off(node, tmp_path):
    waiting, ready = register(node, "waiting"), register(node, "ready")
    node.post(f"/v2{ready}", 202)
    eventually(lambda: outcome(node, ready)[0] != "building")
    report = node.get(f"{ready}/status")
    assert report["status"] == "ready" and report["logEntries"]
    client, path = build_until_its_step_runs(node, tmp_path, "cut")
    log = messages(node, path)

    node.restart_server()
    assert "interrupted by a restart" in client.communicate(timeout=TIMEOUT)[1] and client.returncode == 1
    status, reason = outcome(node, path)
    assert status == "error" and messages(node, path) == [*log, reason] and not Template.exists("cut")
    assert (
        messages(node, path, level="error") == messages(node, path, direction="backward", limit=1) == [reason]
    )
    assert node.get(f"{ready}/status") == report and outcome(node, waiting) == ("waiting", None)
    eventually(lambda: not busy_vmms(node))

    # As if the server had died between saving the template and saving the build's status.
    node.shell(f"""sed -i 's/"status":"ready"/"status":"building"/' {DATA}/builds/{report["buildID"]}.json""")
    node.restart_server()
    assert node.get(f"{ready}/status") == report
    node.post(f"{waiting}/cancel", 204)
    assert Template.delete("ready")
