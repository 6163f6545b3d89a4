"""Each request that aenv adds to E2B's API, and how its answer is read.

They go through the SDK's own client, so they have its address, key, timeouts, retries and exceptions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx
from e2b import ConnectionConfig, NotFoundException, SandboxException, SnapshotInfo
from e2b.api import client_async, client_sync, handle_api_exception

from .models import After, Checkpoint, CheckpointPolicy, LineageItem

T = TypeVar("T")
Saved = Checkpoint | SnapshotInfo | str
"""A checkpoint or a snapshot, or the ID or name of one or of a template."""


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    segments: tuple[str, ...]
    parse: Callable[[Any], T]
    body: dict[str, Any] | None = None

    def send(self, config: ConnectionConfig) -> T:
        client = client_sync.get_api_client(config).get_httpx_client()
        return self._read(client.request(self.method, self._path(), json=self.body))

    async def send_async(self, config: ConnectionConfig) -> T:
        client = client_async.get_api_client(config).get_async_httpx_client()
        return self._read(await client.request(self.method, self._path(), json=self.body))

    def _path(self) -> str:
        return "".join(f"/{quote(segment, safe='')}" for segment in self.segments)

    def _read(self, response: httpx.Response) -> T:
        if not response.is_success:
            kind = NotFoundException if response.status_code == 404 else SandboxException
            raise handle_api_exception(response, kind)
        return self.parse(response.json())


def id_of(saved: Saved) -> str:
    return saved if isinstance(saved, str) else saved.snapshot_id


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
