"""Requests that Schemathesis makes of the OpenAPI document, right and wrong, get answers in its shapes."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"
# 502 is for a registry that is out of reach, as the node's one is.
SETTINGS = """
[checks]
not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", 502]
[parameters]
"path.sandboxID" = "{sandbox}"
"path.volumeID" = "{volume}"
"body.templateID" = "base"
"""


def test_no_request_is_a_failure_of_the_server_or_gets_a_shapeless_error(node, sandbox, tmp_path):
    volume = node.post("/volumes", 201, name="data", sizeMB=16)["volumeID"]
    (tmp_path / "schemathesis.toml").write_text(SETTINGS.format(sandbox=sandbox.sandbox_id, volume=volume))
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{node.url}/openapi.json"]
    command += ["--header", f"X-API-Key: {node.key}", "--checks", CHECKS, "--request-timeout", "600"]
    command += ["--phases", "coverage,fuzzing", "--max-examples", "10", "--seed", "1", "--no-shrink"]
    command += ["--suppress-health-check", "all", "--exclude-path", "/api-keys/{apiKeyID}"]
    subprocess.run(command, cwd=tmp_path, check=True)
