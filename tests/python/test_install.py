"""The Python package installs outside the checkout, with its types."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "orchestrator/python"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


def wheel(scratch):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", scratch, PACKAGE], check=True)
    return next(scratch.glob("aenv-*-py3-none-any.whl"))


def git_url(scratch):
    shutil.copytree(PACKAGE, scratch / "orchestrator/python")
    git = ["git", "-C", scratch, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in [["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "The package"]]:
        subprocess.run([*git, *arguments], check=True)
    return f"git+file://{scratch}#subdirectory=orchestrator/python"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_from(source, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, source(tmp_path / "source")], check=True)
    program = "import aenv; print(aenv.__file__, aenv.Sandbox.rewind.__name__)"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=site, text=True)
    assert printed == f"{site}/aenv/__init__.py rewind\n" and (site / "aenv/py.typed").exists()
    assert (site / "aenv/harbor/environment.py").exists()
