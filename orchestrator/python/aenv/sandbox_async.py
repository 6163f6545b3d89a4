"""E2B's `AsyncSandbox`, with what aenv adds."""

import builtins
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Self, Unpack, cast

import e2b
from e2b import ApiParams, ConnectionConfig, SnapshotInfo

from . import calls, groups
from .calls import Saved
from .models import After, Checkpoint, CheckpointPolicy, LineageItem, NetworkLog, RecordingMode
from .mounts import Mount, create
from .options import BasicOptions, CreateOptions, api_params, image_template
from .snapshot import AsyncSnapshot


class AsyncSandbox(e2b.AsyncSandbox):
    """The methods of `aenv.Sandbox`, to be awaited."""

    @classmethod
    async def from_image(cls, image: str, **options: Unpack[CreateOptions]) -> Self:
        return await cls.create(image_template(image), **options)

    @classmethod
    async def with_mounts(
        cls, template: Saved, mounts: Mapping[str, Mount], **options: Unpack[BasicOptions]
    ) -> Self:
        params = api_params(options)
        sandbox_id = await create(template, mounts, options).send_async(ConnectionConfig(**params))
        return cast(Self, await cls.connect(sandbox_id, timeout=options.get("timeout"), **params))

    @classmethod
    async def with_recording(
        cls, template: Saved, name: str, mode: RecordingMode, **options: Unpack[BasicOptions]
    ) -> Self:
        params, call = api_params(options), calls.create_with_recording(template, name, mode, options)
        sandbox_id = await call.send_async(ConnectionConfig(**params))
        return cast(Self, await cls.connect(sandbox_id, timeout=options.get("timeout"), **params))

    @classmethod
    def group(
        cls,
        source: e2b.AsyncSandbox | Saved,
        size: int,
        *,
        wait: float = 600,
        **options: Unpack[CreateOptions],
    ) -> AbstractAsyncContextManager[groups.Group[Self]]:
        return groups.run_async(cls, source, groups.Plan(source, size, wait, options))

    async def checkpoint(self, **opts: Unpack[ApiParams]) -> Checkpoint:
        return await calls.take_checkpoint(self.sandbox_id).send_async(self._config(opts))

    async def inspect(self, **opts: Unpack[ApiParams]) -> AsyncSnapshot:
        return AsyncSnapshot(await self.checkpoint(**opts), **self.connection_config.get_api_params(**opts))

    async def checkpoints(self, **opts: Unpack[ApiParams]) -> builtins.list[Checkpoint]:
        return await calls.list_checkpoints(self.sandbox_id).send_async(self._config(opts))

    async def configure_checkpoints(
        self, *, after: After | None = None, keep: int | None = None, **opts: Unpack[ApiParams]
    ) -> CheckpointPolicy:
        return await calls.configure_checkpoints(self.sandbox_id, after, keep).send_async(self._config(opts))

    async def promote(
        self, checkpoint: Checkpoint | str, name: str | None = None, **opts: Unpack[ApiParams]
    ) -> SnapshotInfo:
        return await calls.promote(checkpoint, name).send_async(self._config(opts))

    async def rewind(
        self, to: Saved | int, *, timeout: int | None = None, volumes: bool = False, **opts: Unpack[ApiParams]
    ) -> None:
        if isinstance(to, int):
            to = calls.at_step(await self.checkpoints(**opts), to)
        await calls.rewind(self.sandbox_id, to, timeout, volumes).send_async(self._config(opts))

    @classmethod
    async def lineage(cls, **opts: Unpack[ApiParams]) -> builtins.list[LineageItem]:
        return await calls.lineage().send_async(ConnectionConfig(**opts))

    async def ancestors(self, **opts: Unpack[ApiParams]) -> builtins.list[LineageItem]:
        return calls.ancestors(await calls.lineage().send_async(self._config(opts)), self.sandbox_id)

    async def network_log(self, **opts: Unpack[ApiParams]) -> NetworkLog:
        return await calls.network_log(self.sandbox_id).send_async(self._config(opts))

    def _config(self, opts: ApiParams) -> ConnectionConfig:
        return ConnectionConfig(**self.connection_config.get_api_params(**opts))
