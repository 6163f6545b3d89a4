"""Schemathesis's hooks: they aim each request at things that exist, and note the statuses that come back.

Generated requests delete, pause and expire what they are aimed at, so each finds or makes its own.
"""

import itertools
import os

import httpx
import schemathesis

api = httpx.Client(
    base_url=os.environ["E2B_API_URL"], headers={"X-API-Key": os.environ["E2B_API_KEY"]}, timeout=600
)
NAME = "generated"
turns = itertools.count()
current = {"sandbox": "none"}


def made(path, **body):
    return api.post(path, json=body).raise_for_status().json()


def sandbox():
    if api.post(f"/v2/sandboxes/{current['sandbox']}/connect", json={"timeout": 3600}).status_code == 404:
        current["sandbox"] = made("/v2/sandboxes", templateID="base", timeout=3600)["sandboxID"]
    return current["sandbox"]


def snapshot():
    if api.get(f"/snapshots/{NAME}").is_error:
        made(f"/sandboxes/{sandbox()}/snapshots", name=NAME)
    return NAME


def volume():
    if api.get(f"/volumes/{NAME}").is_error:
        made("/volumes", name=NAME, sizeMB=16)
    return NAME


def file():
    content, query = f"/volumecontent/{volume()}", {"path": "/dir/file", "force": True}
    if api.get(f"{content}/path", params=query).is_error:
        api.put(f"{content}/file", params=query, content=b"text").raise_for_status()
    return query["path"]


def secret():
    api.post("/secrets", json={"name": NAME, "value": NAME})
    return NAME


def recording():
    """A sandbox that records makes it."""
    if api.get(f"/recordings/{NAME}").is_error:
        network = {"recording": {"name": NAME, "mode": "record"}}
        api.delete(f"/sandboxes/{made('/v2/sandboxes', templateID='base', network=network)['sandboxID']}")
    return NAME


def upload_link():
    return httpx.URL(api.get(f"/templates/{NAME}/files/{NAME}").json()["url"])


PATH_PARAMETERS = {
    "sandboxID": sandbox,
    "snapshotID": snapshot,
    "templateID": snapshot,
    "alias": snapshot,
    "volumeID": volume,
    "secretID": secret,
    "name": recording,
    "buildID": lambda: made("/v3/templates", name=NAME)["buildID"],
    "nodeID": lambda: api.get("/nodes").json()[0]["id"],
    "hash": lambda: NAME,
    "apiKeyID": lambda: made("/api-keys", name=NAME)["id"],
}


@schemathesis.hook
def before_call(context, case, kwargs):
    path, body = case.operation.path, case.body if isinstance(case.body, dict) else {}
    for name, find in PATH_PARAMETERS.items():
        if f"{{{name}}}" in path:
            case.path_parameters[name] = find()
    if path.endswith("/promote"):
        case.path_parameters["snapshotID"] = made(f"/sandboxes/{sandbox()}/checkpoints")["snapshotID"]
    if isinstance(body.get("templateID"), str):
        body["templateID"] = "base"
    if isinstance(body.get("snapshotID"), str):
        body["snapshotID"] = snapshot()
    # Every other request keeps what was generated for these.
    if (turn := next(turns)) % 2:
        if path.startswith("/volumecontent") and "path" in case.query:
            case.query["path"] = file().removesuffix("/file" if path.endswith("/dir") else "")
        if path.startswith("/snapshots") and "path" in (case.query or {}):
            case.query["path"] = "/etc/passwd" if path.endswith("/files") else "/etc/skel"
            case.query.pop("from", None)
        if path.startswith("/uploads"):
            case.query.update(upload_link().params)
        if path in ["/volumes", "/v3/templates", "/secrets"] and isinstance(body.get("name"), str):
            case.body = {name: value for name, value in body.items() if value} | {"name": f"{NAME}-{turn}"}
        if path.startswith("/secrets") and isinstance(body.get("value"), str):
            case.body["value"] = NAME
    # A hundred guests, or a boot for each build, would take an emulated node hours.
    if path.endswith("/fork") and body.get("count") in range(3, 101):
        body["count"] = 2
    if path.endswith("{buildID}") and body is case.body and not body.get("dockerfile"):
        body["fromTemplate"] = "missing"
    elif path.endswith("{buildID}") and not isinstance(case.body, dict | list | str | int | float):
        case.body, case.media_type = {"fromTemplate": "missing"}, "application/json"


@schemathesis.hook
def after_call(context, case, response):
    if case.method.upper() == case.operation.method.upper():
        with open("statuses", "a") as statuses:
            print(response.status_code, case.operation.label, file=statuses)
    if response.status_code == 201:
        for each in api.get("/v2/sandboxes").json():
            if each["sandboxID"] != current["sandbox"]:
                api.delete(f"/sandboxes/{each['sandboxID']}")
