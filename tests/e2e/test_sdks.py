"""Both of E2B's SDKs, current and of August 2026. `make` installs them, since the tests have no network."""

import os
import subprocess
import sys

import pytest
from e2e import AENV, PROGRAMS, ROOT

TARGET = AENV.parents[1]


def succeed(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("python", "version"),
    [(sys.executable, "2.68.0"), (TARGET / "venv-august/bin/python", "2.45.1")],
    ids=["current", "august"],
)
def test_python_sync_and_async(node, python, version):
    assert succeed([python, PROGRAMS / "sdk_tour.py"]).strip() == version


@pytest.mark.parametrize("package", ["e2b", pytest.param("e2b-august", marks=pytest.mark.full)])
def test_javascript(node, package):
    command = [TARGET / "nodejs/bin/node", "--test", "--test-reporter=tap", "sdk.test.js"]
    assert "# pass 7\n" in succeed(command, cwd=ROOT / "tests/e2e/js", env=os.environ | {"SDK": package})
