"""Templates that run their image's own init."""

import pytest
from e2e import AENV, TIMEOUT, error_of, eventually, fork, run
from oci import Layout, like_alpine, write

pytestmark = pytest.mark.usefixtures("no_templates_left")
COUNTER = """[Service]
ExecStart=/bin/sh -c 'echo started as $$$$; exec sleep infinity'
[Install]
WantedBy=multi-user.target
"""


def test_an_init_that_exits_or_is_missing_fails_its_build_by_name(node, tmp_path):
    tree = write(like_alpine(tmp_path / "tree"), {"sbin/init": "#!/bin/sh\necho no inittab here\nexit 3\n"})
    (tree / "sbin/init").chmod(0o755)
    image = Layout(tmp_path / "layout").add("v1", tree)

    def refusal(init):
        result = node.aenv("pull", image, "--name", "broken", "--init", init, check=False)
        assert result.returncode != 0
        return result.stderr

    said = refusal("/sbin/init")
    assert "init ended (exit status: 3)" in said and "no inittab here" in said
    assert "the image has no init at /usr/lib/systemd/systemd" in refusal("systemd")
    assert 'an init is "systemd", or an absolute path' in refusal("/sbin/init panic=0")
    error_of(node.api.post("/sandboxes", json={"templateID": "broken"}), 404)
    assert node.get("/v2/sandboxes") == []


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_systemd_runs_its_services_through_forks_pauses_and_boots(node, create, tmp_path):
    image = Layout(tmp_path / "layout").add("v1", AENV.parents[1] / "systemd.tar")
    dockerfile = "FROM scratch\nCOPY counter.service /etc/systemd/system/\n"
    dockerfile += "RUN systemctl enable counter && echo built >/tmp/left\n"
    context = write(tmp_path / "context", {"Dockerfile": dockerfile, "counter.service": COUNTER})
    node.aenv("build", context, "--name", "services", "--image", image, "--init", "systemd")

    def starts(sandbox):
        return run(sandbox, "journalctl --boot --output cat --unit counter").count("started as")

    sandbox = create("services")
    state = "cat /proc/1/comm /tmp/left /proc/self/oom_score_adj"
    state += "; systemctl is-system-running || journalctl --boot --priority err"
    assert run(sandbox, state) == "systemd\nbuilt\n0\nrunning\n"
    assert starts(sandbox) == 1
    background = sandbox.commands.run("sleep infinity", background=True, timeout=0)

    [child] = fork(sandbox, 1)
    child.pause()
    child.connect()
    run(child, "systemctl daemon-reexec && systemctl restart counter")
    eventually(lambda: starts(child) == 2)
    assert starts(sandbox) == 1
    assert run(child, f"cat /proc/{background.pid}/comm /proc/self/cgroup") == "sleep\n0::/commands\n"
    assert child.commands.kill(background.pid)

    run(child, "echo written >>/tmp/left")
    node.post(f"/sandboxes/{child.sandbox_id}/pause", 204, memory=False)
    child.connect(request_timeout=TIMEOUT)
    assert run(child, state) == "systemd\nbuilt\nwritten\n0\nrunning\n"
    assert starts(child) == 1
