"""What an operator sees of a node: metrics, request IDs, and whether it is alive and ready."""

from e2e import MIB, fork


def test_metrics_follow_what_happens(node, create):
    assert node.anonymous.get("/metrics").status_code == 401
    before = node.metrics()
    [child] = fork(create(), 1)
    child.pause()
    after = node.metrics()
    for operation, stage in [("create", "restore"), ("fork", "children"), ("pause", "total")]:
        count = ("aenv_stage_duration_seconds_count", operation, stage)
        assert after[count] == before.get(count, 0) + 1
    assert (after["aenv_sandboxes", "running"], after["aenv_sandboxes", "paused"]) == (1, 1)
    allocated, private = (after["aenv_guest_memory_bytes", kind] for kind in ["allocated", "private"])
    assert allocated == 1024 * MIB and MIB < private < 100 * MIB
    assert after["aenv_memory_overcommit_ratio",] > 1 and after["aenv_upload_backlog",] >= 1


def test_a_request_has_an_id_in_its_answer_and_in_the_log(node, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}/timeout"
    answer = node.api.post(path, json={"timeout": 600}, headers={"X-Request-Id": "episode-7"})
    assert answer.headers["X-Request-Id"] == "episode-7"
    made_up = node.api.get("/nowhere", headers={"X-Request-Id": 'a" b'}).headers["X-Request-Id"]
    assert made_up.isalnum()
    assert [node.anonymous.get(path).status_code for path in ["/livez", "/health"]] == [204, 204]
    assert f'request="episode-7" sandbox="{sandbox.sandbox_id}"' in node.log()
