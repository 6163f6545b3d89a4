"""Requests that Schemathesis makes of the OpenAPI document, right and wrong, get answers in its shapes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]
CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"
# 502 is for a registry that is out of reach, as the node's one is.
SETTINGS = """
[checks]
not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", 502]
"""
# They need a registry, a finished build, an extension or a cluster.
NEVER_SUCCEED = {
    "POST /sandboxes-cold",
    "POST /snapshots/{snapshotID}/export",
    "POST /templates/tags",
    "DELETE /templates/tags",
    "PATCH /sandboxes/{sandboxID}/custom-extension-params",
    "POST /nodes/{nodeID}/drain",
    "DELETE /nodes/{nodeID}/drain",
}


def test_no_request_is_a_failure_of_the_server_or_gets_a_shapeless_error(node, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{node.url}/openapi.json"]
    command += ["--header", f"X-API-Key: {node.key}", "--checks", CHECKS, "--request-timeout", "600"]
    command += ["--phases", "coverage,fuzzing", "--max-examples", "10", "--seed", "1", "--no-shrink"]
    command += ["--suppress-health-check", "all"]
    hooks = {"SCHEMATHESIS_HOOKS": "generated_hooks", "PYTHONPATH": str(Path(__file__).parent)}
    subprocess.run(command, cwd=tmp_path, env=os.environ | hooks, check=True)

    answers = [line.split(" ", 1) for line in (tmp_path / "statuses").read_text().splitlines()]
    succeeded = {operation for status, operation in answers if status.startswith("2")}
    assert {operation for _, operation in answers} - succeeded == NEVER_SUCCEED
    assert not [answer for answer in answers if answer[0] == "404" and "{sandboxID}" in answer[1]]
