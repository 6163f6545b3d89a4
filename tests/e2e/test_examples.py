"""The examples for training, run as their own first lines say."""

import json
import os
import re
import subprocess
import sys

import pytest
from e2e import AENV, ROOT
from oci import Layout, Registry, like_ubuntu

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
HARBOR = AENV.parents[1] / "harbor/bin"
PROGRAMS = "chmod chown cp dirname env find grep gzip install mkdir mv rm sed seq stat tar test touch xargs"


def run_example(name):
    """What it printed."""
    settings = os.environ | {"PATH": f"{AENV.parent}:{os.environ['PATH']}"}
    ran = subprocess.run(
        [sys.executable, ROOT / "examples" / name], capture_output=True, text=True, env=settings
    )
    print(ran.stdout, ran.stderr)
    assert ran.returncode == 0
    return ran.stdout


def test_group_rollouts_earn_the_same_by_forks_as_by_fresh_set_ups(node):
    assert "The same rewards" in run_example("group_rollouts.py")
    assert node.get("/v2/sandboxes") == []


def test_four_patches_to_a_real_project_earn_four_rewards(node):
    printed = run_example("software_task.py")
    assert "With the bug, 156 of 216 tests pass." in printed
    assert re.findall(r"^\d-(\w+) +(\d+) of 216 tests pass, reward +(\S+)$", printed, re.M) == [
        ("right", "216", "1.00"),
        ("partial", "189", "0.55"),
        ("useless", "156", "0.00"),
        ("harmful", "109", "-0.78"),
    ]
    assert node.get("/v2/sandboxes") == [] and node.api.get("/templates/software-task-example").is_error


def test_a_search_over_checkpoints_finds_both_fixes(node):
    printed = run_example("tree_search.py")
    assert "All tests pass at step 13, after 2 edits." in printed
    assert re.findall(r"from +(\d+)", printed) == ["1"] * 4 + ["5"] * 2
    assert node.get("/v2/sandboxes") == [] and "checkpoint" not in node.api.get("/lineage").text


@pytest.mark.profile("images")
def test_harbors_oracle_earns_each_tasks_reward_and_doing_nothing_earns_none(node, tmp_path):
    def rewards(agent):
        command = [ROOT / "examples/harbor/run", "--agent", agent, "--jobs-dir", tmp_path / agent]
        # Its limits are for real hardware.
        command += ["--timeout-multiplier", "3"]
        settings = os.environ | {"PATH": f"{HARBOR}:{os.environ['PATH']}", "HOME": str(tmp_path)}
        subprocess.run(command, env=settings, stdin=subprocess.DEVNULL, check=True)
        trials = [json.loads(path.read_text()) for path in tmp_path.glob(f"{agent}/*/*/result.json")]
        assert [trial["exception_info"] for trial in trials] == [None] * 3
        return {trial["task_name"]: trial["verifier_result"]["rewards"]["reward"] for trial in trials}

    registry, tasks = Registry(tmp_path), ["count-failures", "mend-script", "restore-backup"]
    try:
        tree, path = like_ubuntu(tmp_path / "tree", PROGRAMS), "PATH=/usr/bin:/bin"
        registry.push(
            Layout(tmp_path / "layout").add("v1", tree, "--config.env", path), "debian:bookworm-slim"
        )
        assert rewards("oracle") == dict.fromkeys(tasks, 1)
        assert rewards("nop") == dict.fromkeys(tasks, 0)
    finally:
        registry.stop()
    assert node.get("/v2/sandboxes") == []
