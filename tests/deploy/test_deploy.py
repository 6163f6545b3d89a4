"""What deploys and releases aenv, checked by the tools that would run it. No container is started."""

import contextlib
import json
import os
import re
import subprocess
import time

import pytest
from e2e import AENV, ROOT, self_signed

pytestmark = pytest.mark.full
TOOLS = AENV.parents[1] / "deploy-tools/bin"
ETCD, API = "http://127.0.0.1:12379", "https://127.0.0.1:16443"


def tool(name, *arguments, **options):
    assert (TOOLS / name).exists(), "`make deploy-tools` installs it, and needs micromamba"
    return subprocess.run([TOOLS / name, *arguments], capture_output=True, text=True, **options)


def assert_server_takes(arguments, variables):
    """Each of a container's flags and variables must be a setting, with a value that it accepts."""
    command = [AENV.with_name("aenv-server"), *arguments, "config"]
    shown = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert set(variables) - set(re.findall(r"AENV_\w+", shown.stdout)) <= {"AENV_API_KEY"}


@pytest.fixture
def kubectl(tmp_path):
    certificate, key = self_signed(tmp_path)
    (tmp_path / "tokens").write_text("secret,admin,1,system:masters\n")
    etcd = ["etcd", "--listen-client-urls", ETCD, "--advertise-client-urls", ETCD]
    etcd += ["--listen-peer-urls", "http://127.0.0.1:12380"]
    server = f"""{TOOLS}/kube-apiserver --etcd-servers {ETCD} --bind-address 127.0.0.1 --secure-port 16443
        --advertise-address 192.0.2.1 --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/16
        --tls-cert-file {certificate} --tls-private-key-file {key} --token-auth-file tokens
        --service-account-key-file {certificate} --service-account-signing-key-file {key}
        --service-account-issuer test --allow-privileged""".split()

    def kubectl(*arguments, **options):
        access = ["--server", API, "--token", "secret", "--certificate-authority", certificate]
        return tool("kubectl", *access, "--cache-dir", tmp_path, "--namespace", "aenv", *arguments, **options)

    with contextlib.ExitStack() as cleanup, (tmp_path / "log").open("w") as log:
        for command in [etcd, server]:
            process = cleanup.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=log))
            cleanup.callback(process.kill)
        while kubectl("get", "--raw", "/readyz").returncode != 0:
            assert process.poll() is None, (tmp_path / "log").read_text()[-3000:]
            time.sleep(0.5)
        yield kubectl


def test_a_real_api_server_takes_the_manifests(kubectl):
    manifests = kubectl("kustomize", ROOT / "resources/deploy/kubernetes").stdout
    apply = ["apply", "--validate=strict", "--warnings-as-errors", "--filename", "-"]
    applied = kubectl(*apply, input=manifests)
    assert applied.returncode == 0, applied.stderr
    assert "unknown field" in kubectl(*apply, input=manifests.replace("startupProbe", "startProbe")).stderr

    for workload in ["daemonset/node", "deployment/gateway"]:
        (container,) = json.loads(kubectl("get", workload, "-ojson").stdout)["spec"]["template"]["spec"][
            "containers"
        ]
        variables = {variable["name"]: "192.0.2.7" for variable in container.get("env", [])}
        for name in [
            source["configMapRef"]["name"] for source in container["envFrom"] if "configMapRef" in source
        ]:
            variables |= json.loads(kubectl("get", "configmap", name, "-ojson").stdout)["data"]
        assert_server_takes(container["args"], variables)


def test_compose_takes_its_file_and_insists_on_the_secrets():
    command = [
        "docker-compose",
        "--file",
        ROOT / "resources/deploy/compose.yaml",
        "config",
        "--format",
        "json",
    ]
    assert "AENV_" in tool(*command, env={"PATH": os.environ["PATH"]}).stderr
    secrets = {"AENV_API_KEY": "k" * 32, "AENV_CLUSTER_SECRET": "s" * 32}
    services = json.loads(tool(*command, env=os.environ | secrets).stdout)["services"]
    for name in ["gateway", "node-a", "node-b"]:
        assert_server_takes(services[name].get("command") or [], services[name]["environment"])


def test_the_release_workflow_passes_actionlint():
    checked = tool("actionlint", ROOT / ".github/workflows/release.yml")
    assert checked.returncode == 0, checked.stdout
