"""The files of a snapshot or a checkpoint. A clean guest reads them, so nothing in the snapshot runs."""

import builtins
from collections.abc import AsyncIterator, Iterator
from typing import Unpack

from e2b import ApiParams, ConnectionConfig

from . import calls
from .calls import Saved
from .models import Change, FileState


class Handle:
    def __init__(self, saved: Saved, **opts: Unpack[ApiParams]) -> None:
        """Names a checkpoint, a snapshot or a template. It sends nothing yet."""
        self.snapshot_id = calls.id_of(saved)
        self._config = ConnectionConfig(**opts)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.snapshot_id!r})"


class Snapshot(Handle):
    """Paths start at the disk's root. Links are followed, and never leave the disk."""

    def read(self, path: str) -> bytes:
        """A file, whole. Use `stream` where the rollout chooses its size."""
        return calls.content(self.snapshot_id, "files", path).send(self._config)

    def stream(self, path: str) -> Iterator[bytes]:
        """A file, in pieces."""
        return calls.content(self.snapshot_id, "files", path).stream(self._config)

    def list(self, path: str, depth: int = 1) -> builtins.list[FileState]:
        """What a directory holds."""
        return calls.list_directory(self.snapshot_id, path, depth).send(self._config)

    def archive(self, path: str) -> Iterator[bytes]:
        """A directory as a tar, in pieces. Unpack it with `filter="data"`: it can hold any link."""
        return calls.content(self.snapshot_id, "archive", path).stream(self._config)

    def diff(self, path: str = "/", *, since: Saved | None = None) -> builtins.list[Change]:
        """What differs under `path` from `since`, which is its parent by default."""
        return calls.diff(self.snapshot_id, path, since).send(self._config)

    def patch(self, path: str, *, since: Saved | None = None) -> bytes:
        """The same, as `git apply` takes it in that directory."""
        return calls.patch(self.snapshot_id, path, since).send(self._config)


class AsyncSnapshot(Handle):
    """The methods of `aenv.Snapshot`, to be awaited."""

    async def read(self, path: str) -> bytes:
        return await calls.content(self.snapshot_id, "files", path).send_async(self._config)

    def stream(self, path: str) -> AsyncIterator[bytes]:
        return calls.content(self.snapshot_id, "files", path).stream_async(self._config)

    async def list(self, path: str, depth: int = 1) -> builtins.list[FileState]:
        return await calls.list_directory(self.snapshot_id, path, depth).send_async(self._config)

    def archive(self, path: str) -> AsyncIterator[bytes]:
        return calls.content(self.snapshot_id, "archive", path).stream_async(self._config)

    async def diff(self, path: str = "/", *, since: Saved | None = None) -> builtins.list[Change]:
        return await calls.diff(self.snapshot_id, path, since).send_async(self._config)

    async def patch(self, path: str, *, since: Saved | None = None) -> bytes:
        return await calls.patch(self.snapshot_id, path, since).send_async(self._config)
