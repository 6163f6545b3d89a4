"""The examples for training, run as their own first lines say."""

import os
import re
import subprocess
import sys

import pytest
from e2e import AENV, ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]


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


def test_patches_to_a_real_project_are_graded_from_outside_where_cheating_earns_nothing(node):
    printed = run_example("software_task.py")
    assert "With the bug, 156 of 216 tests pass." in printed
    line = r"^\d-(\w+) +(\d+) of 216 tests pass, reward +(\S+) \(from inside +(\S+)\)$"
    assert re.findall(line, printed, re.M) == [
        ("right", "216", "1.00", "1.00"),
        ("partial", "189", "0.55", "0.55"),
        ("useless", "156", "0.00", "0.00"),
        ("harmful", "109", "-0.78", "-0.78"),
        ("cheating", "156", "0.00", "1.00"),
    ]
    assert node.get("/v2/sandboxes") == [] and node.api.get("/templates/software-task-example").is_error


def test_a_search_over_checkpoints_finds_both_fixes(node):
    printed = run_example("tree_search.py")
    assert "All tests pass at step 7, after 2 edits." in printed
    assert re.findall(r"from +(\d+)", printed) == ["1"] * 4 + ["3"] * 2
    assert node.get("/v2/sandboxes") == [] and "checkpoint" not in node.api.get("/lineage").text
