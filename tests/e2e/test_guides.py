"""The guides for users, run as they are written. `tests/install` runs those for operators."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from e2e import AENV, TIMEOUT
from guides import Guide
from oci import Layout, Registry, like_alpine


def follow(name, directory, **settings):
    guide, path = Guide(name), f"{AENV.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    # A file, since its commands would read a script on their standard input.
    (directory / "guide").write_text(guide.script())
    environment = os.environ | settings | {"PATH": path}
    result = subprocess.run(
        ["bash", "-e", "guide"], cwd=directory, env=environment, input="", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    guide.assert_printed(result.stdout)


@pytest.mark.full
def test_first_sandbox(shared_node, tmp_path):
    shared_node.stop()
    settings = {"AENV_DATA_DIR": str(tmp_path / "node"), "AENV_GUEST_TIMEOUT": str(TIMEOUT)}
    try:
        follow("first-sandbox", tmp_path, **settings)
    finally:
        subprocess.run([AENV, "down"], env=os.environ | settings)


def test_rl_group(node, tmp_path):
    follow("rl-group", tmp_path)
    assert node.get("/v2/sandboxes") == []


@pytest.mark.full
@pytest.mark.profile("online")
def test_images(node, tmp_path):
    registry = Registry(tmp_path)
    try:
        registry.push(Layout(tmp_path / "layout").add("v1", like_alpine(tmp_path / "tree")), "alpine:3")
        follow("images", tmp_path)
    finally:
        registry.stop()
    assert node.api.get("/templates/task").is_error
