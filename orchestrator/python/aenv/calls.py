"""Each request that aenv adds to E2B's API, and how its answer is read.

They go through the SDK's own client, so they have its address, key, timeouts, retries and exceptions.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar
from urllib.parse import quote

import httpx
from e2b import ConnectionConfig, NotFoundException, SandboxException, SnapshotInfo
from e2b.api import client_async, client_sync, handle_api_exception

from .models import (
    After,
    Change,
    Checkpoint,
    CheckpointPolicy,
    FileState,
    LineageItem,
    NetworkLog,
    RecordingMode,
)
from .options import BasicOptions

FIELDS = {
    "timeout": "timeout",
    "metadata": "metadata",
    "envs": "envVars",
    "allow_internet_access": "allowInternetAccess",
    "cpu_count": "cpuCount",
    "memory_mb": "memoryMB",
}


class HasSnapshotId(Protocol):
    @property
    def snapshot_id(self) -> str: ...


T = TypeVar("T")
Saved = HasSnapshotId | str
"""A checkpoint or a snapshot, or the ID or name of one or of a template."""


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    segments: tuple[str, ...]
    parse: Callable[[Any], T]
    """Gets the answer's JSON, or its bytes if `is_raw`."""
    body: dict[str, Any] | None = None
    query: dict[str, str] | None = None
    is_raw: bool = False

    def send(self, config: ConnectionConfig) -> T:
        client = client_sync.get_api_client(config).get_httpx_client()
        return self._read(client.request(**self._request()))

    async def send_async(self, config: ConnectionConfig) -> T:
        client = client_async.get_api_client(config).get_async_httpx_client()
        return self._read(await client.request(**self._request()))

    def stream(self, config: ConnectionConfig) -> Iterator[bytes]:
        with client_sync.get_api_client(config).get_httpx_client().stream(**self._request()) as response:
            if not response.is_success:
                response.read()
                raise refusal(response)
            yield from response.iter_bytes()

    async def stream_async(self, config: ConnectionConfig) -> AsyncIterator[bytes]:
        client = client_async.get_api_client(config).get_async_httpx_client()
        async with client.stream(**self._request()) as response:
            if not response.is_success:
                await response.aread()
                raise refusal(response)
            async for piece in response.aiter_bytes():
                yield piece

    def _request(self) -> dict[str, Any]:
        path = "".join(f"/{quote(segment, safe='')}" for segment in self.segments)
        return {"method": self.method, "url": path, "json": self.body, "params": self.query}

    def _read(self, response: httpx.Response) -> T:
        if not response.is_success:
            raise refusal(response)
        return self.parse(response.content if self.is_raw else response.json())


def refusal(response: httpx.Response) -> Exception:
    kind = NotFoundException if response.status_code == 404 else SandboxException
    error: Exception = handle_api_exception(response, kind)
    return error


def id_of(saved: Saved) -> str:
    return saved if isinstance(saved, str) else saved.snapshot_id


def create(method: str, template: Saved, options: BasicOptions, fields: dict[str, Any]) -> Call[str]:
    """A create with `fields` for which E2B's SDK has no keyword. Gives the sandbox's ID."""
    if unknown := options.keys() - BasicOptions.__annotations__.keys():
        raise TypeError(f"{method}() does not take {', '.join(sorted(unknown))}")
    body = {FIELDS[name]: value for name, value in options.items() if name in FIELDS and value is not None}
    body |= {"templateID": id_of(template), **fields}
    return Call("POST", ("v2", "sandboxes"), lambda made: str(made["sandboxID"]), body)


def create_with_recording(
    template: Saved, name: str, mode: RecordingMode, options: BasicOptions
) -> Call[str]:
    return create(
        "with_recording", template, options, {"network": {"recording": {"name": name, "mode": mode}}}
    )


def network_log(sandbox_id: str) -> Call[NetworkLog]:
    return Call("GET", ("sandboxes", sandbox_id, "network", "log"), NetworkLog.parse)


def take_checkpoint(sandbox_id: str) -> Call[Checkpoint]:
    return Call("POST", ("sandboxes", sandbox_id, "checkpoints"), Checkpoint.parse)


def list_checkpoints(sandbox_id: str) -> Call[list[Checkpoint]]:
    path = ("sandboxes", sandbox_id, "checkpoints")
    return Call("GET", path, lambda items: [Checkpoint.parse(item) for item in items])


def configure_checkpoints(sandbox_id: str, after: After | None, keep: int | None) -> Call[CheckpointPolicy]:
    path, body = ("sandboxes", sandbox_id, "checkpoints"), {"after": after, "keep": keep}
    return Call("PATCH", path, lambda policy: CheckpointPolicy(policy["after"], policy["keep"]), body)


def promote(checkpoint: Checkpoint | str, name: str | None) -> Call[SnapshotInfo]:
    path = ("snapshots", id_of(checkpoint), "promote")
    return Call("POST", path, lambda saved: SnapshotInfo(saved["snapshotID"], saved["names"]), {"name": name})


def rewind(sandbox_id: str, to: Saved, timeout: int | None, volumes: bool) -> Call[None]:
    body = {"snapshotID": id_of(to), "timeout": timeout, "volumes": volumes}
    return Call("POST", ("sandboxes", sandbox_id, "rewind"), lambda _: None, body)


def lineage() -> Call[list[LineageItem]]:
    return Call("GET", ("lineage",), lambda items: [LineageItem.parse(item) for item in items])


def content(snapshot_id: str, resource: str, path: str) -> Call[bytes]:
    return Call("GET", ("snapshots", snapshot_id, resource), bytes, query={"path": path}, is_raw=True)


def list_directory(snapshot_id: str, path: str, depth: int) -> Call[list[FileState]]:
    route, query = ("snapshots", snapshot_id, "dir"), {"path": path, "depth": str(depth)}
    return Call("GET", route, lambda items: [FileState.parse(item) for item in items], query=query)


def diff(snapshot_id: str, path: str, since: Saved | None) -> Call[list[Change]]:
    route, query = ("snapshots", snapshot_id, "diff"), {"path": path, "from": id_of(since or "")}
    return Call("GET", route, lambda items: [Change.parse(item) for item in items], query=query)


def patch(snapshot_id: str, path: str, since: Saved | None) -> Call[bytes]:
    query = {"path": path, "from": id_of(since or ""), "format": "patch"}
    return Call("GET", ("snapshots", snapshot_id, "diff"), bytes, query=query, is_raw=True)


def at_step(checkpoints: list[Checkpoint], step: int) -> Checkpoint:
    for checkpoint in checkpoints:
        if checkpoint.step == step:
            return checkpoint
    kept = f"steps {checkpoints[0].step} to {checkpoints[-1].step}" if checkpoints else "none"
    raise NotFoundException(f"The sandbox has no checkpoint of step {step}; it has {kept}.")


def ancestors(tree: list[LineageItem], sandbox_id: str) -> list[LineageItem]:
    items, found = {item.id: item for item in tree}, []
    if (item := items.pop(sandbox_id, None)) is None:
        raise NotFoundException(f"Sandbox {sandbox_id} was not found.")
    while item := items.pop(item.parent_id or "", None):
        found.append(item)
    return found
