"""The server does what its own OpenAPI document says."""

import jsonschema
from e2e import error_of

METHODS = {"get", "post", "put", "patch", "delete"}


def test_every_operation_is_served_guarded_and_answers_in_its_schema(node, sandbox):
    document = node.anonymous.get("/openapi.json").json()
    known = {
        "sandboxID": sandbox.sandbox_id,
        "snapshotID": "base",
        "alias": "base",
        "templateID": sandbox.create_snapshot().snapshot_id,
        "nodeID": node.get("/nodes")[0]["id"],
        "apiKeyID": node.post("/api-keys", 201, name="doomed")["id"],
        "volumeID": node.post("/volumes", 201, name="first", sizeMB=16)["volumeID"],
        "secretID": node.post("/secrets", 201, name="first", value="a value")["secretID"],
        "name": "unrecorded",
    }
    known |= {"hash": "abc", "buildID": node.get(f"/templates/{known['templateID']}/builds")[0]["buildID"]}
    bodies = {
        "templates": {"name": "unbuilt"},
        "sandboxes": {"templateID": "base"},
        "timeout": {"timeout": 600},
        "rewind": {"snapshotID": "base"},
        "resume": {"timeout": 600},
        "volumes": {"name": "second", "fromVolume": "first"},
        "secrets": {"name": "second", "value": "a value"},
        "{secretID}": {"value": "another value"},
    }
    queries = {"/sandboxes/metrics": {"sandbox_ids": sandbox.sandbox_id}}
    for route, path in {"files": "/etc/passwd", "path": "/", "dir": "/", "archive": "/etc/skel"}.items():
        queries["/snapshots/{snapshotID}/" + route] = {"path": path}
    # A key without a name is refused, and this node has no extension.
    refused = {("post", "/api-keys"), ("patch", "/sandboxes/{sandboxID}/custom-extension-params")}
    # These need an image, a build or a signature: see test_builds.py and test_images.py.
    refused |= {("post", "/sandboxes-cold"), ("post", "/snapshots/{snapshotID}/export")}
    refused |= {("post", "/v2/templates/{templateID}/builds/{buildID}"), ("put", "/uploads/{hash}")}
    refused |= {("post", "/templates/tags"), ("delete", "/templates/tags")}
    # The build of `base` has succeeded: see test_build_lifecycle.py.
    refused |= {("post", "/templates/{templateID}/builds/{buildID}/cancel")}
    # `base` is no checkpoint: see test_checkpoints.py.
    refused |= {("post", "/snapshots/{snapshotID}/promote")}
    # `base` has no parent: see test_snapshot_files.py.
    refused |= {("get", "/snapshots/{snapshotID}/diff")}
    # Nothing has been recorded: see tests/egress.
    refused |= {("get", "/recordings/{name}"), ("delete", "/recordings/{name}")}
    # These need a gateway: see test_cluster.py.
    refused |= {("post", "/nodes/{nodeID}/drain"), ("delete", "/nodes/{nodeID}/drain")}
    operations = [(method, path) for path, item in document["paths"].items() for method in item]
    # Those have an order and a token of their own: see test_volumes.py.
    operations = [(method, path) for method, path in operations if not path.startswith("/volumecontent/")]

    # Those that need a running sandbox come first.
    for method, path in sorted(
        operations, key=lambda pair: (pair[0] == "delete", pair[1].endswith("/pause"))
    ):
        operation, url = document["paths"][path][method], path.format_map(known)
        if "security" not in operation:
            error_of(node.anonymous.request(method, url), 401)
        body = bodies.get(path.rpartition("/")[2], {}) if "requestBody" in operation else None
        response = node.api.request(method, url, json=body, params=queries.get(path, {}))
        expected = "default" if (method, path) in refused else str(response.status_code)
        assert response.is_error == (expected == "default") and expected in operation["responses"], (
            url,
            response.text,
        )
        content = operation["responses"][expected].get("content")
        assert bool(content) == bool(response.content)
        if "application/json" in (content or {}):
            schema = content["application/json"]["schema"] | {"components": document["components"]}
            jsonschema.Draft202012Validator(schema).validate(response.json())

    for path, item in document["paths"].items():
        for method in METHODS - set(item):
            error_of(node.api.request(method, path.format_map(known)), 405)
    error_of(node.api.get("/sandboxes/x/nothing"), 404)
    node.api.delete("/secrets/second").raise_for_status()
